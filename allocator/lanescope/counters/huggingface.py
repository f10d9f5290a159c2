"""An open model's own tokenizer and chat template."""

import json
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lanescope.content.wire import Json
from lanescope.counters.base import Counter, MediaRule, read_request, unavailable
from lanescope.prompts.parts import Api, Message, Part, Tool
from lanescope.providers import openai_chat
from lanescope.selection.digests import digest

_USER = {"role": "user", "content": "x"}
_ASSISTANT = {"role": "assistant", "content": "x"}
_TOOL = openai_chat.write_tool(Tool("x", "x", {"type": "object", "properties": {}}, None, None))


class HuggingFaceCounter(Counter):
    """Counts with an open model's own tokenizer and chat template.

    `name` is a model on the Hub, or a folder with tokenizer.json and tokenizer_config.json.
    It counts what the chat template renders, so a template that leaves tools out charges nothing for them.
    """

    additive = False

    def __init__(self, name: str, *, revision: str | None = None, media: MediaRule | None = None) -> None:
        try:
            self._load(name, revision)
            two_messages = self._count_chat([_USER, _ASSISTANT, _USER]) - self._count_chat([_USER])
        except Exception as error:
            remedy = "Install the huggingface extra, and name a model that has a tokenizer.json and a chat template."
            raise unavailable(f"cannot load the tokenizer {name!r}", error, remedy) from error
        self.message_framing = math.ceil(two_messages / 2) - self.count_text("x")
        self.media = media

    def _load(self, name: str, revision: str | None) -> None:
        from huggingface_hub import hf_hub_download
        from jinja2.sandbox import ImmutableSandboxedEnvironment
        from tokenizers import Tokenizer

        def read(file: str) -> str:
            if Path(name).is_dir():
                return Path(name, file).read_text(encoding="utf-8-sig")
            downloaded = hf_hub_download(name, file, revision=revision)
            return Path(downloaded).read_text(encoding="utf-8-sig")

        def refuse(message: str) -> None:
            raise ValueError(message)

        vocabulary = read("tokenizer.json")
        config = json.loads(read("tokenizer_config.json"))
        template = config.get("chat_template") or read("chat_template.jinja")
        if isinstance(template, list):
            template = next(entry["template"] for entry in template if entry["name"] == "default")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        variables: dict[str, Any] = {
            "raise_exception": refuse,
            "strftime_now": lambda f: datetime.now(UTC).strftime(f),
        }
        for key in ("bos_token", "eos_token"):
            token = config.get(key) or ""
            variables[key] = token["content"] if isinstance(token, dict) else token
        self._template = jinja.from_string(template, variables)
        self._tokenizer = Tokenizer.from_str(vocabulary).compile()
        self.release = f"huggingface-1/{Path(name).name}@{digest([vocabulary, template])[:12]}"

    def _encode(self, text: str, *, ordinary: bool) -> int:
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=ordinary, padding=None, truncation=None
        )
        return len(encoding.ids)

    def _count_chat(self, messages: list[Json], tools: list[Json] | None = None) -> int:
        try:
            text = self._template.render(messages=messages, tools=tools, add_generation_prompt=True)
        except Exception as error:
            remedy = "The model server would refuse them too; check the order of roles."
            raise unavailable("the chat template refuses these messages", error, remedy) from error
        return self._encode(text, ordinary=False)

    def count_text(self, text: str) -> int:
        return self._encode(text, ordinary=True)

    def count_call(self, call: Part) -> int:
        with_call = _for_template(Message("assistant", [call], frozenset()))
        empty_answer = {**_ASSISTANT, "content": ""}
        return max(0, self._count_chat([_USER, *with_call]) - self._count_chat([_USER, empty_answer]))

    def count_result(self, result: Part) -> int:
        return 0

    def count_tool(self, tool: Tool, body: Json) -> int:
        # What the template says once about tools in general belongs to the protocol reserve.
        with_tool = self._count_chat([_USER], tools=[_TOOL, openai_chat.write_tool(tool)])
        without_tool = self._count_chat([_USER], tools=[_TOOL])
        return with_tool - without_tool

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        messages, tools = read_request(request)
        bodies = [body for message in messages for body in _for_template(message)]
        schemas = [openai_chat.write_tool(tool) for tool, _ in tools]
        return media_tokens + self._count_chat(bodies, tools=schemas or None)


def _for_template(message: Message) -> list[Json]:
    """Return a message as chat templates expect it: plain text, with a call's arguments as an object."""

    def without_media(parts: list[Part]) -> list[Part]:
        kept = [part for part in parts if part.kind not in ("media", "server")]
        return [
            Part(
                part.kind,
                text=part.text,
                name=part.name,
                call_id=part.call_id,
                parts=without_media(part.parts),
            )
            for part in kept
        ]

    bodies = openai_chat.write_message(Message(message.role, without_media(message.parts), frozenset()))
    for body in bodies:
        body["content"] = body["content"] or ""
        for call in body.get("tool_calls", ()):
            call["function"]["arguments"] = openai_chat.parse_arguments(call["function"]["arguments"])
    return bodies
