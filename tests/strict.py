"""What providers refuse, written from their documentation. It shares no code with the renderers."""

import re

BINDING = re.compile(r"claude-(fable-5-[1-9]|opus-5-[5-9]|sonnet-5-[5-9])")
BETA = "thinking-binding-controls-2026-08-01"
OPENAI_BLOCKS = {"image_url", "input_audio", "input_text", "output_text", "input_image", "input_file"}
ANTHROPIC_BLOCKS = {
    "image",
    "document",
    "tool_use",
    "tool_result",
    "thinking",
    "redacted_thinking",
    "compaction",
}


def blocks(holder, key="content"):
    content = holder.get(key) or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check(api, request, model=""):
    {"anthropic_messages": anthropic, "openai_chat": chat, "openai_responses": responses}[api](request, model)


def anthropic(request, model):
    messages = request["messages"]
    tools = request.get("tools", [])
    assert request["max_tokens"] > request.get("thinking", {}).get("budget_tokens", 0)
    assert messages[0]["role"] == "user"
    used = set()
    waiting = []
    before = None
    for message in messages:
        role = message["role"]
        content = blocks(message)
        assert message.keys() == {"role", "content"}
        assert content
        assert role in ("user", "assistant") or (role == "system" and before in ("user", "system"))
        assert not OPENAI_BLOCKS & {block["type"] for block in content}
        assert all(block["text"].strip() for block in content if block["type"] == "text")
        results = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        assert sorted(results) == sorted(waiting), "results come in the message after their calls"
        assert all(block["type"] == "tool_result" for block in content[: len(results)])
        waiting = [block["id"] for block in content if block["type"] == "tool_use"]
        before = role
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", name) for name in waiting)
        assert used.isdisjoint(waiting)
        used.update(waiting)
    assert not tools or not all(tool.get("defer_loading") for tool in tools)
    assert all("function" not in tool and "parameters" not in tool for tool in tools)

    everything = [*tools, *blocks(request, "system"), *(block for each in messages for block in blocks(each))]
    marked = [block for block in [*everything, request] if block.get("cache_control")]
    assert len(marked) <= 4
    assert not any(
        b.get("defer_loading") or b.get("type") in ("thinking", "redacted_thinking") for b in marked
    )
    hourly = [block["cache_control"].get("ttl") == "1h" for block in marked]
    assert hourly == sorted(hourly, reverse=True), "one-hour breakpoints come first"
    if "block_binding" in request.get("thinking", {}):
        assert BINDING.search(model)
        assert BETA in [
            *request.get("betas", ()),
            *request.get("extra_headers", {}).get("anthropic-beta", "").split(","),
        ]


def signed_prefixes(request):
    """What came before each thinking block, by its signature."""
    seen = []
    found = {}
    for block in [*request.get("tools", []), *blocks(request, "system")]:
        seen.append(unmarked(block))
    for message in request["messages"]:
        found |= {block["signature"]: list(seen) for block in blocks(message) if block["type"] == "thinking"}
        seen += map(unmarked, blocks(message))
    return found | {None: seen}


def check_thinking(request, made_after):
    """`made_after` has, for each signature, the prompt that the model saw when it made that block."""
    stale = [name for name, prefix in signed_prefixes(request).items() if name and prefix != made_after[name]]
    control = request.get("thinking", {}).get("block_binding", {})
    assert not stale or control.get("prefix_mismatch_behavior") == "drop_block"
    return stale


def unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


def chat(request, model):
    waiting = set()
    for message in request["messages"]:
        assert message["role"] in ("system", "developer", "user", "assistant", "tool")
        assert not ANTHROPIC_BLOCKS & {block["type"] for block in blocks(message)}
        assert not model.startswith("gpt") or not any(
            {"cache_control", "citations"} & b.keys() for b in blocks(message)
        )
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting, "results come directly after their calls"
        waiting = {call["id"] for call in message.get("tool_calls") or ()}
        assert not model.startswith("gpt") or all(len(name) <= 40 for name in waiting)
    openai(request, request["messages"], model)


def responses(request, model):
    items = [] if isinstance(request["input"], str) else request["input"]
    waiting = set()
    for index, item in enumerate(items):
        kind = item.get("type", "message")
        if kind == "message":
            assert item["role"] != "tool"
            assert "tool_calls" not in item
            kinds = (
                {block["type"] for block in item["content"]} if isinstance(item["content"], list) else set()
            )
            assert not kinds & {"text", "image_url", *ANTHROPIC_BLOCKS}
            assert item["role"] != "assistant" or "input_text" not in kinds
        elif kind == "reasoning":
            assert items[index + 1 :]
            assert items[index + 1].get("role") != "user"
        elif kind.endswith("_call_output"):
            waiting.remove(item.get("call_id") or item["id"])
        elif kind in ("function_call", "custom_tool_call", "shell_call", "apply_patch_call", "computer_call"):
            assert len(item["call_id"]) <= 64
            waiting.add(item["call_id"])
    assert not waiting
    openai(request, items, model)


def openai(request, items, model):
    tools = request.get("tools", [])
    assert sum(not tool.get("defer_loading") for tool in tools) <= 128 or not model.startswith("gpt")
    assert not any("input_schema" in tool for tool in tools)
    contents = [
        each for item in items for each in (item.get("content"), item.get("output")) if isinstance(each, list)
    ]
    marked = [block for content in contents for block in content if "prompt_cache_breakpoint" in block]
    assert len(marked) <= 4
    assert not any(block["type"] == "output_text" for block in marked)
    assert not marked or re.match(r"(openai/)?gpt-(5\.[6-9]|[6-9])", model)
