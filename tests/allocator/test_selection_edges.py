"""Where selection's options meet, and the exact edges of its limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lanescope import LanescopeError, RequiredOverflow, SourceRange, allocate, solve_exact
from lanescope.selection.candidate import Step
from tests.builders import candidates, form, policy, reasons, sha

RECENT = {"conversation": {"order": "recent"}}
FLOOR = {"memory": {"min_tokens": 40}}


def short(tokens):
    return {"fallbacks": (form("short", tokens),)}


def test_a_group_ranks_by_its_total_utility_and_takes_exactly_its_tokens():
    pair = [(name, "evidence", 25, {"group": "g", "utility": 30}) for name in "ab"]
    offered = candidates(("alone", "evidence", 50, {"utility": 59}), *pair)
    assert allocate(policy(99, lanes={"evidence": 50}), offered).selected == ("a", "b")
    assert solve_exact(policy(99), offered).utility == 60


def test_a_modality_limit_adds_up_a_group_in_the_form_that_is_sent():
    rules = policy(lanes={"evidence": {"modalities": {"image": 50}}})
    image = {"modality": "image", "group": "g"}
    assert (
        allocate(rules, candidates(("a", "evidence", 30, image), ("b", "evidence", 30, image))).selected == ()
    )
    offered = candidates(("a", "evidence", 30, image | short(20)), ("b", "evidence", 30, image))
    assert allocate(rules, offered).selected_tokens == 50


def test_a_lane_under_its_target_draws_nothing_from_the_pool():
    rules = policy(lanes={name: {"target_tokens": 10} for name in ("evidence", "memory")}, shared_pool=5)
    assert allocate(rules, candidates(("a", "evidence", 15))).selected == ("a",)


def test_a_floor_is_held_against_fallbacks_too():
    offered = candidates(("big", "evidence", 90, {"priority": 900} | short(70)), ("note", "memory", 40))
    assert allocate(policy(100, lanes=FLOOR), offered).selected == ("note",)


def test_a_floor_that_is_filled_holds_nothing_more():
    offered = candidates(
        ("first", "memory", 40, {"priority": 900}),
        ("rest", "evidence", 60),
        ("spare", "memory", 30, {"priority": 1}),
    )
    assert allocate(policy(100, lanes=FLOOR), offered).selected == ("first", "rest")


def test_a_floor_is_given_up_once_its_lane_has_nothing_left():
    offered = candidates(("note", "memory", 10, {"priority": 900}), ("rest", "evidence", 90))
    assert allocate(policy(100, lanes=FLOOR), offered).selected == ("note", "rest")


def test_an_item_within_its_own_floor_goes_before_another_lanes_floor():
    rules = policy(100, lanes=FLOOR | {"evidence": {"min_tokens": 40}})
    offered = candidates(
        ("task", "instructions", 50, {"required": True}),
        ("a", "evidence", 40, {"priority": 900}),
        ("b", "memory", 40),
    )
    assert allocate(rules, offered).selected == ("task", "a")


def test_a_history_gap_is_in_its_own_lane_only():
    offered = candidates(
        ("old", "conversation", 5), ("big", "conversation", 200), ("note", "memory", 5, {"priority": 1})
    )
    assert reasons(allocate(policy(100, lanes=RECENT), offered)) == {
        "old": "history_gap",
        "big": "total_budget",
    }


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8), st.booleans()), max_size=8))
def test_a_chunk_overlaps_exactly_when_it_shares_an_offset_with_one_that_is_sent(spans):
    specs = [
        (str(n), "evidence", 1, {"source_range": SourceRange("s", start, start + size), "required": required})
        for n, (start, size, required) in enumerate(spans)
    ]
    covered = set()
    expected = {}
    for n, (start, size, required) in sorted(enumerate(spans), key=lambda pair: not pair[1][2]):
        if not required and covered.intersection(range(start, start + size)):
            expected[str(n)] = "overlap"
        else:
            covered.update(range(start, start + size))
    assert reasons(allocate(policy(deduplicate=True), candidates(*specs))) == expected


@pytest.mark.parametrize(("required", "dropped"), [(True, {"copy": "duplicate"}), (False, {})])
def test_only_a_turn_that_cannot_be_evicted_stands_for_its_copy(required, dropped):
    rules = policy(lanes={"conversation": {"order": "recent", "eviction_step": 10}}, deduplicate=True)
    turn = {"content": "x", "required": required, "priority": 900}
    offered = candidates(("turn", "conversation", 5, turn), ("copy", "evidence", 5, {"content": "x"}))
    assert reasons(allocate(rules, offered)) == dropped


def test_a_shortened_item_does_not_stand_for_its_full_text():
    first = {"content": "x", "priority": 900} | short(5)
    offered = candidates(("a", "memory", 50, first), ("b", "evidence", 50, {"content": "x"}))
    assert allocate(policy(lanes={"memory": 10}, deduplicate=True), offered).selected == ("a", "b")


@pytest.mark.parametrize(
    ("lane", "says"),
    [
        ({"max_tokens": 1000}, "input capacity of 50 has 50 left (10 over). Lower the reserves"),
        ({"max_tokens": 40}, "the evidence lane has 40 left (20 over). Raise lanes.evidence.max_tokens"),
        ({"max_item_tokens": 30}, "the size of one item (30 over). Raise lanes.evidence.max_item_tokens"),
        (
            {"max_tokens": 60, "target_tokens": 55},
            "pool is used up (5 over). Raise lanes.evidence.modalities or",
        ),
    ],
)
def test_an_overflow_names_the_limit_and_the_largest_member(lane, says):
    both = {"group": "g", "required": True}
    offered = candidates(("a", "evidence", 90, both | short(20)), ("b", "evidence", 40, both))
    with pytest.raises(RequiredOverflow) as caught:
        allocate(policy(50 if "capacity" in says else 500, lanes={"evidence": lane}), offered)
    assert says in str(caught.value)
    assert caught.value.candidate_id == "b"


def test_the_solver_reports_the_highest_tier_that_greedy_got_wrong():
    offered = candidates(
        ("dense", "evidence", 51, {"utility": 60, "priority": 9}),
        *[(name, "evidence", 50, {"utility": 50, "priority": 9}) for name in "ab"],
        ("low", "evidence", 49, {"utility": 7, "priority": 1, "stable": False}),
    )
    solution = solve_exact(policy(100), offered)
    assert solution.utility == 100
    assert solution.greedy_utility == 67
    assert solution.regret == 40
    assert solution.regret_priority == 9


def test_the_solver_keeps_a_recent_run_whole_and_uses_fallbacks():
    offered = candidates(("old", "conversation", 5), ("big", "conversation", 200))
    assert solve_exact(policy(100, lanes=RECENT), offered).selected == ()
    offered = candidates(("a", "evidence", 80, short(30)), ("b", "evidence", 70, {"utility": 800}))
    assert solve_exact(policy(100), offered).selected == ("a", "b")


@pytest.mark.parametrize(("protect", "best"), [(True, "example"), (False, "article")])
def test_the_solver_puts_the_prefix_first_only_when_it_is_protected(protect, best):
    offered = candidates(
        ("example", "demonstrations", 60, {"stable": True}), ("article", "evidence", 60, {"priority": 900})
    )
    assert solve_exact(policy(100, protect_prefix=protect), offered).selected == (best,)


def test_the_item_limit_counts_down_and_is_off_by_default():
    offered = candidates(*[(f"c{n}", "evidence", 1) for n in range(70)])
    assert len(allocate(policy(), offered).selected) == 70
    limited = allocate(policy(max_optional_items=3), offered)
    assert len(limited.selected) == 3
    assert {each.shortfall for each in limited.decisions} == {0}


def test_one_lanes_item_limits_leave_other_lanes_alone():
    rules = policy(lanes={"evidence": {"max_item_tokens": 9, "min_utility": 5, "modalities": {"image": 4}}})
    offered = candidates(
        ("big", "evidence", 12),
        ("image", "evidence", 6, {"modality": "image"}),
        ("note", "memory", 50, {"utility": 0}),
    )
    assert [(each.reason, each.shortfall) for each in allocate(rules, offered).decisions] == [
        ("item_too_large", 3),
        ("lane_budget", 2),
        (None, 0),
    ]


def test_groups_are_apart_and_repeats_stay_unless_asked_and_what_fits_goes_whole():
    offered = candidates(
        ("a", "evidence", 200, {"group": "g"}),
        ("b", "evidence", 10, {"group": "h", "content": "x"} | short(1)),
        *[(name, "memory", 10, {"content": "x"}) for name in "cd"],
    )
    manifest = allocate(policy(100), offered)
    assert manifest.selected == ("b", "c", "d")
    assert manifest.selected_tokens == 30


def test_any_member_of_a_group_can_be_the_one_that_shrinks_or_is_rejected():
    group = {"group": "g"}
    offered = candidates(("call", "tools", 10, group), ("result", "tools", 500, group | short(20)))
    assert allocate(policy(100), offered).selected_tokens == 30
    offered = candidates(
        ("call", "tools", 1, group | {"required": True}), ("result", "tools", 1, group | {"rejected": True})
    )
    with pytest.raises(LanescopeError, match="'result' is both required and rejected"):
        allocate(policy(allow_estimated_required=True), offered)


def test_a_stale_count_is_found_in_any_form():
    good = form("short", 1)
    stale = replace(good, content_sha256=sha("other"))
    with pytest.raises(LanescopeError, match="count for 'a' was made from different content"):
        allocate(policy(), candidates(("a", "evidence", 9, {"fallbacks": (stale, good)})))


def test_a_recent_lane_whose_priorities_straddle_the_historys_is_decided_whole():
    offered = candidates(
        ("older", "memory", 10, {"priority": 2}),
        ("newer", "memory", 10, {"priority": 0}),
        ("said", "conversation", 10, {"priority": 1, "step": Step(0, "user")}),
        ("asked", "conversation", 10, {"priority": 1, "step": Step(1, "user"), "required": True}),
    )
    manifest = allocate(policy(lanes={"memory": {"max_tokens": 100, "order": "recent"}}), offered)
    assert manifest.selected_tokens == 40
