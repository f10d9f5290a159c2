"""The `lanescope.detail` attribute: everything needed to run an allocation again.

It has one list for each field, since repeats then compress well, and the store keeps those lists as they are.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from lanescope.selection.candidate import Candidate, Form, SourceRange, Step, TokenCount
from lanescope.selection.manifest import Decision, Manifest
from lanescope.selection.policy import Count, Policy
from lanescope.vocabulary import LANES, REASONS, TRUSTS, Method, Modality

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]  # Base64 in JSON.
Flag = Annotated[int, Meta(ge=0, le=1)]
SELECTED = -1
UNDECIDED = -2  # The allocation failed.
PLAIN_BYTES = 256 * 1024  # Larger JSON is deflated.
MAX_BYTES = 24 * 2**20  # Inflated. The most candidates that are allowed take less.

_LANE = {lane: index for index, lane in enumerate(LANES)}
_TRUST = {trust: index for index, trust in enumerate(TRUSTS)}
_REASON = {reason: index for index, reason in enumerate((None, *REASONS), start=SELECTED)}


class Options(Struct, omit_defaults=True, gc=False):
    """The fields that most candidates leave at their default."""

    group: str | None = None
    fallbacks: tuple[Form, ...] = ()
    source_range: SourceRange | None = None
    rejected: bool = False
    modality: Modality = "text"
    whole: Form | None = None  # Set where the lists describe a fallback, or the receipt is of other content.
    step: Step | None = None
    # In place of those two: a message's forms, each counted as the whole was. The first is the whole.
    forms: tuple[tuple[Digest, Count], ...] = ()


class Extras(Struct, omit_defaults=True):
    counters: list[tuple[Method, str]]
    options: dict[int, Options] = {}
    removed: tuple[str, ...] = ()
    # How the request's own policy came about: the one that the application loaded, as JSON, and what `fit` was told.
    source: str | None = None
    model: str | None = None
    output_cap: int | None = None


class Columns(Struct, omit_defaults=True):
    """Candidates by position. `content` and `tokens` are those of the form that was sent."""

    id: list[str]
    lane: list[Annotated[int, Meta(ge=0, lt=len(LANES))]]
    trust: list[Annotated[int, Meta(ge=0, lt=len(TRUSTS))]]
    stable: list[Flag]
    required: list[Flag]
    priority: list[Count]
    utility: list[Annotated[int, Meta(ge=0, lt=2**48)]]
    position: list[Count]
    content: list[Digest]
    provenance: list[Digest]
    counter: list[Count]
    tokens: list[Count]
    reason: list[Annotated[int, Meta(ge=UNDECIDED, lt=len(REASONS))]]
    shortfall: list[Annotated[int, Meta(ge=0, lt=2**48)]]
    form: list[Count]
    turn: list[Count]
    cleared: list[Flag] | None = None  # None if none is.

    def __post_init__(self) -> None:
        if len({len(each) for each in msgspec.structs.astuple(self) if each is not None}) > 1:
            raise ValueError("the lists differ in length")


class Detail(Struct):
    policy: Policy
    extras: Extras
    candidates: Columns


def encode(
    policy: Policy,
    candidates: Sequence[Candidate],
    manifest: Manifest | None,
    source: str | None = None,
    model: str | None = None,
    output_cap: int | None = None,
) -> bytes:
    """Takes candidates by position. `manifest` is None for a failed allocation."""
    if manifest:
        decisions = manifest.decisions
    else:
        decisions = tuple(Decision(c.id, c.lane, c.token_count.tokens, None, 0, 0, 0) for c in candidates)
    counters: dict[tuple[Method, str], int] = {}
    counter = []
    content = []
    options = {}
    for index, (each, decision) in enumerate(zip(candidates, decisions, strict=True)):
        count = each.token_count
        counter.append(counters.setdefault((count.method, count.counter_release), len(counters)))
        if each.step and (compact := _history_options(each)):
            options[index] = compact
            content.append(each.form(decision.form).content_sha256)
            continue
        whole = None
        if decision.form or each.content_sha256 != count.counted_content_sha256:
            whole = Form(each.content_sha256, each.provenance_sha256, count)
        content.append((each.form(decision.form) if whole else each).content_sha256)
        if (
            whole
            or each.group
            or each.fallbacks
            or each.source_range
            or each.rejected
            or each.modality != "text"
            or each.step
        ):
            options[index] = Options(
                each.group, each.fallbacks, each.source_range, each.rejected, each.modality, whole, each.step
            )
    columns = Columns(
        id=[each.id for each in candidates],
        lane=[_LANE[each.lane] for each in candidates],
        trust=[_TRUST[each.trust] for each in candidates],
        stable=[1 if each.placement == "stable_prefix" else 0 for each in candidates],
        required=[1 if each.required else 0 for each in candidates],
        priority=[each.priority for each in candidates],
        utility=[each.utility_microunits for each in candidates],
        position=[each.original_position for each in candidates],
        content=list(map(bytes.fromhex, content)),
        provenance=[bytes.fromhex(each.provenance_sha256) for each in candidates],
        counter=counter,
        tokens=[each.tokens for each in decisions],
        reason=[_REASON[each.reason] for each in decisions] if manifest else [UNDECIDED] * len(candidates),
        shortfall=[each.shortfall for each in decisions],
        form=[each.form for each in decisions],
        turn=[each.turn for each in decisions],
        cleared=[int(each.cleared) for each in decisions] if policy.clear else None,
    )
    extras = Extras(list(counters), options, manifest.removed if manifest else (), source, model, output_cap)
    return msgspec.json.encode(Detail(policy, extras, columns))


def deflate(text: bytes) -> bytes:
    return base64.b64encode(zlib.compress(text, 1))


def inflate(text: str) -> str | bytes:
    """The JSON, which is cut short if it is damaged or too large."""
    try:
        return (
            text
            if text.startswith("{")
            else zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES)
        )
    except (ValueError, zlib.error):
        return b""


def _history_options(each: Candidate) -> Options | None:
    """None unless it is as `fit` makes them."""
    count = each.token_count
    if each.source_range or each.rejected or each.content_sha256 != count.counted_content_sha256:
        return None
    forms: list[tuple[bytes, int]] = []
    for form in each.fallbacks:
        own = form.token_count
        alike = own.counter_release == count.counter_release and own.method == count.method
        if (
            not alike
            or form.provenance_sha256 != each.content_sha256
            or own.counted_content_sha256 != form.content_sha256
        ):
            return None
        forms.append((bytes.fromhex(form.content_sha256), own.tokens))
    whole = [(bytes.fromhex(each.content_sha256), count.tokens)] if forms else []
    return Options(each.group, modality=each.modality, step=each.step, forms=(*whole, *forms))


def restore(columns: Columns, extras: Extras) -> list[Candidate]:
    """The candidates exactly as they were offered."""
    candidates = []
    plain = Options()
    for index, name in enumerate(columns.id):
        options = extras.options.get(index, plain)
        fallbacks = options.fallbacks
        if options.forms:
            counter = extras.counters[columns.counter[index]]
            count, *counts = (TokenCount(tokens, *counter, digest.hex()) for digest, tokens in options.forms)
            content = count.counted_content_sha256
            fallbacks = tuple(Form(each.counted_content_sha256, content, each) for each in counts)
        elif options.whole:
            content = options.whole.content_sha256
            count = options.whole.token_count
        else:
            content = columns.content[index].hex()
            count = TokenCount(columns.tokens[index], *extras.counters[columns.counter[index]], content)
        candidates.append(
            Candidate(
                name,
                LANES[columns.lane[index]],
                TRUSTS[columns.trust[index]],
                "stable_prefix" if columns.stable[index] else "variable_body",
                bool(columns.required[index]),
                columns.priority[index],
                columns.utility[index],
                columns.position[index],
                content,
                columns.provenance[index].hex(),
                count,
                options.group,
                fallbacks,
                options.source_range,
                options.rejected,
                options.modality,
                options.step,
            )
        )
    return candidates
