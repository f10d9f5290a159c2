"""The policy that `lanescope init` writes."""

import json

from lanescope.counters.estimator import ANTHROPIC_TOOL_PROMPT
from lanescope.errors import LanescopeError
from lanescope.models.prices import find_listing

_TEMPLATE = """\
# How one model's context window is divided. All sizes are in tokens.
release = {release}  # Give each change a new name; charts can be split by it.
context_window = {window}
{limit_line}

# The default counter is an estimate that errs high. With a real tokenizer, remove this line.
allow_estimated_required = true
protect_prefix = true  # Tools, instructions and examples go in first, so that the cache keeps them.
deduplicate = true

[reserves]
output = {output}  # Sent to the provider as the output cap.
protocol = {protocol}  # Framing that the provider adds.
safety = {safety}  # Headroom for counting error.

# Maximums, not shares: together they may pass the window.
[lanes]
instructions = {{ max_tokens = {half} }}
demonstrations = {{ max_tokens = {eighth} }}
# The newest turns are kept. Cutting in steps leaves the cached prefix alone between cuts.
conversation = {{ max_tokens = {most}, order = "recent", eviction_step = {eighth} }}
evidence = {{ max_tokens = {half} }}
memory = {{ max_tokens = {eighth} }}
tools = {{ max_tokens = {quarter} }}
"""


def starter_policy(model: str, window: int | None) -> str:
    if window is None and (found := find_listing(None, model)):
        window = found.model.context_window
    if not window:
        message = f"the context window of {model!r} is not known. Give it with --window."
        raise LanescopeError("unknown_model", message)
    output, safety = min(4096, window // 8), window // 50
    tool_prompt = ANTHROPIC_TOOL_PROMPT if "claude" in model.lower() else 0
    protocol = min(window // 8, 32 + tool_prompt)
    if model.lower().startswith("gpt-5") and window == 400_000:
        input_limit = 272_000  # These models limit input apart from the window.
        limit_line = f"max_input_tokens = {input_limit}"
    else:
        input_limit = window - output
        limit_line = "# If the route limits input apart from the window, set max_input_tokens."
    capacity = input_limit - protocol - safety
    return _TEMPLATE.format(
        release=json.dumps(f"{model[:150]}-v1", ensure_ascii=False),
        window=window,
        limit_line=limit_line,
        output=output,
        protocol=protocol,
        safety=safety,
        most=capacity * 3 // 4,
        half=capacity // 2,
        quarter=capacity // 4,
        eighth=capacity // 8,
    )
