"""Who may call, and what a body must look like."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import Collection
from typing import Any

from aiohttp import web

from gpt3dist.server.errors import HTTPError


def check_api_key(api_key: str | None) -> None:
    if api_key is not None and not api_key.strip():
        raise ValueError("the API key is empty; give one, or leave it out to serve without")


def check_bearer(request: web.Request, api_key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    offered = given.strip().encode(errors="surrogateescape")
    if scheme.lower() != "bearer" or not hmac.compare_digest(offered, api_key.encode()):
        message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
        raise HTTPError(401, message, {"WWW-Authenticate": "Bearer"})


def check_host(request: web.Request, names: Collection[str]) -> None:
    """A web page can point its own name at loopback, but its requests still carry that name."""
    host = request.url.host or ""
    if host not in names:
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise HTTPError(
                403,
                f"a server on loopback does not answer to the name {host!r}; "
                "use localhost, or start it with an API key",
            ) from None


async def read_object(request: web.Request, seconds: float) -> dict[str, Any]:
    # A browser sends this type to another origin only with its consent, which is never given.
    if request.content_type != "application/json":
        raise HTTPError(415, "the body must be sent with Content-Type: application/json")
    if (size := request.content_length or 0) > (most := request.client_max_size):
        raise HTTPError(413, f"the body has {size:,} bytes, and the limit is {most:,}")
    try:
        async with asyncio.timeout(seconds):
            body = json.loads(await request.read())
    except TimeoutError:
        raise HTTPError(408, f"the body did not arrive within {seconds:g} seconds") from None
    except RecursionError:
        raise HTTPError(400, "the body is nested too deeply") from None
    except (ValueError, web.RequestPayloadError) as error:
        raise HTTPError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise HTTPError(400, "the body must be a JSON object")
    return body
