from collections import Counter
from itertools import product

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanescope import LanescopeError, RequiredOverflow, SourceRange, allocate, solve_exact, verify
from lanescope.telemetry import detail
from tests.builders import candidates, form, policy

LANES = ["conversation", "evidence", "memory"]


@st.composite
def problems(draw, options=True, most=14):
    def maybe(strategy):
        return draw(st.none() | strategy) if options else None

    lanes = {}
    for name in LANES:
        size = draw(st.integers(20, 200))
        lane = {
            "max_tokens": size,
            "min_tokens": maybe(st.integers(0, 20)),
            "target_tokens": maybe(st.integers(0, size)),
        }
        if maybe(st.booleans()):
            lane |= {"order": "recent", "eviction_step": maybe(st.integers(0, size))}
        lanes[name] = {key: value for key, value in lane.items() if value is not None}
    rules = policy(
        draw(st.integers(60, 300)),
        lanes=lanes,
        max_optional_items=draw(st.none() | st.integers(0, 8)),
        shared_pool=maybe(st.integers(0, 80)) or 0,
        deduplicate=bool(maybe(st.booleans())),
    )
    specs = []
    for index in range(draw(st.integers(0, most))):
        start = maybe(st.integers(0, 30))
        extras = {
            "required": draw(st.integers(0, 9)) == 5,
            "priority": draw(st.integers(0, 2)),
            "utility": draw(st.integers(0, 50)),
            "content": maybe(st.sampled_from("xy")) or f"c{index}",
            "group": maybe(st.sampled_from("gh")),
            "fallbacks": tuple(
                form(f"f{size}", size) for size in maybe(st.lists(st.integers(0, 30), max_size=2)) or ()
            ),
            "source_range": None
            if start is None
            else SourceRange("s", start, start + draw(st.integers(1, 9))),
        }
        specs.append((f"c{index}", draw(st.sampled_from(LANES)), draw(st.integers(0, 90)), extras))
    return rules, candidates(*specs)


def attempt(rules, offered):
    try:
        return allocate(rules, offered)
    except RequiredOverflow as error:
        assert error.shortfall > 0
        return None


@given(problems(), st.randoms())
def test_every_limit_holds_whatever_the_options(problem, random):
    rules, offered = problem
    if not (manifest := attempt(rules, offered)):
        return
    kept = [d for d in manifest.decisions if d.reason is None]
    assert sum(d.tokens for d in kept) == manifest.selected_tokens <= rules.input_capacity
    assert manifest.selected == tuple(c.id for c in offered if c.id in manifest.selected)
    assert all(c.id in manifest.selected for c in offered if c.required)
    pool = 0
    for name, lane in rules.lanes.items():
        used = sum(d.tokens for d in kept if d.lane == name)
        assert used == manifest.lanes[name].selected_tokens <= lane.max_tokens
        pool += 0 if lane.target_tokens is None else max(0, used - lane.target_tokens)
    assert pool <= rules.shared_pool
    for group in "gh":
        assert len({c.id in manifest.selected for c in offered if c.group == group}) <= 1
    loose = [c for c in offered if not c.required and c.group is None]
    for name in (name for name, lane in rules.lanes.items() if lane.order == "recent"):
        run = [c.id in manifest.selected for c in loose if c.lane == name]
        assert run == sorted(run)
    if rules.deduplicate:
        spans = [
            c.source_range
            for c in loose
            if c.id in manifest.selected and rules.lanes[c.lane].order == "ranked"
        ]
        covered = Counter(offset for span in spans if span for offset in range(span.start, span.end))
        assert max(covered.values(), default=1) == 1
    verify(rules, random.sample(offered, len(offered)), manifest)


@given(problems())
def test_the_detail_attribute_holds_everything_that_is_hashed(problem):
    rules, offered = problem
    encoded = detail.encode(rules, offered, attempt(rules, offered))
    decoded = msgspec.json.decode(encoded, type=detail.Detail)
    assert decoded.policy.sha256 == rules.sha256
    assert detail.restore(decoded.candidates, decoded.extras) == offered


@given(problems(options=False))
def test_nothing_that_was_dropped_would_still_fit(problem):
    rules, offered = problem
    if manifest := attempt(rules, offered):
        for dropped in (d for d in manifest.decisions if d.reason in ("total_budget", "lane_budget")):
            lane = manifest.lanes[dropped.lane]
            assert dropped.tokens > min(manifest.remaining_tokens, lane.max_tokens - lane.selected_tokens)


@given(problems(options=False, most=9))
def test_the_exact_solver_agrees_with_brute_force(problem):
    rules, offered = problem
    if not (greedy := attempt(rules, offered)):
        return

    def tiers(chosen):
        return [
            sum(c.utility_microunits for c in chosen if c.priority == p and not c.required) for p in (2, 1, 0)
        ]

    def fits(chosen):
        used = {lane: sum(c.token_count.tokens for c in chosen if c.lane == lane) for lane in LANES}
        limit = rules.max_optional_items
        return (
            sum(used.values()) <= rules.input_capacity
            and all(used[lane] <= rules.lanes[lane].max_tokens for lane in LANES)
            and (limit is None or sum(not c.required for c in chosen) <= limit)
        )

    subsets = (
        [c for c in picks if c] for picks in product(*[[c] if c.required else [c, None] for c in offered])
    )
    best = max(tiers(chosen) for chosen in subsets if fits(chosen))
    solution = solve_exact(rules, offered)
    chosen = [c for c in offered if c.id in solution.selected]
    assert fits(chosen)
    assert tiers(chosen) == best
    gaps = [a - b for a, b in zip(best, tiers([c for c in offered if c.id in greedy.selected]), strict=True)]
    assert solution.regret == next((gap for gap in gaps if gap), 0)


def test_the_solver_takes_twenty_and_states_its_bound():
    offered = candidates(*[(f"c{i}", "evidence", 60 + i, {"utility": 600 + 11 * i}) for i in range(20)])
    assert solve_exact(policy(400), offered).regret > 0
    with pytest.raises(LanescopeError) as caught:
        solve_exact(policy(400), offered, max_states=100)
    assert caught.value.code == "solver_limit"
