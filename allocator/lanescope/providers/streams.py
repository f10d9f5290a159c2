"""Reads usage from a stream, by folding its events into an outline of the whole response. It keeps no content."""

from typing import Any

import msgspec

from lanescope.content.wire import Json
from lanescope.providers import reports
from lanescope.providers.overflows import is_overflow
from lanescope.providers.reports import at
from lanescope.providers.written import written_tokens

_BEDROCK_EVENTS = {
    "messageStart",
    "contentBlockStart",
    "contentBlockDelta",
    "contentBlockStop",
    "messageStop",
}


class StreamReader:
    """Collects the usage and the outcome of one streamed response.

    Invariant: `_body` has the shape of the API's unstreamed response, as far as the events so far describe it.
    Counts in a stream are cumulative, so a later one replaces an earlier one.
    """

    def __init__(self, api: str | None) -> None:
        reports.check_api(api)
        self._api = api
        self._body: Json = {}
        self.finished = False  # The provider has reported the final usage.
        self._stopped = False  # The answer has ended, though its usage may never come.
        self._error: str | None = None
        self.written_tokens = 0  # An estimate of the text so far.

    def feed(self, raw: Any) -> None:
        """Take in the next event, as a dict or an SDK object."""
        event = reports.as_dict(raw)
        self.written_tokens += written_tokens(msgspec.json.encode(event, enc_hook=str))
        kind = str(event.get("type", ""))
        error = event.get("error") or at(event, "response", "error")
        if not error and kind == "error":
            error = event
        if error:
            if is_overflow(error):
                self._error = "context_overflow"
            elif self._error is None:
                self._error = "provider_error"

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
        """Return the fields of a Usage, from the events so far."""
        fields = reports.read(self._body, self._api)
        if self.finished:
            return fields
        # Until the end, an output count is only a placeholder or a lower bound.
        return fields | {"output_tokens": None, "reasoning_tokens": None}

    def error(self) -> str | None:
        """Return the error code if the stream failed, or has not reached its end."""
        if self._error:
            return self._error
        if self.finished or self._stopped:
            return None
        return "incomplete_stream"

    def _append_once(self, key: str, entry: Json) -> None:
        entries = self._body.setdefault(key, [])
        if entry not in entries:
            entries.append(entry)

    def _copy_fields(self, source: Any, *keys: str) -> None:
        """Copy those of these keys that have a value into the outline."""
        for key in keys:
            if value := at(source, key):
                self._body[key] = value

    def _chat(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            message = {"reasoning": reports.shows_reasoning(choice.get("delta"))}
            self._append_once("choices", {"finish_reason": choice.get("finish_reason"), "message": message})
            self._stopped |= bool(choice.get("finish_reason"))
        self._copy_fields(event, "id", "model", "service_tier")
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
            self._append_once("content", {"type": at(event, "content_block", "type")})
        elif kind in ("message_start", "message_delta"):
            usage = at(event, "message", "usage") or event.get("usage") or {}
            reported = {key: value for key, value in usage.items() if value is not None}
            self._body.setdefault("usage", {}).update(reported)
            for key in ("stop_reason", "diagnostics"):
                self._body[key] = at(event, "delta", key) or at(event, "message", key) or self._body.get(key)
            self._copy_fields(event.get("message") or event, "id", "model", "input_transformations")
            self.finished = kind == "message_delta"

    def _gemini(self, event: Json) -> None:
        for candidate in event.get("candidates") or ():
            reason = candidate.get("finishReason") or candidate.get("finish_reason")
            thought = any(part.get("thought") for part in at(candidate, "content", "parts") or ())
            self._append_once(
                "candidates", {"finishReason": reason, "content": {"parts": [{"thought": thought}]}}
            )
            self.finished |= bool(reason)
        if usage := event.get("usageMetadata") or event.get("usage_metadata"):
            self._body["usageMetadata"] = usage
        self._copy_fields(event, "modelVersion", "responseId")

    def _bedrock(self, event: Json) -> None:
        if "reasoningContent" in (at(event, "contentBlockDelta", "delta") or ()):
            self._body["output"] = {"message": {"content": [{"reasoningContent": {}}]}}
        self._body["stopReason"] = at(event, "messageStop", "stopReason") or self._body.get("stopReason")
        self._stopped |= "messageStop" in event
        if usage := at(event, "metadata", "usage"):
            self._copy_fields(event["metadata"], "serviceTier")
            self._body["usage"] = usage
            self.finished = True
