import base64
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanescope.models.cost import Counts, Rates, bands, input_cost
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import KINDS, Breakpoint, Item
from lanescope.prompts.packing import pack, unpack
from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.requests import read_request
from lanescope.prompts.tree import extend
from lanescope.prompts.window import Window
from tests.builders import provider_calls

RATES = Rates(3.0, 15.0, 0.3, 3.75, 6.0, 0.0)
KEYS = [
    "type",
    "role",
    "content",
    "text",
    "id",
    "name",
    "input",
    "tool_calls",
    "function",
    "parts",
    "source",
    "cache_control",
]
WORDS = ["user", "tool", "tool_use", "tool_result", "text", "image", "thinking", "compaction", "\ud83d"]
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)


def read(key=None, **request):
    return read_request(request, Digester(key))


def loop(path="/a", **marker):
    use = {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": path, "limit": 5}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "text", **marker}
    return [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]


def test_a_cache_marker_changes_no_item():
    plain = read(messages=loop())
    marked = read(messages=loop(cache_control={"type": "ephemeral", "ttl": "1h"}))
    assert plain.items == marked.items
    assert plain.caching.breakpoints == ()
    assert marked.caching.breakpoints == (Breakpoint(3, 3600),)
    as_blocks = [
        {"role": "user", "content": [{"type": "text", "text": "Go", "cache_control": {"type": "ephemeral"}}]}
    ]
    assert read(messages=as_blocks).items == plain.items[:1]


def test_the_order_of_a_schemas_keys_matters():
    first, second = ({"name": "t", "input_schema": dict.fromkeys(keys)} for keys in ("ab", "ba"))
    assert (
        read(messages="Hi", tools=[first]).items[0].digest
        != read(messages="Hi", tools=[second]).items[0].digest
    )


def test_a_call_and_its_result_share_the_target_of_any_call_on_that_file():
    _, call, result = read(messages=loop()).items
    edit = {
        "type": "function_call",
        "call_id": "c",
        "name": "edit",
        "arguments": json.dumps({"file_path": "/a", "new": "x"}),
    }
    assert (
        call.target
        == result.target
        == read(input=[edit]).items[0].target
        != read(messages=loop("/b")).items[1].target
    )
    assert result.tool == "read"
    assert result.tool_call_id == "t1"


def test_a_key_changes_every_digest():
    digests = [{item.digest for item in read(key, messages=loop()).items} for key in (None, "one", "two")]
    assert len(set.union(*digests)) == 9


@given(st.lists(JSON, min_size=1, max_size=4), JSON, JSON)
def test_reading_never_raises_and_packing_loses_nothing(messages, tools, system):
    if prompt := read(messages=messages, tools=tools, system=system, thinking=system):
        assert unpack(pack(prompt)) == prompt


def test_a_packed_item_takes_about_24_bytes_and_a_cut_list_is_refused():
    messages = []
    for number in range(130):
        name = (
            "toolu_01"
            + base64.b32encode(Digester()("id", bytes([number])).to_bytes(8, signed=True) * 2).decode()[:22]
        )
        step = json.loads(json.dumps(loop(f"/{number}")).replace("t1", name).replace("Go", f"Go {number}"))
        messages += step
    text = pack(read(messages=messages))
    assert len(text) / 390 < 28
    assert unpack(text[:1000]) is None


@pytest.mark.parametrize(
    "api", ["openai_chat", "openai_responses", "anthropic_messages", "bedrock_converse", "gemini"]
)
def test_real_requests_have_hardly_a_block_of_no_known_kind(api):
    prompts = [read_request(record["request"], Digester()) for record in provider_calls(api)]
    kinds = [item.kind for prompt in prompts if prompt for item in prompt.items]
    assert kinds.count("other") < 0.03 * len(kinds)
    assert kinds.count("tool_result") > 20


ITEMS = st.builds(lambda n: Item(KINDS[n % 10], n, 1 + n * 37 % 900, str(n % 3)), st.integers(0, 25))
EDITS = st.lists(
    st.tuples(st.integers(0, 3), st.lists(ITEMS, max_size=4), st.integers(1, 9000), st.randoms()), max_size=12
)


def prompts_of(edits):
    items = [Item("system", -1, 100)]
    for dropped, added, tokens, random in edits:
        items = [*items[: max(1, len(items) - dropped)], *added]
        yield items, tokens, random


@given(EDITS, st.booleans())
def test_items_and_the_unseen_make_up_every_call_in_tokens_and_dollars(edits, partial):
    window = Window()
    sent = 0
    paid = 0
    for items, tokens, random in prompts_of(edits):
        read_to, long_to, written_to = sorted(random.randint(0, tokens) for _ in range(3))
        counts = Counts(tokens, 0, read_to, written_to - read_to, long_to - read_to)
        sizes = window.send(extend(None, items), tokens, 0, partial=partial)
        parts = window.pay(bands(counts, RATES))
        assert sizes.unseen >= 0
        assert sum(part.tokens for part in parts) + sizes.unseen == tokens
        # The unseen lies in front, so it pays what a prompt of only that length would have.
        ends = [min(end, sizes.unseen) for end in (read_to, long_to, written_to)]
        unseen = input_cost(Counts(sizes.unseen, 0, ends[0], ends[2] - ends[0], ends[1] - ends[0]), RATES)
        assert sum(part.cost_usd for part in parts) + unseen == pytest.approx(input_cost(counts, RATES))
        sent = sent + tokens - sizes.unseen
        paid = paid + sum(part.cost_usd for part in parts)
    tallies = window.usages()
    assert sum(tally.sent_tokens for tally in tallies) == sent
    assert sum(tally.cost_usd or 0 for tally in tallies) == pytest.approx(paid, abs=1e-12)


def test_new_items_share_the_real_growth_and_pay_the_price_of_their_place():
    items = [Item("user", 1, 10), Item("tool_call", 2, 100), Item("tool_result", 3, 900), Item("user", 4, 10)]
    window = Window()
    totals = [0, 20_010, 21_510, 21_520]
    for count, (before, tokens) in zip((1, 3, 4), pairwise(totals), strict=True):
        sizes = window.send(extend(None, items[:count]), tokens, 0, partial=True)
        window.pay(bands(Counts(tokens, 0, before, tokens - before), RATES))
    result = window.usages()[2]
    assert sizes.unseen == 20_000
    assert result.most_tokens == 1350
    assert result.calls == 2
    assert result.cost_usd == pytest.approx(1350 * (3.75 + 0.3) / 1e6)


@given(EDITS)
def test_prefixes_name_the_last_user_of_each_prefix(edits):
    prefixes = Prefixes()
    earlier = []
    for items, _, _ in prompts_of(edits):
        users = list(prefixes.users(tip := extend(None, items)))
        for length in range(1, len(items) + 1):
            last = max(
                (number for number, each in enumerate(earlier) if each[:length] == items[:length]),
                default=None,
            )
            assert max((user for depth, user in users if depth >= length), default=None) == last
        prefixes.add(tip, len(earlier))
        earlier.append(items)


def test_a_very_long_prompt_is_freed_without_a_crash():
    assert extend(None, [Item("user", 1, 1)] * 300_000).depth == 300_000
