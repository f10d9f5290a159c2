"""Decides which span names are stored. Frameworks name spans after a task's text, a query or a file: all content."""

import re

from lanescope_collector.ingest.spans import Span

KEEP_ALL = "span.name"  # Giving this to --keep-attribute stores every name as it is.
WITHHELD = "(withheld)"
# This matches a name from source code: words joined by dots or underscores, with at most three digits.
_is_identifier = re.compile(r"(?!(?:\D*\d){4})[A-Za-z_][\w.:-]{0,99}", re.ASCII).fullmatch
_VERBS = {
    "chat", "text_completion", "generate_content", "embeddings", "retrieval", "execute_tool", "invoke_agent",
    "create_agent", "invoke_workflow", "GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS",
}  # fmt: skip
_SAFE_ATTRIBUTES = ("gen_ai.request.model", "gen_ai.tool.name", "http.route")


def stored_name(span: Span) -> str:
    """Return as much of the span's name as is known not to be content."""
    if _is_identifier(span.name):
        return span.name
    verb, _, rest = span.name.partition(" ")
    if verb not in _VERBS:
        return WITHHELD
    is_safe_attribute = " " not in rest and any(span.attributes.get(key) == rest for key in _SAFE_ATTRIBUTES)
    if is_safe_attribute or _is_identifier(rest):
        return span.name[:512]
    return verb
