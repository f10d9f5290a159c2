"""The calibrated counter, against providers' own counts."""

import base64
import io
import statistics

import pypdf
import pytest
from PIL import Image

from benchmarks.calibration import first_calls, whole_conversations
from lanescope import Budgeter
from tests.builders import reference, starter


def encoded(write):
    write(sink := io.BytesIO())
    return base64.b64encode(sink.getvalue()).decode()


def count(model, block):
    (candidate,) = Budgeter(starter(model)).fit([{"role": "user", "content": [block]}]).candidates
    return candidate.token_count.tokens - 4, "unmeasured" in candidate.token_count.counter_release


@pytest.mark.parametrize(
    ("model", "size", "kind", "detail", "tokens"),
    [
        ("claude-sonnet-4-5", (1000, 500), "png", None, 36 * 18),
        ("claude-sonnet-4-5", (4000, 3000), "jpeg", None, 1568),
        ("claude-opus-4-7", (2000, 1000), "webp", None, 72 * 36),
        ("gpt-4o", (2048, 4096), "gif", "high", 85 + 6 * 170),
        ("gpt-4o", (2048, 4096), "png", "low", 85),
        ("gpt-5.6-sol", (3200, 3200), "png", "auto", 12_000),
        ("gpt-5.6-sol", (3200, 3200), "png", "high", 3000),
    ],
)
def test_an_image_is_sized_by_its_models_rule(model, size, kind, detail, tokens):
    data = encoded(lambda sink: Image.new("L", size).save(sink, kind))
    block = {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{data}", "detail": detail}}
    assert count(model, block) == (tokens, False)


@pytest.mark.parametrize(
    "source", [{"type": "url", "url": "http://127.0.0.1:9/a.png"}, {"type": "base64", "data": "AAAA"}]
)
def test_an_image_that_cannot_be_measured_takes_the_most_and_is_marked(source):
    assert count("claude-sonnet-4-5", {"type": "image", "source": source}) == (1568, True)


def test_a_pdf_is_sized_by_its_pages():
    writer = pypdf.PdfWriter()
    for _ in range(3):
        writer.add_blank_page(612, 792)
    block = {"type": "document", "source": {"type": "base64", "data": encoded(writer.write)}}
    assert count("claude-sonnet-4-5", block) == (3 * (2250 + 31 * 40), False)


def test_a_first_call_errs_high_by_under_a_quarter():
    ratios = first_calls(reference("provider_calls"))
    for provider in ("openai", "anthropic"):
        assert 1 <= statistics.median(ratios[provider]) <= 1.25, provider


def test_real_conversations_are_predicted_closely_and_lose_nothing_that_fitted():
    errors, lost = whole_conversations(sorted(reference("agent_logs/claude_code").iterdir())[::2])
    assert len(errors) > 300
    assert statistics.quantiles(errors, n=20)[-1] < 0.01
    assert statistics.mean(lost) < 0.01
