"""The policy that `lanescope init` writes."""

import json

from lanescope.counters.estimator import ANTHROPIC_TOOL_PROMPT
from lanescope.errors import LanescopeError
from lanescope.prices import find_model

_TEMPLATE = """\
# How one model's context window is divided. All sizes are in tokens.
release = {release}  # Give each change a new name; charts can be split by it.
context_window = {window}
{input_limit}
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
    found = find_model(None, model)
    if not (window := window or (found[1].context_window if found else None)):
        raise LanescopeError(
            "unknown_model", f"the context window of {model!r} is not known. Give it with --window."
        )
    output, safety = min(4096, window // 8), window // 50
    protocol = min(window // 8, 32 + ANTHROPIC_TOOL_PROMPT * ("claude" in model.lower()))
    # The GPT-5 models with a 400,000 window take at most 272,000 of input.
    limited = model.lower().startswith("gpt-5") and window == 400_000
    capacity = (272_000 if limited else window - output) - protocol - safety
    return _TEMPLATE.format(
        release=json.dumps(f"{model[:150]}-v1", ensure_ascii=False),
        window=window,
        input_limit="max_input_tokens = 272000\n"
        if limited
        else "# If the route limits input apart from the window, set max_input_tokens.\n",
        output=output,
        protocol=protocol,
        safety=safety,
        most=capacity * 3 // 4,
        half=capacity // 2,
        quarter=capacity // 4,
        eighth=capacity // 8,
    )
