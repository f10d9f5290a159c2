"""Whose call it is, from the request's headers. An agent's service and conversations are named as in its logs."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from lanescope.intercept.requests import Caller
from lanescope.telemetry.records import printable

OWN_PREFIX = "x-lanescope-"  # These are for the proxy, and go no further.
Header = Callable[[str], str | None]


class Session(Struct, frozen=True):
    """What a client's own headers say."""

    service: str | None
    conversation: str | None
    parent: str | None = None


class Naming(Struct, frozen=True, kw_only=True):
    """The names for calls that bring none of their own."""

    default_service: str
    service: str | None = None  # The user's choice, which comes before an agent's name.
    tenant: str | None = None

    def of(self, headers: Mapping[str, str]) -> tuple[str, Caller]:
        """The service, and the caller."""

        def header(name: str) -> str | None:
            return printable(headers.get(name, "").strip()[:250]) or None

        session = _claude_code(header) or _pi(header) or _codex(header) or _unknown(header)
        caller = Caller(
            tenant=header(OWN_PREFIX + "tenant") or self.tenant,
            task=header(OWN_PREFIX + "task"),
            conversation=session.conversation,
            agent="subagent" if session.parent else None,
            parent_conversation=session.parent,
        )
        service = header(OWN_PREFIX + "service") or self.service or session.service or self.default_service
        return service, caller


def is_codex(headers: Mapping[str, str]) -> bool:
    return _codex(headers.get) is not None


def _claude_code(header: Header) -> Session | None:
    if not (own := header("x-claude-code-session-id")):
        return None
    session = _named(header) or own
    if not (agent := header("x-claude-code-agent-id")):
        return Session("claude-code", session)
    above = header("x-claude-code-parent-agent-id")
    return Session("claude-code", f"{session}/{agent}", parent=f"{session}/{above}" if above else session)


def _pi(header: Header) -> Session | None:
    """It names itself to ChatGPT. To OpenAI it gives its session in two headers, and to Anthropic nothing."""
    session = header("session_id") or header("session-id")
    uses_the_sdk = (header("user-agent") or "").startswith("OpenAI/JS")
    if header("originator") == "pi" or (
        uses_the_sdk and session and session == header("x-client-request-id")
    ):
        return Session("pi", _named(header) or session)
    return None


def _codex(header: Header) -> Session | None:
    """Its subagents share the session, and each has a thread of its own."""
    client = header("originator") or header("user-agent") or ""
    thread = header("thread-id")
    session = header("session-id") or header("session_id") or header("conversation_id")
    if not (client.lower().startswith("codex") or header("x-codex-window-id") or (thread and session)):
        return None
    parent = header("x-codex-parent-thread-id")
    if parent is None and thread and thread != session:
        parent = session
    if named := _named(header):
        return Session("codex", f"{named}/{thread}", parent=named) if parent else Session("codex", named)
    return Session("codex", thread or session, parent)


def _unknown(header: Header) -> Session:
    return Session(
        None, _named(header) or header("session-id") or header("session_id") or header("conversation_id")
    )


def _named(header: Header) -> str | None:
    return header(OWN_PREFIX + "conversation")
