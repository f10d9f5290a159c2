import hashlib
import json
import os
import pickle
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from lanescope import LanescopeError, Manifest, RequiredOverflow, SourceRange, allocate, verify
from tests.builders import ROOT, candidates, form, policy, reasons, sha, triage, triage_policy


def test_the_worked_example():
    manifest = allocate(triage_policy(), triage())
    sizes = manifest.input_capacity, manifest.selected_tokens, manifest.remaining_tokens
    assert (*sizes, manifest.stable_prefix_tokens) == (640, 630, 10, 260)
    assert manifest.selected == ("instruction", "demo", "latest-user", "crash-log", "memory")
    assert reasons(manifest) == {"screenshot": "lane_budget", "old-turn": "total_budget"}
    assert {d.id: d.shortfall for d in manifest.decisions if d.reason} == {"screenshot": 80, "old-turn": 50}
    starved = {name: (u.selected_tokens, u.offered_tokens) for name, u in manifest.lanes.items() if u.starved}
    assert starved == {"evidence": (180, 400), "conversation": (90, 250)}


@pytest.mark.parametrize(
    ("index", "changes", "receipt", "code"),
    [
        (0, {}, {"tokens": 641}, "required_total_budget_exceeded"),
        (0, {}, {"tokens": 201}, "required_lane_budget_exceeded"),
        (0, {}, {"method": "conservative_estimate"}, "weak_required_count"),
        (4, {}, {"counted_content_sha256": sha("other")}, "count_content_mismatch"),
        (4, {"id": "memory"}, {}, "duplicate_candidate_id"),
        (4, {"original_position": 5}, {}, "duplicate_position"),
        (4, {"placement": "stable_prefix"}, {}, "placement_order"),
        (0, {"rejected": True}, {}, "invalid_candidate"),
    ],
)
def test_each_fault_has_its_own_code(index, changes, receipt, code):
    offered = triage()
    offered[index] = replace(
        offered[index], token_count=replace(offered[index].token_count, **receipt), **changes
    )
    with pytest.raises(LanescopeError) as caught:
        allocate(triage_policy(), offered)
    assert pickle.loads(pickle.dumps(caught.value)).code == code


def test_a_stored_manifest_verifies_until_it_is_altered(tmp_path):
    (tmp_path / "m.json").write_text(allocate(triage_policy(), triage()).to_json())
    stored = Manifest.load(tmp_path / "m.json")
    verify(triage_policy(), triage(), stored)
    with pytest.raises(LanescopeError, match="selected_utility") as caught:
        verify(triage_policy(), triage(), replace(stored, selected_utility=1))
    assert caught.value.code == "manifest_mismatch"


@pytest.mark.parametrize(("capacity", "kept"), [(100, ("user",)), (110, ("user", "call", "result"))])
def test_a_group_goes_in_whole_or_not_at_all(capacity, kept):
    offered = candidates(
        ("user", "conversation", 20, {"required": True}),
        ("call", "conversation", 70, {"group": "g"}),
        ("result", "tools", 20, {"group": "g"}),
    )
    assert allocate(policy(capacity, max_optional_items=1), offered).selected == kept


def test_a_recent_lane_keeps_an_unbroken_newest_run():
    offered = candidates(("a", "conversation", 10), ("b", "conversation", 200), ("c", "conversation", 30))
    manifest = allocate(policy(lanes={"conversation": {"max_tokens": 100, "order": "recent"}}), offered)
    assert reasons(manifest) == {"a": "history_gap", "b": "lane_budget"}
    assert manifest.lanes["conversation"].stranded_tokens == 210


def test_an_item_too_big_for_its_empty_lane_starves_it():
    lanes = allocate(policy(9000, lanes={"memory": 900}), candidates(("m", "memory", 2400))).lanes
    assert lanes["memory"].starved is True
    assert lanes["memory"].oversized_tokens == 2400
    assert not lanes["evidence"].starved


def test_a_small_lane_strands_capacity_without_starving():
    turns = candidates(*[(f"t{i}", "conversation", 1000) for i in range(10)])
    manifest = allocate(policy(100_000, lanes={"conversation": 6000}), turns)
    assert list(reasons(manifest).values()) == ["lane_budget"] * 4
    assert manifest.lanes["conversation"].stranded_tokens == 4000
    assert manifest.lanes["conversation"].starved is False


def test_one_more_token_costs_the_prefix_unless_it_is_protected():
    assert allocate(triage_policy(), triage(290)).stable_prefix_tokens == 260
    assert allocate(triage_policy(), triage(291)).stable_prefix_tokens == 120
    assert allocate(triage_policy(protect_prefix=True), triage(291)).stable_prefix_tokens == 260


def test_the_output_reserve_comes_off_first():
    def run(tokens):
        window = policy(99_072, reserves={"output": 32_000})
        return allocate(window, candidates(("u", "conversation", tokens, {"required": True})))

    assert run(99_072).remaining_tokens == 0
    for tokens, over in ((99_073, 1), (99_509, 437)):
        with pytest.raises(RequiredOverflow, match=f"{over} over") as caught:
            run(tokens)
        assert caught.value.code == "required_total_budget_exceeded"
        assert caught.value.shortfall == over


def test_order_and_hash_seed_change_no_digest():
    script = (
        "import random; from lanescope import allocate; from tests.builders import *;"
        "c = triage(); random.shuffle(c); print(allocate(triage_policy(), c).manifest_sha256)"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, cwd=ROOT
        )
        for seed in "123"
    }
    assert digests == {allocate(triage_policy(), triage()).manifest_sha256.encode() + b"\n"}


def test_digests_follow_the_documented_bytes():
    def documented(value):
        return hashlib.sha256(
            json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
        ).hexdigest()

    offered = candidates(('naïve "\\ 文', "instructions", 5, {"stable": True}))
    manifest = allocate(triage_policy(), offered)
    assert manifest.policy_sha256 == documented(triage_policy().to_dict())
    assert manifest.candidate_set_sha256 == documented(msgspec.to_builtins(offered))
    assert manifest.stable_prefix_sha256 == documented(
        [[offered[0].id, offered[0].content_sha256, 5, "test-1"]]
    )
    assert manifest.manifest_sha256 == documented(manifest.to_dict() | {"manifest_sha256": ""})


def test_defaults_spelled_out_change_no_digest():
    spelled = triage_policy().override(
        {
            "deduplicate": False,
            "shared_pool": "0",
            "format": 1,
            "lanes": {"memory": {"order": "ranked", "modalities": {}}},
        }
    )
    offered = [
        replace(each, fallbacks=[], modality="".join(["te", "xt"]), rejected=False) for each in triage()
    ]
    assert allocate(spelled, offered) == allocate(triage_policy(), triage())


def test_optional_order_is_priority_density_utility_size_position():
    offered = candidates(
        ("late-tie", "memory", 10, {"utility": 10, "original_position": 99}),
        ("tie", "memory", 10, {"utility": 10}),
        ("larger", "memory", 20, {"utility": 20}),
        ("useless-big", "memory", 9, {"utility": 0}),
        ("useless-small", "memory", 8, {"utility": 0}),
        # These two ratios are equal as floats.
        ("dense", "memory", 2**31 - 1, {"utility": (2**31 - 1) * 2**16 + 1}),
        ("denser", "memory", 2**31 - 2, {"utility": (2**31 - 2) * 2**16 + 1}),
        ("free", "memory", 0),
        ("first", "memory", 900, {"priority": 501, "utility": 0}),
    )
    turns = sorted(allocate(policy(), offered).decisions, key=lambda decision: decision.turn)
    expected = [
        "first",
        "free",
        "denser",
        "dense",
        "larger",
        "tie",
        "late-tie",
        "useless-small",
        "useless-big",
    ]
    assert [decision.id for decision in turns] == expected


def test_limits_are_checked_total_then_lane_then_count():
    offered = candidates(("all", "memory", 2000), ("two", "memory", 200), ("one", "memory", 5))
    manifest = allocate(policy(lanes={"memory": 100}, max_optional_items=0), offered)
    assert reasons(manifest) == {"all": "total_budget", "two": "lane_budget", "one": "optional_item_limit"}


def test_a_separate_input_limit_also_pays_protocol_and_safety():
    limited = policy(1000, reserves={"output": 100, "protocol": 10, "safety": 20}, max_input_tokens=500)
    assert limited.input_limit == 500
    assert limited.input_capacity == 470


def test_a_fallback_is_tried_before_a_drop_and_binds_the_prefix_digest():
    offered = candidates(
        ("doc", "evidence", 500, {"stable": True, "fallbacks": (form("a", 200), form("b", 50))})
    )
    short = allocate(policy(100), offered)
    whole = allocate(policy(500), offered)
    assert short.decisions[0].form == 2
    assert short.selected_tokens == 50
    assert short.lanes["evidence"].offered_tokens == 500
    assert short.stable_prefix_sha256 != whole.stable_prefix_sha256
    assert allocate(policy(40), offered).decisions[0].shortfall == 10


def test_a_required_item_shrinks_to_leave_room_for_a_later_one():
    offered = candidates(
        ("log", "tools", 90, {"required": True, "fallbacks": (form("a", 60), form("b", 10))}),
        ("user", "conversation", 30, {"required": True}),
    )
    assert [decision.tokens for decision in allocate(policy(100), offered).decisions] == [60, 30]


def test_one_required_member_makes_its_group_required():
    offered = candidates(
        ("a", "tools", 10, {"group": "g", "required": True}), ("b", "memory", 60, {"group": "g"})
    )
    with pytest.raises(RequiredOverflow, match=r"lanes\.memory\.max_tokens"):
        allocate(policy(lanes={"memory": 50}), offered)


def test_screened_candidates_are_recorded_but_not_offered():
    offered = candidates(
        ("kept", "evidence", 10, {"priority": 900, "source_range": SourceRange("doc", 0, 100)}),
        ("copy", "evidence", 400, {"content": "kept"}),
        ("across", "evidence", 400, {"source_range": SourceRange("doc", 99, 200)}),
        ("next", "evidence", 10, {"priority": 1, "source_range": SourceRange("doc", 100, 200)}),
        ("weak", "evidence", 400, {"utility": 4}),
        ("edge", "evidence", 10, {"utility": 5}),
        ("secret", "evidence", 400, {"rejected": True}),
    )
    manifest = allocate(policy(deduplicate=True, lanes={"evidence": {"min_utility": 5}}), offered)
    assert reasons(manifest) == {
        "copy": "duplicate",
        "across": "overlap",
        "weak": "below_min_utility",
        "secret": "rejected",
    }
    assert manifest.lanes["evidence"].offered_tokens == 30
    assert manifest.lanes["evidence"].starved is False


def test_deduplication_spares_required_grouped_and_recent_items():
    same = {"content": "yes"}
    offered = candidates(
        ("a", "tools", 1, same | {"required": True}),
        ("b", "tools", 1, same | {"required": True}),
        ("c", "memory", 1, same | {"group": "g"}),
        ("d", "conversation", 1, same),
        ("e", "conversation", 1, same),
        ("f", "evidence", 1, same),
    )
    manifest = allocate(policy(deduplicate=True, lanes={"conversation": {"order": "recent"}}), offered)
    assert reasons(manifest) == {"f": "duplicate"}


def test_a_copy_of_a_dropped_item_is_tried_only_in_another_lane():
    same = {"content": "x"}
    offered = candidates(("a", "memory", 50, same), ("b", "memory", 50, same), ("c", "evidence", 50, same))
    manifest = allocate(policy(deduplicate=True, lanes={"memory": 10}), offered)
    assert reasons(manifest) == {"a": "lane_budget", "b": "duplicate"}


def test_a_floor_is_held_only_as_far_as_it_can_be_filled():
    floored = policy(100, lanes={"memory": {"max_tokens": 60, "min_tokens": 50}})
    evidence = [(f"e{i}", "evidence", 10, {"priority": 900}) for i in range(10)]
    for memory, evidence_tokens in ((50, 50), (20, 80), (61, 100)):
        lanes = allocate(floored, candidates(*evidence, ("m", "memory", memory))).lanes
        assert lanes["evidence"].selected_tokens == evidence_tokens
        assert lanes["memory"].selected_tokens == 100 - evidence_tokens


def test_lanes_share_the_pool_past_their_targets():
    pooled = policy(
        lanes={"evidence": {"target_tokens": 100}, "memory": {"target_tokens": 100}}, shared_pool=50
    )
    offered = candidates(
        ("e", "evidence", 140, {"priority": 900}),
        ("big", "memory", 111, {"priority": 800}),
        ("m", "memory", 110),
    )
    assert reasons(allocate(pooled, offered)) == {"big": "lane_budget"}


def test_item_and_modality_limits():
    limits = {"evidence": {"max_item_tokens": 100, "modalities": {"image": 150}}}
    image = {"modality": "image"}
    offered = candidates(
        ("long", "evidence", 101),
        ("i1", "evidence", 100, image),
        ("i2", "evidence", 100, image),
        ("t", "evidence", 100),
    )
    assert reasons(allocate(policy(lanes=limits), offered)) == {"long": "item_too_large", "i2": "lane_budget"}


def test_expected_overflow_changes_only_starvation():
    offered = candidates(*[(f"e{i}", "evidence", 100) for i in range(9)])
    plain = allocate(policy(lanes={"evidence": 200}), offered)
    expected = allocate(policy(lanes={"evidence": {"max_tokens": 200, "overflow_expected": True}}), offered)
    assert plain.decisions == expected.decisions
    assert plain.lanes["evidence"].starved is True
    assert expected.lanes["evidence"].starved is False


@pytest.mark.parametrize(
    ("step", "breaks", "reusable", "sent"), [(0, 20, 2000, 22_000), (500, 4, 14_000, 18_000)]
)
@pytest.mark.parametrize("limit", ["lane", "total"])
def test_an_eviction_step_keeps_the_prefix_still(step, breaks, reusable, sent, limit):
    lane = {"max_tokens": 1000 if limit == "lane" else 9000, "order": "recent", "eviction_step": step}
    rules = policy(9000 if limit == "lane" else 1100, lanes={"conversation": lane})
    system = ("system", "instructions", 100, {"stable": True, "required": True})
    prompts = [
        allocate(rules, candidates(system, *[(f"t{i}", "conversation", 100) for i in range(n)])).selected
        for n in range(10, 31)
    ]
    # The rule warns against commonprefix for paths. Here it is meant to compare character by character.
    common = [len(os.path.commonprefix(prompts[i : i + 2])) for i in range(20)]  # noqa: RUF071
    assert sum(length < len(before) for length, before in zip(common, prompts, strict=False)) == breaks
    assert 100 * sum(common) == reusable
    assert 100 * sum(map(len, prompts[1:])) == sent


def test_a_repair_only_removes_and_is_part_of_the_digest():
    repaired = allocate(triage_policy(), triage(), removed=["crash-log"])
    assert repaired.selected == ("instruction", "demo", "latest-user", "memory")
    assert reasons(repaired)["crash-log"] == "preflight_repair"
    verify(triage_policy(), triage(), repaired)
    with pytest.raises(LanescopeError, match="required"):
        allocate(triage_policy(), triage(), removed=["instruction"])


def test_more_than_ten_thousand_candidates_are_refused():
    with pytest.raises(LanescopeError, match="limit is 10,000"):
        allocate(policy(), triage()[:1] * 10_001)
