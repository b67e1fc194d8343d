"""Failures as HTTP replies."""

import logging
from typing import Any

from aiohttp import web

from gpt3dist.errors import EngineError, NamedError

_log = logging.getLogger(__package__)
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class HTTPError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        headers: dict[str, str] | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers, self.param = status, headers, param

    def body(self, request: web.Request) -> dict[str, Any]:
        body: dict[str, Any] = {"message": str(self)}
        if request.path.startswith("/v1/"):
            usual = "invalid_request_error" if self.status < 500 else "server_error"
            kind = _OPENAI_TYPES.get(self.status, usual)
            body["error"] = {"message": str(self), "type": kind, "param": self.param, "code": None}
        return body

    def response(self, request: web.Request) -> web.Response:
        return web.json_response(self.body(request), status=self.status, headers=self.headers)


def as_http_error(error: Exception) -> HTTPError:
    match error:
        case HTTPError():
            return error
        case web.HTTPMethodNotAllowed():
            allowed = ", ".join(sorted(error.allowed_methods))
            return HTTPError(405, f"this path takes {allowed}", {"Allow": allowed})
        case web.HTTPException():
            return HTTPError(error.status, error.text or error.reason)
        case NamedError():
            return HTTPError(400, str(error), param=error.argument)
        case RecursionError():
            return HTTPError(400, "the body is nested too deeply")
        case ValueError() | TypeError():  # how the Generator refuses its arguments
            return HTTPError(400, str(error))
        case EngineError():
            return HTTPError(500, str(error))
    _log.error("a request failed", exc_info=error)
    return HTTPError(500, "the server failed on this request; its log has the cause")
