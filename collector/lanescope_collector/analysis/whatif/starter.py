"""The policy that `lanescope init` writes."""

from typing import Literal

import tomlkit

from lanescope.errors import LanescopeError
from lanescope.models.rules import Models

PROTOCOL_RESERVE = 16
_TEMPLATE = """\
# How one model's context window is divided. All sizes are in tokens.
release = {release}  # Give each change a new name; charts can be split by it.
model = {model}  # Sets the size of images, the cache's prices and the first prediction.
context_window = {window}  # Input and output together.
{limits}
counter = "calibrated"  # Estimates each item, and corrects the total from the provider's own counts.
keep_first_user = true  # The task is never dropped, and a line marks where steps were.
protect_prefix = true  # Tools, instructions and examples go in first, so that the cache keeps them.
deduplicate = true  # A passage that is retrieved twice is sent once.
{lifetime}
[reserves]
output = {output}  # Room for the answer and its thinking. `fit` sends it as the output cap.
protocol = {protocol}  # Framing around the messages.
safety = {safety}  # Headroom for counting error.

# Old tool results give way to a one-line note. Offer lanescope.recall_tool(), and the model can get one back.
[clear]
{when}
keep_steps = 20  # The newest steps are left whole.
min_tokens = 200  # A smaller result costs little more than its note.
tool_inputs = false  # True saves more where calls write whole files.
except_tools = []  # Tools whose results cannot be had again.

# Maximums, not shares: together they may pass the window.
[lanes]
instructions = {{ max_tokens = {half} }}
demonstrations = {{ max_tokens = {eighth} }}
# The newest steps are kept. Cutting much at once leaves the cached prefix alone between cuts.
conversation = {{ max_tokens = {window}, order = "recent", eviction_step = {eighth} }}
evidence = {{ max_tokens = {half} }}
memory = {{ max_tokens = {eighth} }}
tools = {{ max_tokens = {half} }}
"""
_WHEN_PAYS = 'when = "pays"  # Clear once carrying them has cost as much as rewriting the cache will.'
_WHEN_FULL = 'when = "full"  # Clear only in place of a drop. "pays" saves more, but an agent may then need more calls.'
_WHEN_THINKING_IS_SIGNED = """\
# This model's signed thinking is lost after any edit before it, so results are cleared only in place of a drop.
when = "full\""""


def starter_policy(
    model: str,
    window: int | None,
    models: Models | None = None,
    output: int = 0,
    clear_when: Literal["pays", "full"] = "full",
) -> str:
    """Return a commented policy for `model`, as TOML. `output` is the least that the output reserve should be."""
    models = models or Models()
    limits = models.limits_of(None, model)
    cache = models.cache_of(None, model)
    window = window or limits.context_window
    if not window:
        message = f"the context window of {model!r} is not known. Give it with --window."
        raise LanescopeError("unknown_model", message)
    max_output = min(limits.max_output_tokens or window, window // 2)
    output = min(max(output, _usual_output(window)), max_output)
    limit_lines = []
    input_limit = window - output
    if limits.max_input_tokens and limits.max_input_tokens < input_limit:
        input_limit = limits.max_input_tokens
        limit_lines.append(
            f"max_input_tokens = {input_limit}  # The route limits input apart from the window.\n"
        )
    if limits.max_tools:
        limit_lines.append(f"max_tools = {limits.max_tools}  # The route refuses more.\n")
    lifetime = ""
    if cache.long_lifetime_seconds:
        short = f"{cache.lifetime_seconds // 60}m"
        long = f"{cache.long_lifetime_seconds // 3600}h"
        lifetime = f'# cache_lifetime = "{long}"  # It outlasts pauses, but its writes cost more than those of "{short}".\n'
    when = _WHEN_PAYS if clear_when == "pays" else _WHEN_FULL
    if limits.binds_thinking:
        when = _WHEN_THINKING_IS_SIGNED
    # Two percent of the input is kept for counting error.
    safety = input_limit // 50
    capacity = input_limit - PROTOCOL_RESERVE - safety
    return _TEMPLATE.format(
        release=tomlkit.string(f"{model[:150]}-v1").as_string(),
        model=tomlkit.string(model[:200]).as_string(),
        window=window,
        limits="".join(limit_lines),
        lifetime=lifetime,
        output=output,
        protocol=PROTOCOL_RESERVE,
        safety=safety,
        when=when,
        half=capacity // 2,
        eighth=capacity // 8,
    )


def _usual_output(window: int) -> int:
    """Return the default output reserve: an eighth of a small window, or a tenth of a large one, up to 32,000."""
    if window < 160_000:
        return window // 8
    return min(32_000, window // 10)
