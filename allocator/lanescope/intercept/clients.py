"""Copies an OpenAI or Anthropic client, and gives the copy a transport that fits and records its calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from lanescope.errors import InvalidInput, LanescopeError
from lanescope.intercept.attempts import Attempts

# This has the original behind each HTTP client made here, so that wrapping twice does not record a call twice.
_originals: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def wrap_client(client: Any, attempts: Attempts) -> Any:
    """Return a copy of `client` whose HTTP requests go through `attempts`."""
    is_anthropic = _is_instance(client, "anthropic", "Anthropic") or _is_instance(
        client, "anthropic", "AsyncAnthropic"
    )
    is_openai = _is_instance(client, "openai", "OpenAI") or _is_instance(client, "openai", "AsyncOpenAI")
    if not (is_anthropic or is_openai):
        raise InvalidInput(
            "invalid_request",
            f"wrap takes an OpenAI, AsyncOpenAI, Anthropic or AsyncAnthropic client, not {type(client).__name__}. "
            "For any other, use fit.",
        )
    # httpx2 comes with either SDK, and lanescope needs it for nothing else.
    import httpx2

    from lanescope.intercept.transports import AsyncTransport, Transport

    original = _originals.get(client._client, client._client)
    http_client: httpx2.Client | httpx2.AsyncClient
    is_async = hasattr(original, "aclose")
    if is_async:
        http_client = httpx2.AsyncClient(transport=AsyncTransport(attempts, original), trust_env=False)
    else:
        http_client = httpx2.Client(transport=Transport(attempts, original), trust_env=False)
    # The original adds the default headers that it was given, and these would hide them.
    http_client.headers.clear()
    _originals[http_client] = original
    wrapped = client.copy(http_client=http_client)
    if is_anthropic:
        return wrapped.with_middleware(_async_middleware if is_async else _middleware)
    return wrapped


def _is_instance(client: Any, module: str, name: str) -> bool:
    """Check the class without importing its SDK, which the application may not have."""
    return module in sys.modules and isinstance(client, getattr(sys.modules[module], name))


def _middleware(request: Any, call_next: Any) -> Any:
    with _own_errors():
        return call_next(request)


async def _async_middleware(request: Any, call_next: Any) -> Any:
    with _own_errors():
        return await call_next(request)


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise lanescope's errors as they are. Anthropic's SDK takes them for connection errors, which it retries."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__
        if isinstance(cause, LanescopeError):
            raise cause from cause.__cause__
        raise
