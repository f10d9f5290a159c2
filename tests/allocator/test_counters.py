import base64
import json
import random

import pytest

from lanescope import LanescopeError
from lanescope.counters import Estimator, HuggingFaceCounter, TiktokenCounter
from tests.builders import ROOT

SAMPLES = {
    "chinese": "上下文窗口是有限的资源\uff0c龘靐齉每个请求都要做出取舍。" * 20,
    "emoji": "🧑‍🚀🏳️‍🌈🦩🫠 " * 30,
    "code": (ROOT / "allocator/lanescope/selection/greedy.py").read_text(),
    "base64": base64.b64encode(random.Random(1).randbytes(3000)).decode(),
    "hex": random.Random(2).randbytes(1000).hex(),
    "letters": "".join(random.Random(3).choices("abcdefghijklmnopqrstuvwxyz", k=2000)),
    "json": json.dumps(
        [{"id": n * 7919, "ok": n % 2 == 0, "at": [n / 7, None]} for n in range(60)], indent=2
    ),
    "prose": (ROOT / "LICENSE").read_text(),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_estimate_is_never_below_a_real_tokenizer(kind, tokenizer):
    assert Estimator().count_text(SAMPLES[kind]) >= tokenizer.count_text(SAMPLES[kind])


def test_a_special_token_in_a_document_is_ordinary_text(tokenizer):
    assert tokenizer.count_text("<|endoftext|>") > 1


def test_for_tiktoken(monkeypatch):
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding(
        "bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)  # The real ones are a download.
    counter = TiktokenCounter("o200k_base")
    assert counter.count_text("<|endoftext|>") == 13
    assert counter.release == "tiktoken-1/bytes"


def test_a_tokenizer_that_cannot_be_loaded_is_named(tmp_path):
    for load, name in ((HuggingFaceCounter, str(tmp_path)), (TiktokenCounter, "no-such-encoding")):
        with pytest.raises(LanescopeError, match=name) as caught:
            load(name)
        assert caught.value.code == "counter_unavailable"
