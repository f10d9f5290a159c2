"""Reads one block of a message into a part, in any provider's, instrumentor's or agent's spelling."""

import re
from typing import Any

from lanescope.prompts.digests import as_text
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api, Part
from lanescope.vocabulary import Modality

Block = dict[str, Any]

EVERY_API = frozenset([CHAT, RESPONSES, ANTHROPIC])
ONLY = {api: frozenset([api]) for api in EVERY_API}

# The types of text block, each with the APIs that accept it.
_TEXT: dict[str, frozenset[Api]] = {
    "text": frozenset([CHAT, ANTHROPIC]),
    "refusal": frozenset([CHAT, RESPONSES]),
    "input_text": ONLY[RESPONSES],
    "output_text": ONLY[RESPONSES],
    "summary_text": ONLY[RESPONSES],
}
_THINKING = {"thinking", "redacted_thinking", "reasoning"}
# The types of media block, each with its modality and the APIs that accept it.
_MEDIA: dict[str, tuple[Modality, frozenset[Api]]] = {
    "image_url": ("image", ONLY[CHAT]),
    "input_audio": ("audio", ONLY[CHAT]),
    "audio_url": ("audio", ONLY[CHAT]),
    "video_url": ("video", ONLY[CHAT]),
    "file": ("file", ONLY[CHAT]),
    "input_image": ("image", ONLY[RESPONSES]),
    "input_file": ("file", ONLY[RESPONSES]),
    "computer_screenshot": ("image", ONLY[RESPONSES]),
    "image": ("image", ONLY[ANTHROPIC]),
    "document": ("file", ONLY[ANTHROPIC]),
    "container_upload": ("file", ONLY[ANTHROPIC]),
    # These are instrumentors' and gateways' spellings, which are passed on as they are.
    "audio": ("audio", EVERY_API),
    "video": ("video", EVERY_API),
    "image-data": ("image", EVERY_API),
    **dict.fromkeys(("blob", "uri", "binary", "media", "file-data"), ("file", EVERY_API)),
}
# The application runs these calls, and sends their results. The provider runs any other.
_CALLS = {"tool_use", "function_call", "custom_tool_call", "tool_call", "tool-call", "toolCall"}
_RESULTS = {
    "tool_result",
    "function_call_output",
    "custom_tool_call_output",
    "tool-result",
    "tool_call_response",
}
# The application runs these too, but only the Responses API has them.
_BUILT_IN_CALLS = {"shell_call", "local_shell_call", "apply_patch_call", "computer_call"}
_BUILT_IN_RESULTS = {f"{name}_output" for name in _BUILT_IN_CALLS}
_ANTHROPIC_BLOCKS = {
    "compaction",
    "mcp_tool_use",
    "search_result",
    "server_tool_use",
    "tool_addition",
    "tool_reference",
    "tool_result",
    "tool_use",
}
# Gemini and Bedrock name a block by its only key.
_TYPE_BY_KEY = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "image", "document", "video"), "media"),
    "reasoningContent": "reasoning",
    "json": "text",
}
_CALL_ID_KEYS = ("call_id", "tool_use_id", "tool_call_id", "toolCallId", "toolUseId", "id")
_MARKER_KEYS = ("cache_control", "prompt_cache_breakpoint", "providerOptions")
_is_call = re.compile(r"(tool_use|[_-]call|toolCall)$").search
is_result = re.compile(r"(tool[_-]result|_call_output|_call_response|search_output)$").search


def read_block(given: Any) -> tuple[Part, frozenset[Api]]:
    """Return the block as a part, and the APIs that accept it unchanged inside a message."""
    kind, block = typed(given)
    if kind in _TEXT:
        return _text(kind, block)
    if kind in _MEDIA:
        return _media(kind, block)
    if kind in _THINKING:
        apis = EVERY_API if kind == "reasoning" else ONLY[ANTHROPIC]
        return _thinking(block), apis
    if kind in _CALLS or kind in _BUILT_IN_CALLS:
        part = read_call(block)
        part.portable = kind in _CALLS
    elif kind in _RESULTS or kind in _BUILT_IN_RESULTS:
        part = read_result(block, _result_content(block))
        part.portable = kind in _RESULTS
    else:
        part = _server_part(kind, given)
    if kind in _ANTHROPIC_BLOCKS or kind.endswith("_tool_result"):
        return part, ONLY[ANTHROPIC]
    return part, EVERY_API


def read_call(block: Block) -> Part:
    """Return the part for a tool call."""
    name = first(block, "name", "toolName")
    if not name:
        # A built-in tool is named only by its type, as in `shell_call`.
        name = str(block.get("type")).removesuffix("_call")
    arguments = first(block, "input", "arguments", "args", "action", "operation", "actions")
    return Part(
        "call",
        text=as_text(arguments),
        name=_string(name),
        call_id=_string(first(block, *_CALL_ID_KEYS)),
        source=block,
        arguments=arguments,
    )


def read_result(block: Block, content: Any) -> Part:
    """Return the part for a tool result with this content."""
    if isinstance(content, dict) and "type" in content and "value" in content:
        content = content["value"]  # Vercel AI wraps a result.
    return Part(
        "result",
        name=_string(first(block, "name", "toolName")),
        call_id=_string(first(block, *_CALL_ID_KEYS)),
        source=block,
        parts=[_inside_result(inner) for inner in listed(content)],
    )


def typed(block: Any) -> tuple[str, Block]:
    """Return a block's type, and the dict that holds its fields. The type is empty if it cannot be told."""
    if not isinstance(block, dict):
        return "text", {"text": block}
    kind = block.get("type")
    if isinstance(kind, str):
        return kind, block
    if "text" in block:
        kind = "thinking" if block.get("thought") else "text"
        return kind, block
    for key, kind in _TYPE_BY_KEY.items():
        inner = block.get(key)
        if isinstance(inner, dict):
            fields = {"text": inner} if kind == "text" else inner
            return kind, fields
    return "", block


def first(block: Block, *keys: str) -> Any:
    """Return the value of the first of these keys that is not None."""
    for key in keys:
        if (value := block.get(key)) is not None:
            return value
    return None


def listed(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and anything else as a list of one."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def unmarked(block: Any) -> Any:
    """Return the block without its cache marker, which a client moves from call to call."""
    if not isinstance(block, dict):
        return block
    return {key: value for key, value in block.items() if key not in _MARKER_KEYS}


def _text(kind: str, block: Block) -> tuple[Part, frozenset[Api]]:
    text = as_text(first(block, "text", "content", "refusal"))
    apis = _TEXT[kind]
    if kind == "text" and "citations" in block:
        apis = ONLY[ANTHROPIC]
    elif kind == "text" and ("prompt_cache_breakpoint" in block or not text):
        apis = ONLY[CHAT]
    return Part("text", text, source=block), apis


def _media(kind: str, block: Block) -> tuple[Part, frozenset[Api]]:
    modality, apis = _MEDIA[kind]
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") == "text":
        return Part("text", as_text(source.get("data")), name=kind, source=block), apis
    return Part("media", modality=modality, source=block), apis


def _thinking(block: Block) -> Part:
    thought = first(block, "thinking", "text", "reasoning", "reasoningText")
    if thought is None:  # The Responses API lists the summary's paragraphs.
        entries = listed(block.get("summary")) + listed(block.get("content"))
        thought = "".join(as_text(typed(entry)[1].get("text")) for entry in entries)
    return Part(
        "thinking",
        text=as_text(thought),
        source=block,
        signature=as_text(first(block, "signature", "thinkingSignature", "data")),
        encrypted=as_text(block.get("encrypted_content")),
    )


def _server_part(kind: str, block: Block) -> Part:
    """Return the part for a block that the provider handles, noting the call or result that it amounts to."""
    part = _opaque(kind, block)
    if is_result(kind):
        part.acts_as = read_result(block, _result_content(block))
    elif _is_call(kind):
        part.acts_as = read_call(block)
    if kind == "image_generation_call" and block.get("result"):
        # The model sees the picture, and not its Base64.
        part.text = ""
        part.call_id = ""
        part.parts = [Part("media", modality="image", source=block)]
    return part


def _opaque(kind: str, block: Block) -> Part:
    """Return a server part whose text is the block's JSON."""
    call_id = (
        block.get("call_id")
        or block.get("tool_use_id")
        or block.get("approval_request_id")
        or block.get("id")
    )
    return Part(
        "server",
        text=as_text(unmarked(block)),
        name=kind,
        call_id=str(call_id or ""),
        source=block,
        portable=False,
    )


def _inside_result(given: Any) -> Part:
    """Return the part for one block of a tool result's content."""
    kind, block = typed(given)
    if kind in _TEXT:
        return _text(kind, block)[0]
    if kind in _MEDIA:
        return _media(kind, block)[0]
    return _opaque(kind, given)


def _result_content(block: Block) -> Any:
    return first(block, "content", "output", "response", "result", "tools")


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""
