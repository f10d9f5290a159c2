"""Reads a message or a tool, in any of the three APIs' shapes, into one neutral form."""

from typing import Any, Literal

from msgspec import Struct

from lanescope.content.wire import Json, to_text
from lanescope.errors import InvalidInput
from lanescope.vocabulary import Modality

Api = Literal["openai_chat", "openai_responses", "anthropic_messages"]
CHAT: Api = "openai_chat"
RESPONSES: Api = "openai_responses"
ANTHROPIC: Api = "anthropic_messages"

_MEDIA: dict[str, tuple[Modality, Api]] = {
    "image_url": ("image", CHAT),
    "input_audio": ("audio", CHAT),
    "audio_url": ("audio", CHAT),
    "video_url": ("video", CHAT),
    "file": ("file", CHAT),
    "input_image": ("image", RESPONSES),
    "input_file": ("file", RESPONSES),
    "image": ("image", ANTHROPIC),
    "document": ("file", ANTHROPIC),
    "container_upload": ("file", ANTHROPIC),
}
# What Anthropic's own tools leave in a history. Like any unknown block, it counts as its JSON and goes back unchanged.
_ANTHROPIC_BLOCKS = {
    "server_tool_use",
    "mcp_tool_use",
    "tool_reference",
    "tool_addition",
    "search_result",
    "compaction",
}
# Calls that the application runs, and that only the Responses API has.
_BUILT_IN_CALLS = {"shell_call", "local_shell_call", "apply_patch_call", "computer_call"}


class Part(Struct):
    kind: Literal["text", "media", "call", "result", "thinking", "server"]
    text: str = ""  # For a call, its arguments.
    name: str = ""
    call_id: str = ""
    modality: Modality = "text"
    source: Json = {}  # As it was given, for media and for what only one API has.
    parts: list["Part"] = []  # A result's content.
    sealed: int = 0  # The length of a thought's signature.


class Message(Struct):
    role: str
    parts: list[Part]
    apis: set[Api]  # The APIs that take it as it is.

    @property
    def compacts(self) -> bool:
        return any(part.kind == "server" and part.name == "compaction" for part in self.parts)

    @property
    def restarts(self) -> bool:
        """Anthropic ignores all that comes before it."""
        return self.compacts and ANTHROPIC in self.apis

    def flat(self) -> list[Part]:
        return [inner for part in self.parts for inner in (part, *part.parts)]


class Tool(Struct):
    name: str
    description: str | None
    parameters: Json | None
    strict: bool | None
    api: Api | None  # None for a provider's built-in tool.
    deferred: bool = False  # It is not in the prompt until a search finds it.


def read_message(body: Any, name: str) -> Message:
    try:
        return _read(body)
    except InvalidInput as error:
        raise InvalidInput(error.code, f"{name} {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"lacks the key {error}" if isinstance(error, KeyError) else "is not a message"
        raise InvalidInput(
            "invalid_message", f"{name} {problem}. Pass OpenAI or Anthropic messages."
        ) from None


def _read(body: Json) -> Message:
    kind = body.get("type") or ("item_reference" if body.keys() - {"type"} == {"id"} else "message")
    if kind != "message":
        return _read_item(kind, body)
    role = body["role"]
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise InvalidInput("invalid_message", f"has the unknown role {str(role)[:40]!r}.")
    apis: set[Api] = {CHAT, RESPONSES, ANTHROPIC}
    parts = _read_content(body.get("content"), apis)
    if extra := body.keys() - {"role", "content"}:
        apis &= {RESPONSES} if extra & {"type", "status", "phase"} else {CHAT}
    if role == "developer" or not body.get("content"):
        apis.discard(ANTHROPIC)
    if role == "tool":
        return Message("tool", [Part("result", call_id=body["tool_call_id"], parts=parts)], apis)
    if thought := body.get("reasoning_content") or body.get("reasoning"):
        parts.insert(0, Part("thinking", to_text(thought)))
    for call in body.get("tool_calls") or ():
        function = call.get("function") or call["custom"]
        arguments = to_text(function.get("arguments", function.get("input", "")))
        parts.append(Part("call", arguments, function["name"], call["id"]))
    return Message("system" if role == "developer" else role, parts, apis)


def _read_item(kind: str, body: Json) -> Message:
    """The Responses API keeps calls, results and reasoning as items beside messages."""
    role = "assistant"
    if kind in ("function_call", "custom_tool_call"):
        part = Part(
            "call", to_text(body.get("arguments", body.get("input", ""))), body["name"], body["call_id"]
        )
    elif kind in ("function_call_output", "custom_tool_call_output"):
        role, part = (
            "tool",
            Part("result", call_id=body["call_id"], parts=_read_content(body["output"], set())),
        )
    elif kind == "reasoning":
        part = Part("thinking", "".join(entry["text"] for entry in body.get("summary") or ()))
    elif kind in _BUILT_IN_CALLS:
        action = body.get("action") or body.get("operation") or body.get("actions") or ""
        part = Part("call", to_text(action), kind.removesuffix("_call"), body["call_id"], source=body)
    elif kind.removesuffix("_output") in _BUILT_IN_CALLS:
        output = body.get("output") or ""
        inner = Part("text", to_text(output))
        if kind == "computer_call_output":
            inner = Part("media", modality="image", source=body["output"])
        role, part = (
            "tool",
            Part("result", call_id=body.get("call_id") or body["id"], source=body, parts=[inner]),
        )
    elif kind == "image_generation_call" and body.get("result"):
        part = Part("server", name=kind, parts=[Part("media", modality="image", source=body)])
    else:
        part = _opaque(kind, body)
    return Message(role, [part], {RESPONSES})


def _opaque(kind: str, block: Json) -> Part:
    """Parts with one `call_id` are a call and its answer, and are kept together."""
    pair = next(filter(None, map(block.get, ("call_id", "tool_use_id", "approval_request_id", "id"))), "")
    return Part("server", to_text(block), kind, str(pair))


def _read_content(content: Any, apis: set[Api]) -> list[Part]:
    if content is None:
        return []
    if isinstance(content, str):
        return [Part("text", content)]
    parts = []
    for block in content:
        part, takers = _read_block(block)
        parts.append(part)
        apis &= {ANTHROPIC} if "cache_control" in block and CHAT not in takers else takers
    return parts


def _read_block(block: Json) -> tuple[Part, set[Api]]:
    kind = block["type"]
    if kind in ("text", "input_text", "output_text", "refusal"):
        text = block["refusal" if kind == "refusal" else "text"]
        if not isinstance(text, str):
            raise TypeError
        takers: dict[str, set[Api]] = {"text": {CHAT, ANTHROPIC}, "refusal": {CHAT, RESPONSES}}
        if kind == "text" and ("citations" in block or "prompt_cache_breakpoint" in block or not text):
            return Part("text", text), {ANTHROPIC if "citations" in block else CHAT}
        return Part("text", text), takers.get(kind, {RESPONSES})
    if kind == "document" and block["source"].get("type") == "text":
        return Part("text", block["source"]["data"]), {ANTHROPIC}
    if kind in _MEDIA:
        modality, api = _MEDIA[kind]
        return Part("media", modality=modality, source=block), {api}
    if kind == "tool_use":
        return Part("call", to_text(block["input"]), block["name"], block["id"]), {ANTHROPIC}
    if kind == "tool_result":
        content = _read_content(block.get("content"), set())
        return Part("result", call_id=block["tool_use_id"], parts=content), {ANTHROPIC}
    if kind in ("thinking", "redacted_thinking"):
        sealed = len(block.get("signature") or block.get("data") or "")
        return Part("thinking", to_text(block.get("thinking", "")), sealed=sealed), {ANTHROPIC}
    known = kind.endswith("_tool_result") or kind in _ANTHROPIC_BLOCKS
    return _opaque(kind, block), {ANTHROPIC} if known else {CHAT, RESPONSES, ANTHROPIC}


def read_tool(body: Any, name: str) -> Tool:
    if isinstance(body, dict):
        nested = isinstance(body.get("function"), dict)
        spec = body["function"] if nested else body
        api = CHAT if nested else ANTHROPIC if "input_schema" in body else None
        if not nested and body.get("type") == "function":
            api = RESPONSES
        spec = body["custom"] if isinstance(body.get("custom"), dict) else spec
        label = spec.get("name") or (spec.get("server_label") or body.get("type") if api is None else None)
        if isinstance(label, str):
            schema = spec.get("input_schema", spec.get("parameters"))
            return Tool(
                label,
                spec.get("description"),
                schema,
                spec.get("strict"),
                api,
                bool(body.get("defer_loading")),
            )
    raise InvalidInput("invalid_message", f"{name} has no name. Pass an OpenAI or Anthropic tool definition.")
