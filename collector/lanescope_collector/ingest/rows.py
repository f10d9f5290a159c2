"""Turns spans into rows of the store. Whatever is not named here, or in the dialects, is left behind."""

import hashlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from fnmatch import translate
from functools import lru_cache, reduce
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.models.quotes import quote
from lanescope.models.surcharges import INPUT_COUNTS, OUTPUT_COUNTS, SURCHARGED_COUNTS, Surcharges
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import unpack
from lanescope.prompts.tree import Node
from lanescope.selection.candidate import MAX_CANDIDATES
from lanescope.selection.policy import Policy
from lanescope.telemetry import records
from lanescope.telemetry.detail import Columns, Extras, inflate
from lanescope.telemetry.records import RECORDS, AllocationRecord, CallRecord, Record, printable
from lanescope.telemetry.summaries import describe_pass
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.ingest import checks, contents, names
from lanescope_collector.ingest.dialects import read_call, read_names
from lanescope_collector.ingest.spans import Attributes, Malformed, ModelCall, Span
from lanescope_collector.store import schema

_KINDS = {
    "lanescope.allocate": "allocation",
    "lanescope.call": "call",
    "lanescope.spend": "spend",
    "lanescope.score": "score",
}
_THRESHOLD = re.compile(r"\bth:([0-9a-f]{1,14})\b")
_is_valid_drop = re.compile(
    rf"({'|'.join(LANES)}):({'|'.join(REASONS)}):[0-9]{{1,9}}:[0-9]{{1,15}}"
).fullmatch
PRICE_COLUMNS = ("price_model", "price_guessed", "price_factor", *schema.PRICES)
LOAD_BYTES = 400  # Memory is estimated in units of this size, which is about that of one candidate or item.
BATCH_LOAD = 100_000  # A batch is stored once its rows take this many units.
_EMPTY_ROW_LOAD = 10
_MAX_LABEL_LENGTH = 512
_HALF_HOUR_SECONDS = 1800
_HALF_HOUR_NS = _HALF_HOUR_SECONDS * 10**9
_ARRAY_ATTRIBUTES = ("lanescope.lane_", "lanescope.drops", "lanescope.starved")
# This holds one value for each of PRICE_COLUMNS.
Prices = tuple[str | bool | float | None, ...]
# Each call of a conversation repeats the prompt before it, whose nodes need not be hashed again.
_recent_node = lru_cache(maxsize=65_536)(Node)
_surcharged_counts = attrgetter(*SURCHARGED_COUNTS)
_UNPRICED: Prices = (None,) * len(PRICE_COLUMNS)


class IngestSettings(Struct, frozen=True):
    """The user's options for the spans that come in."""

    keep: Sequence[str] = ()  # More attributes to store. A name may hold `*`.
    tenant_attribute: str | None = None
    tenant: str | None = None  # For calls that name none.


class Row(Struct, gc=False):
    """One span, as it will be stored. columns.py spreads `record`, `candidates` and `prices` over many columns."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    start_ns: int
    duration_ns: int
    service: str
    name: str
    simulated: bool
    weight: float | None
    attributes: str | None
    kind: str = "other"
    dialect: str | None = None
    service_version: str | None = None
    gap: str | None = None
    revision: int | None = None
    call_id: str | None = None  # The id that a gateway gave the request.
    tip: Node | None = None
    caching: str | None = None
    policy: str | None = None
    extras: str | None = None
    record: Record | None = None
    candidates: Columns | None = None
    prices: Prices = _UNPRICED
    input_surcharge_usd: float | None = None
    output_surcharge_usd: float | None = None
    # The prompts that were not sent: as it was given, and as a policy in shadow would have fitted it.
    given_tip: Node | None = None
    given_caching: str | None = None
    shadow_tip: Node | None = None
    shadow_caching: str | None = None
    # These are for work that the provider billed on top of the span's call. Each is stored as a call of its own.
    passes: "tuple[Row, ...]" = ()

    @property
    def tips(self) -> list[Node]:
        return [tip for tip in (self.tip, self.given_tip, self.shadow_tip) if tip]

    @property
    def load(self) -> int:
        """Estimate the memory that the row takes until it is stored, in units of LOAD_BYTES."""
        candidates = len(self.candidates.id) if self.candidates else 0
        items = sum([tip.depth for tip in self.tips])
        text_bytes = len(self.extras or "") + len(self.attributes or "")
        return _EMPTY_ROW_LOAD + candidates + items + text_bytes // LOAD_BYTES


class _Detail(Struct):
    policy: msgspec.Raw
    extras: Extras
    candidates: Columns


_decode_detail = msgspec.json.Decoder(_Detail).decode


class RowMaker:
    def __init__(self, settings: IngestSettings) -> None:
        self._should_keep = None
        if settings.keep:
            patterns = [translate(name) for name in settings.keep]
            self._should_keep = re.compile("|".join(patterns)).match
        self._keeps_names = names.KEEP_ALL in settings.keep
        self._tenant_key = settings.tenant_attribute
        self._tenant = printable(settings.tenant[:_MAX_LABEL_LENGTH]) if settings.tenant else None
        self._digester = Digester.from_environment()

    def make(self, span: Span) -> Row | Malformed:
        """Return the span's row, or the reason why it cannot be stored."""
        if not 0 < span.start_ns <= checks.MAX_NS:
            return Malformed("a span's start time is missing or out of range")
        duration_ns = max(0, span.end_ns - span.start_ns)
        duration_ns = min(duration_ns, checks.MAX_NS - span.start_ns)
        service = str(span.resource.get("service.name") or "unknown")[:_MAX_LABEL_LENGTH]
        name = span.name[:_MAX_LABEL_LENGTH] if self._keeps_names else names.stored_name(span)
        simulated = span.resource.get(records.SIMULATED) in (True, "true")
        weight = _sampling_weight(span.trace_state) if span.trace_state else None
        # This runs for every span, so Row takes its fields by position, which is quicker.
        row = Row(
            span.trace_id,
            span.span_id,
            span.parent_span_id,
            span.start_ns,
            duration_ns,
            service,
            name.replace("\0", ""),
            simulated,
            weight,
            self._kept_attributes(span),
        )
        if version := span.resource.get("service.version"):
            row.service_version = str(version)[:_MAX_LABEL_LENGTH]
        if kind := RECORDS.get(span.name):
            if problem := checks.version_problem(span.attributes):
                return Malformed(problem)
            row.kind = _KINDS[span.name]
            record = _read_record(span.attributes, kind)
            row.record = record
            if isinstance(record, AllocationRecord):
                record.drops = [entry for entry in record.drops if _is_valid_drop(entry)]
                _read_detail(row, record)
            elif isinstance(record, CallRecord):
                _describe_call(row, _own_call(record))
                _read_unsent_prompts(row, record)
                if row.revision is not None:
                    row.kind = "model_call"
        elif call := span.call or self._foreign_call(span):
            row.kind = "model_call"
            _describe_call(row, call)
            if call.passes:
                row.passes = tuple(_pass_row(row, call, number) for number in range(len(call.passes)))
        else:
            row.record = read_names(span, self._tenant_key)
        if self._tenant:
            self._add_tenant(row)
        if problem := checks.record_problem(row.record):
            return Malformed(problem)
        # Dropped attributes do not matter if both the prompt and the usage came through.
        recovered = row.tip and getattr(row.record, "input_tokens", None)
        if span.dropped_attributes and row.kind != "other" and not recovered:
            row.gap = "attributes_dropped"
        return row

    def _add_tenant(self, row: Row) -> None:
        for record in (row.record, *(extra.record for extra in row.passes)):
            if row.kind != "other" and isinstance(record, AllocationRecord | CallRecord):
                record.tenant = record.tenant or self._tenant

    def _foreign_call(self, span: Span) -> ModelCall | None:
        """Return the call in another instrumentation's span, with its prompt if the span carries one."""
        if call := read_call(span, self._tenant_key):
            try:
                _add_prompt(call, contents.read_prompt(span, self._digester))
            except contents.ContentCut:
                call.gap = "content_cut"
        return call

    def _kept_attributes(self, span: Span) -> str | None:
        """Return the attributes that the user asked to keep, as JSON."""
        if not self._should_keep:
            return None
        attributes = span.resource | span.attributes
        kept = {
            key: value for key, value in attributes.items() if isinstance(key, str) and self._should_keep(key)
        }
        try:
            return msgspec.json.encode(kept).decode() if kept else None
        except (UnicodeError, RecursionError):
            return None


def _own_call(record: CallRecord) -> ModelCall:
    """Return the call in one of lanescope's own spans, with its packed items moved out of the record."""
    call = ModelCall(dialect=record.log_dialect, record=record, revision=record.log_revision)
    packed = record.items
    record.items = None
    if packed:
        _add_prompt(call, unpack(packed))
        call.gap = None if call.tip else "content_cut"
    return call


def _read_unsent_prompts(row: Row, record: CallRecord) -> None:
    """Move a call's other prompts from their packed attributes into the row, which already holds the sent one."""

    def read(packed: str | None) -> tuple[Node | None, str | None]:
        if packed == records.SAME_ITEMS:
            return row.tip, row.caching
        prompt = unpack(packed) if packed else None
        if prompt is None:
            return None, None
        return _tip_of(prompt), msgspec.json.encode(prompt.caching).decode()

    row.given_tip, row.given_caching = read(record.given_items)
    row.shadow_tip, row.shadow_caching = read(record.shadow_items)
    record.given_items = None
    record.shadow_items = None


def _add_prompt(call: ModelCall, prompt: Prompt | None) -> None:
    if prompt:
        call.tip = _tip_of(prompt)
        call.caching = prompt.caching


def _tip_of(prompt: Prompt) -> Node | None:
    return reduce(_recent_node, prompt.items, None)


def _describe_call(row: Row, call: ModelCall) -> None:
    record = call.record
    row.record = record
    row.dialect = call.dialect
    row.tip = call.tip
    row.gap = call.gap
    row.revision = call.revision
    row.call_id = call.gateway_id
    row.caching = msgspec.json.encode(call.caching).decode() if call.tip else None
    if record.model:
        # Rounding lets calls share a cached price. Price tiers start at multiples of 1,000 tokens, and prices change
        # no faster than by the half hour. The arguments go by position, since that makes a cheaper cache key.
        input_tokens = record.input_tokens or record.estimated_input_tokens or record.selected_tokens or 0
        thousands = (input_tokens + 999) // 1000
        half_hour = row.start_ns // _HALF_HOUR_NS
        row.prices, surcharges = _prices(
            record.provider,
            record.model,
            record.response_model,
            record.service_tier,
            call.local,
            call.caching.longest,
            thousands,
            half_hour,
        )
        if any(_surcharged_counts(record)):
            row.input_surcharge_usd = float(surcharges.dollars(record, INPUT_COUNTS))
            row.output_surcharge_usd = float(surcharges.dollars(record, OUTPUT_COUNTS))


def _pass_row(row: Row, call: ModelCall, number: int) -> Row:
    """Return the row for one of a call's passes. It has no parent, or it could be taken for an attempt at the call."""
    span_id = hashlib.sha256(f"{row.span_id}/{number}".encode()).hexdigest()[:16]
    pass_row = replace(
        row, span_id=span_id, parent_span_id=None, input_surcharge_usd=None, output_surcharge_usd=None
    )
    record = describe_pass(call.record, call.passes[number])
    _describe_call(pass_row, ModelCall(call.dialect, record, local=call.local))
    return pass_row


def _sampling_weight(trace_state: str) -> float | None:
    """Return how many spans a sampled one stands for, from OpenTelemetry's `ot=th:` threshold."""
    match = _THRESHOLD.search(trace_state)
    if match is None:
        return None
    # The threshold is the hex fraction of spans that are dropped. A float holds 13 of its digits exactly.
    digits = match[1].ljust(13, "0")[:13]
    dropped_share = int(digits, 16) / 16**13
    return 1 / (1 - dropped_share)


def _read_record(attributes: Attributes, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(attributes, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        pass
    # Some value is bad. Try each separately, so that only the bad ones are lost.
    readable = {}
    for key in kind.__struct_encode_fields__:
        value = attributes.get(key)
        try:
            if isinstance(value, str) and value.startswith("[") and key.startswith(_ARRAY_ATTRIBUTES):
                value = msgspec.json.decode(value)  # Jaeger turns arrays into strings.
            msgspec.convert({key: value}, kind, strict=False)
            readable[key] = value
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            continue
    return msgspec.convert(readable, kind, strict=False)


def _read_detail(row: Row, record: AllocationRecord) -> None:
    """Move an allocation's policy and candidates from its packed attribute into the row, if they are valid."""
    text = record.detail
    record.detail = None
    if not text:
        return
    try:
        detail = _decode_detail(inflate(text))
        if len(detail.candidates.id) > MAX_CANDIDATES:
            return
        highest_counter_index = max(detail.candidates.counter, default=-1)
        if highest_counter_index >= len(detail.extras.counters):
            return
        row.policy = _checked_policy(bytes(detail.policy))
        row.extras = msgspec.json.encode(detail.extras).decode()
        row.candidates = detail.candidates
    except (msgspec.DecodeError, RecursionError, LanescopeError, UnicodeError):
        pass  # An attribute limit cut the detail. The totals are still stored, but the request cannot be replayed.


@lru_cache(maxsize=256)
def _checked_policy(text: bytes) -> str:
    return msgspec.json.encode(msgspec.json.decode(text, type=Policy)).decode()


@lru_cache(maxsize=8192)
def _prices(
    provider: str | None,
    model: str,
    answered: str | None,
    tier: str | None,
    local: bool,
    cache_seconds: int | None,
    thousands: int,
    half_hour: int,
) -> tuple[Prices, Surcharges]:
    at = datetime.fromtimestamp(half_hour * _HALF_HOUR_SECONDS, UTC)
    found = quote(
        provider,
        model,
        thousands * 1000,
        answered=answered,
        tier=tier,
        at=at,
        cache_seconds=cache_seconds,
        local=local,
    )
    rates = map(float, found.rates) if found.rates else [None] * len(schema.PRICES)
    factor = None if found.factor is None else float(found.factor)
    return (found.model, found.guessed, factor, *rates), found.surcharges
