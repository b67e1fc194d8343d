"""Megatron-LM's and OpenAI's HTTP interfaces over a Generator."""

from gpt3dist.server.app import create_app
from gpt3dist.server.guards import check_api_key
from gpt3dist.server.limits import Limits
from gpt3dist.server.running import listen, serve

__all__ = ["Limits", "check_api_key", "create_app", "listen", "serve"]
