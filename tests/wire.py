"""Agents' requests in the three APIs, and a provider's count of them. It shares no code with the allocator."""

import json

PATHS = {
    "anthropic_messages": "/v1/messages",
    "openai_chat": "/v1/chat/completions",
    "openai_responses": "/v1/responses",
}
TASK = "Mend the build."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def filler(tokens, seed=""):
    return f"{seed} " + "some words here " * (tokens // 4)


def count(body):
    """A token for every four bytes of the prompt's JSON."""
    parts = [body.get(key) for key in ("tools", "system", "instructions", "messages", "input")]
    return len(json.dumps(parts)) // 4


def usage(api, tokens):
    if api == "openai_chat":
        return {"choices": [], "usage": {"prompt_tokens": tokens, "completion_tokens": 5}}
    return {"usage": {"input_tokens": tokens, "output_tokens": 5}}


def messages_of(body):
    return body.get("messages") or body["input"]


def tool(api, name):
    described = {"name": name, "description": f"The tool {name}."}
    if api == "anthropic_messages":
        return described | {"input_schema": SCHEMA}
    if api == "openai_chat":
        return {"type": "function", "function": described | {"parameters": SCHEMA}}
    return {"type": "function", **described, "parameters": SCHEMA}


def tool_step(api, call_id, result, name="read", path=None):
    arguments = {"path": path or f"/src/{call_id}"}
    if api == "anthropic_messages":
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]
    function = {"name": name, "arguments": json.dumps(arguments)}
    if api == "openai_chat":
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    return [
        {"type": "function_call", "call_id": call_id, **function},
        {"type": "function_call_output", "call_id": call_id, "output": result},
    ]


def declaration(api, name):
    """Messages that give the model a tool in the middle of a conversation."""
    if api == "openai_responses":
        namespace = {"type": "namespace", "name": "more", "description": "", "tools": [tool(api, name)]}
        return [{"type": "additional_tools", "role": "developer", "tools": [namespace]}]
    if api == "anthropic_messages":
        found = [{"type": "tool_reference", "tool_name": name}, {"type": "text", "text": filler(300)}]
        return tool_step(api, f"search_{name.lower()}", found, name="search")
    return [{"role": "system", "content": f"You now have {name}."}]


def request(api, model, steps, *, task=TASK, cap=None, rules="KEEP the rules."):
    """`steps` are lists of messages. Tools and instructions have KEEP in their names or text."""
    messages = [{"role": "user", "content": task}, *(message for step in steps for message in step)]
    tools = [tool(api, "read"), tool(api, "KEEP_unused")]
    if api == "anthropic_messages":
        return {
            "model": model,
            "max_tokens": cap or 500,
            "system": rules,
            "tools": tools,
            "messages": messages,
        }
    if api == "openai_chat":
        body = {"model": model, "tools": tools, "messages": [{"role": "system", "content": rules}, *messages]}
        return body | ({"max_completion_tokens": cap} if cap else {})
    body = {
        "model": model,
        "instructions": rules,
        "input": [*declaration(api, "KEEP_first"), *messages],
        "tools": tools,
    }
    return body | ({"max_output_tokens": cap} if cap else {})


def reads(api, steps, tokens):
    return [tool_step(api, f"call_{number}", filler(tokens, number)) for number in range(steps)]
