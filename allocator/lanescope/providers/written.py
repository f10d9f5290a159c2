"""Estimates how much a model wrote from its answer's text, for a call whose usage the provider did not report."""

import math
import re

BYTES_PER_TOKEN = 4
# These are the fields that hold generated text, in any API's answer or stream event.
_find_texts = re.compile(
    rb'"(?:content|text|delta|refusal|arguments|partial_json|input|thinking|reasoning|reasoning_content)"'
    rb': ?"([^"\\]*(?:\\.[^"\\]*)*)"'
).findall
# A Responses stream sends each text as deltas, and then whole in several other events.
_repeats_text = re.compile(rb'"type": ?"response\.[a-z_.]*(?<!\.delta)"').search


def written_tokens(data: bytes | bytearray) -> int:
    """Estimate the tokens of generated text in the JSON of one answer, or of one event of a stream."""
    if _repeats_text(data):
        return 0
    text_bytes = sum(map(len, _find_texts(data)))
    return math.ceil(text_bytes / BYTES_PER_TOKEN)
