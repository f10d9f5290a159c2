"""Folds a stream's events into the outline of the response that they spell out. It keeps no content."""

from typing import Any

from lanescope.content.wire import Json
from lanescope.providers import reports
from lanescope.providers.reports import at

_BEDROCK_EVENTS = {
    "messageStart",
    "contentBlockStart",
    "contentBlockDelta",
    "contentBlockStop",
    "messageStop",
}


class StreamReader:
    """Counts in a stream are cumulative, so a later one replaces an earlier one."""

    def __init__(self, api: str | None) -> None:
        reports.check_api(api)
        self._api = api
        self._body: Json = {}
        self.finished = False  # The provider has given its last word on usage.
        self._stopped = False  # The answer has ended, though its usage may never come.
        self._error: str | None = None

    def feed(self, raw: Any) -> None:
        event = reports.as_dict(raw)
        kind = str(event.get("type", ""))
        if error := event.get("error") or at(event, "response", "error") or (kind == "error" and event):
            self._error = (
                "context_overflow" if reports.is_overflow(error) else self._error or "provider_error"
            )
        if "choices" in event or event.get("object") == "chat.completion.chunk":
            self._chat(event)
        elif kind.startswith("response."):
            self._responses(kind, event)
        elif kind.startswith(("message_", "content_block_")):
            self._anthropic(kind, event)
        elif event.keys() & {"candidates", "usageMetadata", "usage_metadata"}:
            self._gemini(event)
        elif event.keys() & _BEDROCK_EVENTS or at(event, "metadata", "usage"):
            self._bedrock(event)
        elif event.get("usage"):
            self._chat(event)

    def fields(self) -> Json:
        fields = reports.read(self._body, self._api)
        # Until the end, an output count is only a placeholder or a lower bound.
        return fields if self.finished else fields | {"output_tokens": None, "reasoning_tokens": None}

    def error(self) -> str | None:
        return self._error or (None if self.finished or self._stopped else "incomplete_stream")

    def _keep(self, key: str, entry: Json) -> None:
        if entry not in self._body.setdefault(key, []):
            self._body[key].append(entry)

    def _note(self, source: Any, *keys: str) -> None:
        self._body.update({key: value for key in keys if (value := at(source, key))})

    def _chat(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            message = {"reasoning": reports.shows_reasoning(choice.get("delta"))}
            self._keep("choices", {"finish_reason": choice.get("finish_reason"), "message": message})
            self._stopped |= bool(choice.get("finish_reason"))
        self._note(event, "id", "model", "service_tier")
        if at(event, "usage", "prompt_tokens"):
            self._body["usage"] = event["usage"]
            self.finished = True

    def _responses(self, kind: str, event: Json) -> None:
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            response = event["response"]
            self._body = {
                **response,
                "output": [{"type": item["type"]} for item in response.get("output") or ()],
            }
            self.finished = True

    def _anthropic(self, kind: str, event: Json) -> None:
        if kind == "content_block_start":
            self._keep("content", {"type": at(event, "content_block", "type")})
        elif kind in ("message_start", "message_delta"):
            usage = at(event, "message", "usage") or event.get("usage") or {}
            self._body.setdefault("usage", {}).update({k: v for k, v in usage.items() if v is not None})
            for key in ("stop_reason", "diagnostics"):
                self._body[key] = at(event, "delta", key) or at(event, "message", key) or self._body.get(key)
            self._note(event.get("message") or event, "id", "model", "input_transformations")
            self.finished = kind == "message_delta"

    def _gemini(self, event: Json) -> None:
        for candidate in event.get("candidates") or ():
            reason = candidate.get("finishReason") or candidate.get("finish_reason")
            thought = any(part.get("thought") for part in at(candidate, "content", "parts") or ())
            self._keep("candidates", {"finishReason": reason, "content": {"parts": [{"thought": thought}]}})
            self.finished |= bool(reason)
        if usage := event.get("usageMetadata") or event.get("usage_metadata"):
            self._body["usageMetadata"] = usage
        self._note(event, "modelVersion", "responseId")

    def _bedrock(self, event: Json) -> None:
        if "reasoningContent" in (at(event, "contentBlockDelta", "delta") or ()):
            self._body["output"] = {"message": {"content": [{"reasoningContent": {}}]}}
        self._body["stopReason"] = at(event, "messageStop", "stopReason") or self._body.get("stopReason")
        self._stopped |= "messageStop" in event
        if usage := at(event, "metadata", "usage"):
            self._note(event["metadata"], "serviceTier")
            self._body["usage"] = usage
            self.finished = True
