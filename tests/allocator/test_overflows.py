import pytest

from lanescope.providers.overflows import is_overflow


@pytest.mark.parametrize(
    "message",
    [
        "context_length_exceeded",
        "exceed_context_size_error",
        "prompt is too long: 213462 tokens > 200000 maximum",
        "Input is too long for requested model.",
        "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000",
        "This model's maximum context length is 8192 tokens.",
        "Your input exceeds the context window of this model.",
        "the request exceeds the available context size, try increasing it",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "prompt token count of 140213 exceeds the limit of 128000",
        "Your request exceeded model token limit: 262144",
        "The model's token limit was exceeded.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Prompt contains 140000 tokens, too large for model with 131072 maximum context length",
        "tokens to keep from the initial prompt is greater than the context length",
        "invalid params, context window exceeds limit",
        "`inputs` tokens + `max_new_tokens` must be <= 4096.",
        "model_context_window_exceeded",
    ],
)
def test_an_overflow_is_known_however_it_is_worded(message):
    assert is_overflow(message)


@pytest.mark.parametrize(
    "message",
    [
        "Rate limit reached on tokens per min (TPM): Limit 30000, Requested 45000.",
        "This request would exceed your organization's rate limit of 30,000 input tokens per minute.",
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "You exceeded your current quota.",
        "context deadline exceeded",
        "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens for claude",
        "max_tokens is too large: 50000. This model supports at most 16384 completion tokens.",
        "The image exceeds the 5 MB maximum.",
        "Max retries exceeded with url: /v1/messages",
        None,
    ],
)
def test_other_limits_are_not_overflows(message):
    assert not is_overflow(message)
