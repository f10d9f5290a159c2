"""Short ways to make policies, candidates and counters."""

import hashlib
import json
import tomllib
from pathlib import Path

from lanescope import Candidate, Form, Policy, TokenCount
from lanescope.counters import Counter
from lanescope.vocabulary import LANES
from lanescope_collector.analysis.whatif.starter import starter_policy
from tests.servers import missing

ROOT = Path(__file__).parent.parent
REFERENCE_DATA = ROOT.parent / "shared" / "data"


def reference(name):
    """Public recordings that are kept outside the repository."""
    if not (REFERENCE_DATA / name).exists():
        missing(f"the reference data at {REFERENCE_DATA}")
    return REFERENCE_DATA / name


def provider_calls(api):
    return [json.loads(line) for line in reference(f"provider_calls/{api}.jsonl").read_text().splitlines()]


def starter(model="claude-sonnet-4-5", window=None, without=(), **changes):
    """The policy that `init` writes."""
    document = tomllib.loads(starter_policy(model, window))
    return Policy.from_dict({key: value for key, value in document.items() if key not in without}).override(
        changes
    )


def clearing(model="claude-sonnet-4-5", window=None, without=(), **changes):
    """The same, but it clears results older than ten steps as soon as that pays."""
    eager = {} if "clear" in without else {"clear": {"when": "pays", "keep_steps": 10}}
    return starter(model, window, without, **eager).override(changes)


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def policy(capacity=1000, *, lanes=None, reserves=None, release="r1", **options):
    reserves = reserves or {"output": 100}
    limits = {lane: {"max_tokens": capacity} for lane in LANES}
    for lane, given in (lanes or {}).items():
        limits[lane] |= given if isinstance(given, dict) else {"max_tokens": given}
    window = capacity + sum(reserves.values())
    return Policy.from_dict(
        {"release": release, "context_window": window, "reserves": reserves, "lanes": limits, **options}
    )


def form(content, tokens, method="local_tokenizer"):
    return Form(sha(content), sha("from " + content), TokenCount(tokens, method, "test-1", sha(content)))


def candidates(*specs):
    """Each spec is (id, lane, tokens) or (id, lane, tokens, options). Positions follow the order given."""
    made = []
    for position, (name, lane, tokens, *rest) in enumerate(specs):
        options = dict(*rest)
        whole = form(options.pop("content", name), tokens, options.pop("method", "local_tokenizer"))
        fields = {
            "trust": "user",
            "placement": "stable_prefix" if options.pop("stable", False) else "variable_body",
            "required": False,
            "priority": 500,
            "utility_microunits": options.pop("utility", 1000),
            "original_position": position,
        }
        receipt = {key: getattr(whole, key) for key in whole.__struct_fields__}
        made.append(Candidate(id=name, lane=lane, **receipt, **fields | options))
    return made


def triage_policy(**options):
    lanes = dict(zip(LANES, (200, 200, 300, 320, 150, 100), strict=True))
    reserves = {"output": 256, "protocol": 64, "safety": 64}
    return policy(640, lanes=lanes, reserves=reserves, max_optional_items=8, **options)


def triage(crash_log=180):
    return candidates(
        ("instruction", "instructions", 120, {"stable": True, "required": True, "priority": 1000}),
        ("demo", "demonstrations", 140, {"stable": True, "priority": 700}),
        ("old-turn", "conversation", 160, {"priority": 400}),
        ("latest-user", "conversation", 90, {"required": True, "priority": 1000}),
        ("crash-log", "evidence", crash_log, {"priority": 900}),
        ("screenshot", "evidence", 220, {"priority": 850}),
        ("memory", "memory", 100, {"priority": 300}),
    )


def reasons(manifest):
    return {decision.id: decision.reason for decision in manifest.decisions if decision.reason}


class Words(Counter):
    """One token a word and no framing, so that a test can do the sums."""

    release = "words-1"
    message_framing = request_framing = 0

    def __init__(self):
        self.texts = []

    def count_text(self, text):
        self.texts.append(text)
        return len(text.split())
