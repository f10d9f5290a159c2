"""Works out whose call it is from the request's headers. An agent's calls get the same names as in its logs."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from lanescope.intercept.requests import Caller
from lanescope.telemetry.records import printable

OWN_PREFIX = "x-lanescope-"  # Headers with this prefix are for the proxy, and are not relayed.
Header = Callable[[str], str | None]


class Session(Struct, frozen=True):
    """The service and conversation that a client's own headers name."""

    service: str | None
    conversation: str | None
    parent: str | None = None
    root: str | None = None  # For a subagent at any depth, the conversation that began the work.


class Naming(Struct, frozen=True, kw_only=True):
    """The names for calls that bring none of their own."""

    default_service: str
    service: str | None = None  # The user's choice, which comes before an agent's name.
    tenant: str | None = None

    def of(self, headers: Mapping[str, str]) -> tuple[str, Caller]:
        """Return the service and the caller of a request."""

        def header(name: str) -> str | None:
            return printable(headers.get(name, "").strip()[:250]) or None

        session = (
            _claude_code_session(header)
            or _pi_session(header)
            or _codex_session(header)
            or _other_session(header)
        )
        caller = Caller(
            tenant=header(OWN_PREFIX + "tenant") or self.tenant,
            task=header(OWN_PREFIX + "task"),
            conversation=session.conversation,
            agent="subagent" if session.parent else None,
            parent_conversation=session.parent,
            root_conversation=session.root,
        )
        service = header(OWN_PREFIX + "service") or self.service or session.service or self.default_service
        return service, caller


def is_codex(headers: Mapping[str, str]) -> bool:
    return _codex_session(headers.get) is not None


def _claude_code_session(header: Header) -> Session | None:
    session_id = header("x-claude-code-session-id")
    if not session_id:
        return None
    conversation = _explicit_conversation(header) or session_id
    agent = header("x-claude-code-agent-id")
    if not agent:
        return Session("claude-code", conversation)
    parent_agent = header("x-claude-code-parent-agent-id")
    parent = f"{conversation}/{parent_agent}" if parent_agent else conversation
    return Session("claude-code", f"{conversation}/{agent}", parent=parent, root=conversation)


def _pi_session(header: Header) -> Session | None:
    """Recognise pi. It names itself to ChatGPT, sends OpenAI its session in two headers, and sends Anthropic neither."""
    session = header("session_id") or header("session-id")
    uses_the_sdk = (header("user-agent") or "").startswith("OpenAI/JS")
    repeats_session = session and session == header("x-client-request-id")
    if header("originator") == "pi" or (uses_the_sdk and repeats_session):
        return Session("pi", _explicit_conversation(header) or session)
    return None


def _codex_session(header: Header) -> Session | None:
    """Recognise Codex. Its subagents share the session, and each has a thread of its own."""
    client = header("originator") or header("user-agent") or ""
    thread = header("thread-id")
    session = header("session-id") or header("session_id") or header("conversation_id")
    names_codex = client.lower().startswith("codex") or header("x-codex-window-id")
    has_codex_ids = thread and session
    if not names_codex and not has_codex_ids:
        return None
    parent = header("x-codex-parent-thread-id")
    if parent is None and thread and thread != session:
        parent = session
    explicit = _explicit_conversation(header)
    if not explicit:
        root = session if session and session != thread else parent
        return Session("codex", thread or session, parent=parent, root=root)
    if parent:
        return Session("codex", f"{explicit}/{thread}", parent=explicit, root=explicit)
    return Session("codex", explicit)


def _other_session(header: Header) -> Session:
    session = header("session-id") or header("session_id") or header("conversation_id")
    return Session(service=None, conversation=_explicit_conversation(header) or session)


def _explicit_conversation(header: Header) -> str | None:
    return header(OWN_PREFIX + "conversation")
