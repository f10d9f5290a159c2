"""The paths of OpenAI's and Anthropic's APIs that bill text tokens."""

import posixpath
import re
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api


class Endpoint(Struct, frozen=True):
    """One path of a provider's API, and what can be done with the requests to it."""

    ending: str  # A pattern for the end of the path. Gateways and Azure put their own parts before it.
    provider: Literal["openai", "anthropic"]
    api: Api | None = None  # Set where the request holds a prompt in that API's shape.
    fits: bool = False  # A policy applies to it.
    has_output: bool = True
    # False where the request only starts work, whose usage is reported elsewhere. It is a call without usage.
    reports_usage: bool = True


ENDPOINTS = (
    Endpoint("/chat/completions", "openai", CHAT, fits=True),
    Endpoint("/responses", "openai", RESPONSES, fits=True),
    Endpoint("/messages", "anthropic", ANTHROPIC, fits=True),
    # The summary would lack whatever a policy took out, so the history goes whole.
    Endpoint("/responses/compact", "openai", RESPONSES),
    Endpoint("/completions", "openai"),
    Endpoint("/decisions", "openai"),
    Endpoint("/embeddings", "openai", has_output=False),
    Endpoint("/images/(generations|edits|variations)", "openai"),
    Endpoint("/audio/(speech|transcriptions|translations)", "openai"),
    Endpoint("/messages/batches", "anthropic", reports_usage=False),
    Endpoint("/batches", "openai", reports_usage=False),
    Endpoint("/(threads|threads/[^/]+|evals/[^/]+)/runs", "openai", reports_usage=False),
    Endpoint("/runs/[^/]+/submit_tool_outputs", "openai", reports_usage=False),
    Endpoint(
        "/agents/(sessions|sessions/[^/]+/events|automations/[^/]+/invocations)",
        "openai",
        reports_usage=False,
    ),
    Endpoint("/(realtime/calls|live/sessions)", "openai", reports_usage=False),
    Endpoint(
        "/v1/(sessions|sessions/[^/]+/events|dreams|deployments/[^/]+/run)", "anthropic", reports_usage=False
    ),
)
_MATCHERS = [(re.compile(f"{endpoint.ending}$").search, endpoint) for endpoint in ENDPOINTS]
_is_stored_message = re.compile("/threads/[^/]+/messages$").search
_is_response = re.compile("/responses/[^/]+(/cancel)?$").search


def endpoint_of(method: str, path: str) -> Endpoint | None:
    """Return the endpoint that a request goes to, or None if the request is not a billed call."""
    # A server may read several spellings of a path as the same one, and none of them may get past a limit.
    path = posixpath.normpath(unquote(path)).lower()
    if method != "POST" or _is_stored_message(path):
        return None
    return next((endpoint for matches, endpoint in _MATCHERS if matches(path)), None)


def is_stored_response_path(path: str) -> bool:
    """Return whether `path` fetches or cancels a stored response. A background call reports its usage there."""
    return bool(_is_response(path))
