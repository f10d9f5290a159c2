"""Looks up a session's title, and a tool call's file or command, in the agent's own log.

These are prompt content. They are for showing on this machine, so nothing here writes, logs or raises any of them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from lanescope.prompts.digests import as_text, utf8
from lanescope.prompts.itemizer import named_file
from lanescope.providers.reports import at
from lanescope_collector.ingest import compression
from lanescope_collector.ingest.files import FileContent, paths_with_known_suffix
from lanescope_collector.ingest.logs.calls import BAD_FIELD_ERRORS, Line
from lanescope_collector.ingest.logs.lines import MAX_LINE_BYTES, parse_line

MAX_NAME_LENGTH = 160
MAX_REMEMBERED_LOGS = 256
_MIN_ID_LENGTH = 6  # A shorter id could be part of any file's name.
# Where each type of line keeps a title, from the weakest claim to the strongest.
_TITLES = {
    "summary": "summary",
    "ai-title": "aiTitle",
    "thread_name_updated": "thread_name",
    "session_info": "name",
    "custom-title": "customTitle",
}
_ARGUMENT_KEYS = ("command", "cmd", "pattern", "query", "url", "description")
# Parsing is slow, so only the lines that may hold what is wanted are parsed.
_may_hold_title = re.compile("|".join(f'"{kind}"' for kind in _TITLES).encode()).search
_may_hold_call = re.compile(rb'"(tool_use|toolCall|function_call|custom_tool_call)"').search


class SessionNames(Struct, frozen=True):
    title: str | None = None  # The agent's own, or else the start of the first question.
    branch: str | None = None


class _LogVersion(Struct, frozen=True):
    path: Path
    size: int
    mtime_ns: int


class Names:
    """The names in the logs under some paths. With no paths, or once a log is gone, nothing is found."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self._paths = paths

    def session(self, conversation: str) -> SessionNames:
        if "/" in conversation:
            return SessionNames()  # A subagent's lines share its parent's title.
        own_logs = [log for log in self._logs_of(conversation) if conversation in log.path.name]
        return _read_session(own_logs[0]) if own_logs else SessionNames()

    def tool_call(self, conversation: str, tool_call_id: str) -> str | None:
        """Return the file that a tool call named, or else its command or other main argument."""
        for log in self._logs_of(conversation):
            if name := _read_tool_calls(log).get(tool_call_id):
                return name
        return None

    @cached_property
    def _files(self) -> list[Path]:
        files: list[Path] = []
        for path in self._paths:
            files += paths_with_known_suffix(path) if path.is_dir() else [path]
        return files

    def _logs_of(self, conversation: str) -> Iterator[_LogVersion]:
        """Yield the logs of a session and its subagents. Every agent puts the session's id in their paths."""
        session = conversation.partition("/")[0]
        if len(session) < _MIN_ID_LENGTH:
            return
        for path in self._files:
            if session in str(path):
                with suppress(OSError):
                    if path.is_file():
                        status = path.stat()
                        yield _LogVersion(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=MAX_REMEMBERED_LOGS)
def _read_session(log: _LogVersion) -> SessionNames:
    titles: dict[str, str | None] = {}
    question = None
    branch = None
    for text in _lines(log):
        if question and not _may_hold_title(text):
            continue
        line = parse_line(text) or {}
        with suppress(*BAD_FIELD_ERRORS):
            entry = line.get("payload") or line
            kind = entry.get("type")
            if kind in _TITLES:
                titles[kind] = _short(entry.get(_TITLES[kind]))
            branch = branch or _short(line.get("gitBranch") or at(entry, "git", "branch"))
            question = question or _question(line, entry)
    claims = [titles.get(kind) for kind in reversed(_TITLES)]
    return SessionNames(title=next(filter(None, claims), question), branch=branch)


def _question(line: Line, entry: Line) -> str | None:
    """Return what a person typed in this line, if anything. The agents wrap their own text in tags."""
    if entry.get("type") == "user_message":
        content = entry.get("message")
    elif at(line, "message", "role") == "user" and not line.get("isMeta"):
        content = line["message"].get("content")
    else:
        return None
    if isinstance(content, list):
        content = content[0].get("text")
    text = _short(content)
    return None if text is None or text.startswith("<") else text


@lru_cache(maxsize=MAX_REMEMBERED_LOGS)
def _read_tool_calls(log: _LogVersion) -> dict[str, str | None]:
    names: dict[str, str | None] = {}
    for text in _lines(log):
        if _may_hold_call(text):
            with suppress(*BAD_FIELD_ERRORS):
                names.update(_tool_calls_in(parse_line(text)))
    return names


def _tool_calls_in(value: Any) -> Iterator[tuple[str, str | None]]:
    """Yield the id and name of each tool call, wherever a line's format nests it."""
    if isinstance(value, list):
        for entry in value:
            yield from _tool_calls_in(entry)
    elif isinstance(value, dict):
        call_id = value.get("call_id") or value.get("id")
        arguments = value.get("input") or value.get("arguments")
        if isinstance(call_id, str) and arguments:
            yield call_id, _main_argument(arguments)
        else:
            yield from _tool_calls_in(list(value.values()))


def _main_argument(arguments: Any) -> str | None:
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    if path := named_file(arguments):
        return _short(path)
    if isinstance(arguments, dict):
        arguments = next((arguments[key] for key in _ARGUMENT_KEYS if key in arguments), arguments)
    if isinstance(arguments, list):
        arguments = " ".join(map(as_text, arguments))
    return _short(as_text(arguments))


def _lines(log: _LogVersion) -> Iterator[bytes]:
    with suppress(OSError, *compression.ERRORS), log.path.open("rb") as file:
        stream = FileContent(file).buffered()
        while text := stream.readline(MAX_LINE_BYTES):
            yield text


def _short(value: Any) -> str | None:
    """Return a text as one short line of valid UTF-8, or None if it is empty or not a text."""
    if not isinstance(value, str):
        return None
    line = " ".join(value[: 4 * MAX_NAME_LENGTH].split())
    if len(line) > MAX_NAME_LENGTH:
        line = line[: MAX_NAME_LENGTH - 1] + "…"
    return utf8(line).decode(errors="replace") or None
