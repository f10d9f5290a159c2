import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from lanescope import LanescopeError, Usage
from lanescope.providers.overflows import is_overflow
from lanescope.providers.reports import READERS
from tests.builders import provider_calls

SDK_TYPES = {"openai_chat": ChatCompletion, "openai_responses": Response, "anthropic_messages": Message}


def test_anthropic_input_includes_the_cache():
    counts = {"input_tokens": 5, "cache_read_input_tokens": 128_955, "cache_creation_input_tokens": 1253}
    usage = Usage.from_response({"usage": counts | {"output_tokens": 9}}, api="anthropic_messages")
    assert usage.input_tokens == 130_213
    assert round(100 * usage.cache_read_tokens / usage.input_tokens, 2) == 99.03


def test_stream_counts_replace_each_other():
    first = {"input_tokens": 10, "cache_read_input_tokens": 1000, "output_tokens": 1}
    last = {"input_tokens": None, "cache_read_input_tokens": 1000, "output_tokens": 50}
    usage = Usage.from_stream(
        [{"type": "message_start", "message": {"usage": first}}, {"type": "message_delta", "usage": last}]
    )
    assert usage.input_tokens == 1010
    assert usage.cache_read_tokens == 1000
    assert usage.output_tokens == 50


def test_all_zeros_is_unknown():
    chunk = {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    assert Usage.from_stream([chunk], api="openai_chat") == Usage.from_response(chunk) == Usage()


def test_a_providers_own_miss_reason_is_kept():
    body = {"stop_reason": "end_turn", "diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}
    assert Usage.from_response(body).cache_miss_reason == "tools_changed"


@pytest.mark.parametrize(
    "make",
    [
        lambda: Usage(input_tokens=-1),
        lambda: Usage.from_response({}, api="x"),
        lambda: Usage.from_response("text"),
    ],
)
def test_bad_usage_is_a_typed_error(make):
    with pytest.raises(LanescopeError) as caught:
        make()
    assert caught.value.code == "invalid_usage"


@pytest.mark.parametrize("api", READERS)
def test_every_recorded_call_gives_its_expected_usage(api):
    for record in provider_calls(api):
        read = Usage.from_stream if "stream" in record else Usage.from_response
        body = record.get("stream", record.get("response"))
        usage = read(body, api=api)
        found = {
            "input_total": usage.input_tokens,
            "cache_read": usage.cache_read_tokens,
            "cache_write": usage.cache_write_tokens,
            "output_total": usage.output_tokens,
            "reasoning": usage.reasoning_tokens,
            "output_truncated": usage.output_truncated,
        }
        assert {key: found[key] for key in record["expected"]} == record["expected"], record["id"]
        assert read(body) == usage, record["id"]
        if record["status"] != 200:
            assert is_overflow(body) == ("context_overflow" in record["tags"])
        elif api in SDK_TYPES and "response" in record and record["kind"] == "generate":
            assert read(SDK_TYPES[api].construct(**body)) == usage
