"""Which span names are stored. Frameworks name spans after a task's text, a query or a file, and that is content."""

import re

from lanescope_collector.ingest.spans import Span

KEEP_ALL = "span.name"  # As a --keep-attribute.
WITHHELD = "(withheld)"
# A name from a program's source: words joined by dots or underscores, with hardly a digit.
_IDENTIFIER = re.compile(r"(?!(?:\D*\d){4})[A-Za-z_][\w.:-]{0,99}", re.ASCII).fullmatch
_VERBS = {
    "chat", "text_completion", "generate_content", "embeddings", "retrieval", "execute_tool", "invoke_agent",
    "create_agent", "invoke_workflow", "GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS",
}  # fmt: skip
_OBJECTS = ("gen_ai.request.model", "gen_ai.tool.name", "http.route")


def stored_name(span: Span) -> str:
    if _IDENTIFIER(span.name):
        return span.name
    verb, _, rest = span.name.partition(" ")
    if verb not in _VERBS:
        return WITHHELD
    named = _IDENTIFIER(rest) or (
        " " not in rest and any(span.attributes.get(key) == rest for key in _OBJECTS)
    )
    return span.name[:512] if named else verb
