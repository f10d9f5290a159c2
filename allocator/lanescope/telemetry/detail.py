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
# The `reason` column holds an index into `REASONS`, or one of these. A failed allocation leaves all undecided.
SELECTED = -1
UNDECIDED = -2
# JSON that is larger than this is deflated.
PLAIN_BYTES = 256 * 1024
# Inflating stops here. The largest allowed set of candidates takes less.
MAX_BYTES = 24 * 2**20

_LANE_CODES = {lane: index for index, lane in enumerate(LANES)}
_TRUST_CODES = {trust: index for index, trust in enumerate(TRUSTS)}
_REASON_CODES = {reason: index for index, reason in enumerate((None, *REASONS), start=SELECTED)}


class Options(Struct, omit_defaults=True, gc=False):
    """The fields that most candidates leave at their default."""

    group: str | None = None
    fallbacks: tuple[Form, ...] = ()
    source_range: SourceRange | None = None
    rejected: bool = False
    modality: Modality = "text"
    # This is the candidate as offered. It is set where the columns describe a fallback, or the count was made
    # from different content.
    whole: Form | None = None
    step: Step | None = None
    # For a history's message, this is a shorter way to store `whole` and `fallbacks`: the digest and tokens of
    # each form, starting with the whole.
    forms: tuple[tuple[Digest, Count], ...] = ()


class Extras(Struct, omit_defaults=True):
    """The parts of the detail that do not have one value for each candidate.

    counters: The method and release of each counter. The `counter` column holds indexes into this.
    options: By index, the options of the candidates that have any.
    removed: The ids that a preflight repair took out.
    source: The policy that the application loaded, as JSON, if this request's policy may differ from it.
    model: The model that `fit` was given.
    output_cap: The output limit that `fit` was given.
    """

    counters: list[tuple[Method, str]]
    options: dict[int, Options] = {}
    removed: tuple[str, ...] = ()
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
    cleared: list[Flag] | None = None  # This is None if the policy does not clear.

    def __post_init__(self) -> None:
        lengths = {len(column) for column in msgspec.structs.astuple(self) if column is not None}
        if len(lengths) > 1:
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
    """Return the detail as JSON. The candidates are sorted by position, and `manifest` is None after a failure."""
    if manifest:
        decisions = manifest.decisions
        reasons = [_REASON_CODES[decision.reason] for decision in decisions]
    else:
        decisions = tuple(_undecided(candidate) for candidate in candidates)
        reasons = [UNDECIDED] * len(candidates)
    counters: dict[tuple[Method, str], int] = {}
    counter_indexes = []
    sent_digests = []
    options = {}
    # This loop is hot, so it makes no function call for a candidate that has no options.
    for index, (candidate, decision) in enumerate(zip(candidates, decisions, strict=True)):
        count = candidate.token_count
        # A counter that has not been seen yet takes the next index.
        counter_index = counters.setdefault((count.method, count.counter_release), len(counters))
        counter_indexes.append(counter_index)
        sent = candidate.form(decision.form) if decision.form else candidate
        sent_digests.append(sent.content_sha256)

        compact = _history_options(candidate) if candidate.step else None
        if compact:
            options[index] = compact
            continue
        whole = None
        if decision.form or candidate.content_sha256 != count.counted_content_sha256:
            whole = Form(candidate.content_sha256, candidate.provenance_sha256, count)
        has_options = (
            whole
            or candidate.group
            or candidate.fallbacks
            or candidate.source_range
            or candidate.rejected
            or candidate.modality != "text"
            or candidate.step
        )
        if has_options:
            options[index] = Options(
                candidate.group,
                candidate.fallbacks,
                candidate.source_range,
                candidate.rejected,
                candidate.modality,
                whole,
                candidate.step,
            )
    columns = _columns(
        candidates, decisions, sent_digests=sent_digests, counter_indexes=counter_indexes, reasons=reasons
    )
    if policy.clear:
        columns.cleared = [int(decision.cleared) for decision in decisions]
    extras = Extras(
        counters=list(counters),
        options=options,
        removed=manifest.removed if manifest else (),
        source=source,
        model=model,
        output_cap=output_cap,
    )
    return msgspec.json.encode(Detail(policy, extras, columns))


def _undecided(candidate: Candidate) -> Decision:
    """Return a placeholder for the decision that a failed allocation never made."""
    return Decision(
        candidate.id, candidate.lane, candidate.token_count.tokens, reason=None, shortfall=0, form=0, turn=0
    )


def _columns(
    candidates: Sequence[Candidate],
    decisions: Sequence[Decision],
    *,
    sent_digests: list[str],
    counter_indexes: list[int],
    reasons: list[int],
) -> Columns:
    return Columns(
        id=[candidate.id for candidate in candidates],
        lane=[_LANE_CODES[candidate.lane] for candidate in candidates],
        trust=[_TRUST_CODES[candidate.trust] for candidate in candidates],
        stable=[1 if candidate.placement == "stable_prefix" else 0 for candidate in candidates],
        required=[1 if candidate.required else 0 for candidate in candidates],
        priority=[candidate.priority for candidate in candidates],
        utility=[candidate.utility_microunits for candidate in candidates],
        position=[candidate.original_position for candidate in candidates],
        content=list(map(bytes.fromhex, sent_digests)),
        provenance=[bytes.fromhex(candidate.provenance_sha256) for candidate in candidates],
        counter=counter_indexes,
        tokens=[decision.tokens for decision in decisions],
        reason=reasons,
        shortfall=[decision.shortfall for decision in decisions],
        form=[decision.form for decision in decisions],
        turn=[decision.turn for decision in decisions],
    )


def deflate(text: bytes) -> bytes:
    """Return the JSON compressed, and in Base64 so that it can be a span attribute."""
    return base64.b64encode(zlib.compress(text, level=zlib.Z_BEST_SPEED))


def inflate(text: str) -> str | bytes:
    """Return the attribute's JSON. It is empty or cut short if the attribute is damaged or too large."""
    if text.startswith("{"):
        return text
    try:
        compressed = base64.b64decode(text)
        return zlib.decompressobj().decompress(compressed, MAX_BYTES)
    except (ValueError, zlib.error):
        return b""


def _history_options(candidate: Candidate) -> Options | None:
    """Return a message's options in the short layout, or None if that would lose anything.

    Nothing is lost for a message as `fit` makes it: its fallbacks derive from it, and share its counter.
    """
    count = candidate.token_count
    if candidate.source_range or candidate.rejected:
        return None
    if candidate.content_sha256 != count.counted_content_sha256:
        return None
    forms: list[tuple[bytes, int]] = []
    if candidate.fallbacks:
        forms.append((bytes.fromhex(candidate.content_sha256), count.tokens))
    for form in candidate.fallbacks:
        form_count = form.token_count
        same_counter = (
            form_count.counter_release == count.counter_release and form_count.method == count.method
        )
        derives_from_whole = form.provenance_sha256 == candidate.content_sha256
        count_matches = form_count.counted_content_sha256 == form.content_sha256
        if not (same_counter and derives_from_whole and count_matches):
            return None
        forms.append((bytes.fromhex(form.content_sha256), form_count.tokens))
    return Options(
        group=candidate.group, modality=candidate.modality, step=candidate.step, forms=tuple(forms)
    )


def restore(columns: Columns, extras: Extras) -> list[Candidate]:
    """Return the candidates exactly as they were offered."""
    candidates = []
    no_options = Options()
    for index, candidate_id in enumerate(columns.id):
        options = extras.options.get(index, no_options)
        fallbacks = options.fallbacks
        if options.forms:
            method, release = extras.counters[columns.counter[index]]
            counts = [TokenCount(tokens, method, release, digest.hex()) for digest, tokens in options.forms]
            count = counts[0]
            content = count.counted_content_sha256
            fallbacks = tuple(
                Form(smaller.counted_content_sha256, provenance_sha256=content, token_count=smaller)
                for smaller in counts[1:]
            )
        elif options.whole:
            content = options.whole.content_sha256
            count = options.whole.token_count
        else:
            method, release = extras.counters[columns.counter[index]]
            content = columns.content[index].hex()
            count = TokenCount(columns.tokens[index], method, release, content)
        # A replay runs this for every candidate of every request, and positional arguments are faster.
        candidates.append(
            Candidate(
                candidate_id,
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
