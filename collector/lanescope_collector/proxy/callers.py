"""Whose call it is, from the request's headers."""

from collections.abc import Mapping

from msgspec import Struct

from lanescope.telemetry.records import printable

OWN_PREFIX = "x-lanescope-"  # These are for the proxy, and go no further.
_CONVERSATION = (
    "x-lanescope-conversation",
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "conversation_id",
)


class Caller(Struct, frozen=True):
    service: str
    tenant: str | None = None
    task: str | None = None
    conversation: str | None = None
    agent: str | None = None
    parent_conversation: str | None = None
    traceparent: str | None = None

    def told(self, headers: Mapping[str, str]) -> "Caller":
        """With what the headers say laid over it."""

        def read(name: str) -> str | None:
            return printable(headers.get(name, "").strip()[:250]) or None

        conversation = parent = next(filter(None, map(read, _CONVERSATION)), None)
        # A subagent is a conversation of its own, named as in Claude Code's logs.
        if (agent := read("x-claude-code-agent-id")) and parent:
            above = read("x-claude-code-parent-agent-id")
            conversation, parent = f"{parent}/{agent}", f"{parent}/{above}" if above else parent
        service, tenant, task = (
            read(OWN_PREFIX + name) or getattr(self, name) for name in ("service", "tenant", "task")
        )
        return Caller(
            service,
            tenant,
            task,
            conversation,
            "subagent" if agent else None,
            parent if agent else None,
            read("traceparent"),
        )
