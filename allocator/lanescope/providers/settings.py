"""Checks a request's settings, which are all of it but its content, and adds those that lanescope needs."""

from lanescope.content.wire import Json
from lanescope.errors import InvalidInput
from lanescope.models.rules import Cache
from lanescope.prompts.messages import read_tool
from lanescope.prompts.parts import ANTHROPIC, RESPONSES, Api
from lanescope.providers.reports import at

CONTENT_KEYS = {"messages", "input", "system", "instructions", "tools"}
# With one of these, the provider adds to the prompt or edits it.
HIDDEN_INPUT_KEYS = ("previous_response_id", "conversation", "prompt", "mcp_servers", "context_management")
THINKING_BETA = "thinking-binding-controls-2026-08-01"
_OUTPUT_CAP_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def content_keys(api: Api) -> tuple[str, str | None]:
    """Return the key of a request's messages, and that of its instructions if the API keeps them apart."""
    if api == RESPONSES:
        return "input", "instructions"
    if api == ANTHROPIC:
        return "messages", "system"
    return "messages", None


def requested_output_cap(settings: Json) -> int | None:
    """Return the limit on output tokens that the settings hold, in any API's spelling."""
    for key in _OUTPUT_CAP_KEYS:
        cap = settings.get(key)
        if type(cap) is int and cap > 0:
            return cap
    return None


def check(settings: Json, *, as_given: bool) -> None:
    """Raise InvalidInput for a setting that would add or remove input without its being counted."""
    if clash := sorted(settings.keys() & CONTENT_KEYS):
        raise InvalidInput("invalid_request", f"pass {clash[0]} to fit, so that it is counted.")
    if settings.get("truncation") == "auto" and not as_given:
        raise InvalidInput(
            "invalid_request", "truncation='auto' lets the provider drop input unrecorded. Remove it."
        )


def make_consistent(request: Json) -> None:
    """Make the settings agree with the selected tools and the output cap, or raise InvalidInput if they cannot."""
    if "tools" not in request:
        # All tools may have been dropped, and the APIs refuse these settings without any.
        request.pop("parallel_tool_calls", None)
        if request.get("tool_choice") in ("auto", "none", {"type": "auto"}, {"type": "none"}):
            del request["tool_choice"]

    if choice := request.get("tool_choice"):
        sent = {read_tool(body, "a tool").name for body in request.get("tools", ())}
        forced = at(choice, "name") or at(choice, "function", "name") or at(choice, "custom", "name")
        if not sent or (forced and forced not in sent):
            needed = repr(forced) if forced else "a tool"
            raise InvalidInput(
                "invalid_request",
                f"tool_choice needs {needed}, which was not selected. "
                "Offer fewer tools, or raise the tools lane's limits.",
            )

    cap = requested_output_cap(request)
    budget = at(request, "thinking", "budget_tokens") or 0
    if cap is not None and cap <= budget:
        raise InvalidInput(
            "invalid_request",
            f"the thinking budget of {budget:,} must be under the output cap of {cap:,}. "
            "Set reserves.reasoning to it.",
        )


def drop_stale_thinking(request: Json, *, signed: bool) -> None:
    """Ask the provider to drop the thinking that an edit has invalidated, and not to refuse the request.

    `signed` says that the prompt holds signed thinking, so that thinking is on even if the request does not say so.
    """
    thinking = request.get("thinking") or {}
    if not thinking and signed:
        thinking = {"type": "adaptive"}
    if thinking.get("type") not in ("enabled", "adaptive") or "block_binding" in thinking:
        return
    request["thinking"] = {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    _enable_thinking_beta(request)


def _enable_thinking_beta(request: Json) -> None:
    """Add the beta to the request's `betas` if that is where it lists them, and otherwise to its header."""
    headers = dict(request.get("extra_headers") or {})
    header_name = next((name for name in headers if name.lower() == "anthropic-beta"), None)
    if header_name is None and "betas" in request:
        request["betas"] = list(dict.fromkeys([*request["betas"], THINKING_BETA]))
        return
    enabled = headers.get(header_name, "")
    if THINKING_BETA not in enabled:
        headers[header_name or "anthropic-beta"] = f"{enabled},{THINKING_BETA}".lstrip(",")
        request["extra_headers"] = headers


def ask_for_lifetime(request: Json, lifetime: str | None, rule: Cache) -> None:
    """Ask OpenAI for a cache lifetime, unless the model does not offer it or the request has its own."""
    if rule.writes == "end" and lifetime in ("30m", "12h"):
        own_options = request.get("prompt_cache_options") or {}
        request["prompt_cache_options"] = {"ttl": lifetime, **own_options}
    elif rule.writes == "everywhere" and lifetime == "24h":
        request.setdefault("prompt_cache_retention", lifetime)
