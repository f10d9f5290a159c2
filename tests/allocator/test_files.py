import json

import msgspec
import pytest
import tomlkit

from lanescope import LanescopeError, Policy, load_candidates
from tests.builders import policy, triage, triage_policy


@pytest.mark.parametrize("name", ["p.toml", "P.TOML", "p.json"])
def test_a_policy_reads_the_same_with_a_bom_and_crlf(tmp_path, name):
    dump = json.dumps if name == "p.json" else tomlkit.dumps
    (tmp_path / name).write_text("\n" + dump(triage_policy().to_dict()), encoding="utf-8-sig", newline="\r\n")
    assert Policy.load(tmp_path / name).sha256 == triage_policy().sha256


def test_candidates_take_capital_digests_and_numbers_as_strings(tmp_path):
    document = msgspec.to_builtins(triage())
    document[0] |= {"content_sha256": document[0]["content_sha256"].upper(), "priority": "1000"}
    (tmp_path / "c.json").write_text(json.dumps(document), encoding="utf-16")
    assert load_candidates(tmp_path / "c.json") == triage()


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"windows": 1}, "unknown field `windows`"),
        ({"lanes": {"evidense": {"max_tokens": 1}}}, "evidense"),
        ({"reserves": {"output": -1}}, "reserves.output"),
        ({"reserves": {"output": 2000}}, "lower them"),
        ({"lanes": {"memory": {"eviction_step": 5}}}, "recent"),
        ({"profiles": {"task": {"t": {"nope": 1}}}}, "profiles.task.t"),
        ({"adaptive_output": {"min_tokens": 1, "max_tokens": 5}}, "between"),
        ({"format": 2}, "newer lanescope"),
    ],
)
def test_a_wrong_policy_names_the_place(changes, says):
    with pytest.raises(LanescopeError, match=says) as caught:
        triage_policy().override(changes)
    assert caught.value.code == "invalid_policy"


def test_a_missing_lane_is_an_error():
    document = policy().to_dict()
    del document["lanes"]["tools"]
    with pytest.raises(LanescopeError, match=r"tools.*missing"):
        Policy.from_dict(document)


@pytest.mark.parametrize(
    ("field", "value"),
    [("priority", -1), ("content_sha256", "abc"), ("id", ""), ("lane", "x"), ("priority", 1.5)],
)
def test_a_wrong_candidate_names_the_file_and_the_entry(tmp_path, field, value):
    document = msgspec.to_builtins(triage())
    document[3][field] = value
    (tmp_path / "c.json").write_text(json.dumps(document))
    with pytest.raises(LanescopeError, match=r"c\.json.*\[3\]") as caught:
        load_candidates(tmp_path / "c.json")
    assert field in str(caught.value)


@pytest.mark.parametrize(
    ("text", "says"), [("[1,", "line 1"), ("[" * 100_000, "not valid JSON"), (None, "cannot read")]
)
def test_an_unreadable_file_says_why(tmp_path, text, says):
    if text:
        (tmp_path / "c.json").write_text(text)
    with pytest.raises(LanescopeError, match=says):
        load_candidates(tmp_path / "c.json")


def test_a_tenants_profile_is_laid_over_the_tasks():
    profiles = {
        "task": {"summary": {"reserves": {"output": 300}, "lanes": {"memory": {"max_tokens": 5}}}},
        "tenant": {"acme": {"lanes": {"memory": {"max_tokens": 7}}}},
    }
    base = policy(profiles=profiles)
    both = base.resolve(task="summary", tenant="acme")
    assert both.reserves.output == 300
    assert both.lanes["memory"].max_tokens == 7
    assert base.resolve(task="other").sha256 == base.sha256 == policy().sha256
