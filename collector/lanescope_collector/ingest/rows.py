"""Turns spans into rows of the store. Whatever is not named here, or in the dialects, is left behind."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from fnmatch import translate
from functools import cache, lru_cache, partial
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.models.quotes import quote
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import unpack
from lanescope.prompts.tree import Node, extend
from lanescope.selection.candidate import MAX_CANDIDATES
from lanescope.selection.policy import Policy
from lanescope.telemetry import records
from lanescope.telemetry.detail import Columns, Extras, inflate
from lanescope.telemetry.records import RECORDS, AllocationRecord, CallRecord, Record
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.ingest import checks, contents, names
from lanescope_collector.ingest.dialects import read_call, read_names
from lanescope_collector.ingest.spans import Attributes, Malformed, ModelCall, Span
from lanescope_collector.store import schema
from lanescope_collector.store.nodes import node_rows
from lanescope_collector.store.store import Store

_KINDS = {
    "lanescope.allocate": "allocation",
    "lanescope.call": "call",
    "lanescope.spend": "spend",
    "lanescope.score": "score",
}
_THRESHOLD = re.compile(r"\bth:([0-9a-f]{1,14})\b")
_DROP = re.compile(rf"({'|'.join(LANES)}):({'|'.join(REASONS)}):[0-9]{{1,9}}:[0-9]{{1,15}}").fullmatch
_PRICE_COLUMNS = ("price_model", "price_guessed", "price_factor", *schema.PRICES)
BATCH_LOAD, LOAD_BYTES = 100_000, 400  # See Row.load.
Prices = tuple[str | bool | float | None, ...]
_UNPRICED: Prices = (None,) * len(_PRICE_COLUMNS)


class Settings(Struct, frozen=True):
    """What the user says about the spans that come in."""

    keep: Sequence[str] = ()  # More attributes to store. A name may hold `*`.
    tenant_attribute: str | None = None


class Row(Struct, gc=False):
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
    call_id: str | None = None  # A gateway's.
    tip: Node | None = None
    caching: str | None = None
    policy: str | None = None
    extras: str | None = None
    record: Record | None = None
    candidates: Columns | None = None
    prices: Prices = _UNPRICED

    @property
    def load(self) -> int:
        """About how much memory it takes until it is stored, in units of LOAD_BYTES."""
        held = (len(self.candidates.id) if self.candidates else 0) + (self.tip.depth if self.tip else 0)
        return 10 + held + (len(self.extras or "") + len(self.attributes or "")) // LOAD_BYTES


class _Detail(Struct):
    policy: msgspec.Raw
    extras: Extras
    candidates: Columns


_decode_detail = msgspec.json.Decoder(_Detail).decode


class RowMaker:
    def __init__(self, settings: Settings) -> None:
        self._keep = re.compile("|".join(map(translate, settings.keep))).match if settings.keep else None
        self._keeps_names = names.KEEP_ALL in settings.keep
        self._tenant_key = settings.tenant_attribute
        self._digester = Digester.from_environment()

    def make(self, span: Span) -> Row | Malformed:
        if not 0 < span.start_ns <= checks.MAX_NS:
            return Malformed("a span's start time is missing or out of range")
        row = Row(
            span.trace_id,
            span.span_id,
            span.parent_span_id,
            span.start_ns,
            min(max(0, span.end_ns - span.start_ns), checks.MAX_NS - span.start_ns),
            str(span.resource.get("service.name") or "unknown")[:512],
            (span.name[:512] if self._keeps_names else names.stored_name(span)).replace("\0", ""),
            span.resource.get(records.SIMULATED) in (True, "true"),
            _weight(span.trace_state) if span.trace_state else None,
            self._kept(span),
        )
        if version := span.resource.get("service.version"):
            row.service_version = str(version)[:512]
        if kind := RECORDS.get(span.name):
            if problem := checks.version_problem(span.attributes):
                return Malformed(problem)
            row.kind = _KINDS[span.name]
            row.record = _read_record(span.attributes, kind)
            if isinstance(record := row.record, AllocationRecord):
                record.drops = [entry for entry in record.drops if _DROP(entry)]
                _read_detail(row, record)
            elif isinstance(record, CallRecord):
                _describe_call(row, _own_call(record))
        elif call := span.call or self._foreign_call(span):
            row.kind = "model_call"
            _describe_call(row, call)
        else:
            row.record = read_names(span, self._tenant_key)
        if problem := checks.record_problem(row.record):
            return Malformed(problem)
        recovered = row.tip and getattr(row.record, "input_tokens", None)
        if span.dropped_attributes and row.kind != "other" and not recovered:
            row.gap = "attributes_dropped"
        return row

    def _foreign_call(self, span: Span) -> ModelCall | None:
        if call := read_call(span, self._tenant_key):
            try:
                _add_prompt(call, contents.read_prompt(span, self._digester))
            except contents.Cut:
                call.gap = "content_cut"
        return call

    def _kept(self, span: Span) -> str | None:
        if not self._keep:
            return None
        kept = {
            k: v for k, v in (span.resource | span.attributes).items() if isinstance(k, str) and self._keep(k)
        }
        try:
            return msgspec.json.encode(kept).decode() if kept else None
        except (UnicodeError, RecursionError):
            return None


def _own_call(record: CallRecord) -> ModelCall:
    call = ModelCall(None, record)
    packed = record.items
    record.items = None
    if packed:
        _add_prompt(call, unpack(packed))
        call.gap = None if call.tip else "content_cut"
    return call


def _add_prompt(call: ModelCall, prompt: Prompt | None) -> None:
    if prompt:
        call.tip = extend(None, prompt.items)
        call.caching = prompt.caching


def _describe_call(row: Row, call: ModelCall) -> None:
    record = row.record = call.record
    row.dialect = call.dialect
    row.tip = call.tip
    row.gap = call.gap
    row.revision = call.revision
    row.call_id = call.gateway_id
    row.caching = msgspec.json.encode(call.caching).decode() if call.tip else None
    if record.model:
        # Price tiers start at multiples of 1,000 tokens, and prices change no faster than by the half hour.
        thousands = -(-(record.input_tokens or record.selected_tokens or 0) // 1000)
        route = (record.provider, record.model, record.response_model, record.service_tier, call.local)
        row.prices = _prices(*route, call.caching.longest, thousands, row.start_ns // 1_800_000_000_000)


def _weight(trace_state: str) -> float | None:
    """How many spans a sampled one stands for, from OpenTelemetry's `ot=th:` threshold."""
    match = _THRESHOLD.search(trace_state)
    return 1 / (1 - int(match[1].ljust(14, "0")[:13], 16) / 2**52) if match else None


def _read_record(attributes: Attributes, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(attributes, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        pass
    readable = {}  # One bad value makes that value unknown, and costs nothing else.
    for key in kind.__struct_encode_fields__:
        value = attributes.get(key)
        try:
            if (
                isinstance(value, str)
                and value.startswith("[")
                and key.startswith(("lanescope.lane_", "lanescope.drops", "lanescope.starved"))
            ):
                value = msgspec.json.decode(value)  # Jaeger turns arrays into strings.
            msgspec.convert({key: value}, kind, strict=False)
            readable[key] = value
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            continue
    return msgspec.convert(readable, kind, strict=False)


def _read_detail(row: Row, record: AllocationRecord) -> None:
    text = record.detail
    record.detail = None
    try:
        if text:
            detail = _decode_detail(inflate(text))
            if len(detail.candidates.id) > MAX_CANDIDATES or max(
                detail.candidates.counter, default=-1
            ) >= len(detail.extras.counters):
                return
            row.policy = _checked_policy(bytes(detail.policy))
            row.extras = msgspec.json.encode(detail.extras).decode()
            row.candidates = detail.candidates
    except (msgspec.DecodeError, RecursionError, LanescopeError, UnicodeError):
        pass  # Cut by an attribute limit. The totals stand, and the request is not replayable.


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
) -> Prices:
    at = datetime.fromtimestamp(half_hour * 1800, UTC)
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
    return (found.model, found.guessed, None if found.factor is None else float(found.factor), *rates)


def store_rows(store: Store, rows: list[Row]) -> list[Row]:
    """Returns those that were new."""
    return [rows[index] for index in store.append(to_arrow(rows), nodes_of(rows))]


def nodes_of(rows: list[Row]) -> pa.Table:
    return node_rows((row.tip, row.start_ns // 10**6) for row in rows if row.tip)


def to_arrow(rows: list[Row]) -> pa.Table:
    """Sorts `rows` by kind, in place, and returns them as a table in that order."""
    rows.sort(key=lambda row: row.kind)
    by_kind: dict[str, list[Row]] = {}
    for row in rows:
        by_kind.setdefault(row.kind, []).append(row)
    return pa.concat_tables([_table(same) for same in by_kind.values()])


def _transposed(structs: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    names = [prefix + name for name in structs[0].__struct_fields__]
    return dict(zip(names, zip(*map(msgspec.structs.astuple, structs), strict=True), strict=True))


def _table(rows: list[Row]) -> pa.Table:
    columns = _transposed(rows)
    columns["time"] = [start // 1_000_000 * 1000 for start in columns["start_ns"]]
    columns |= zip(_PRICE_COLUMNS, zip(*columns["prices"], strict=True), strict=True)
    columns["prompt_node"] = [tip.id if tip else None for tip in columns["tip"]]
    if rows[0].record is not None:
        columns |= _transposed(columns["record"])
    if rows[0].kind == "allocation":
        _spread_allocations(columns)
    nulls = cache(partial(pa.nulls, len(rows)))
    arrays = [
        pa.array(values, field.type)
        if (values := columns.get(field.name)) and (values[0] is not None or values.count(None) < len(rows))
        else nulls(field.type)
        for field in schema.SPANS
    ]
    return pa.Table.from_arrays(arrays, schema=schema.SPANS)


def _spread_allocations(columns: dict[str, Any]) -> None:
    totalled = [values is not None for values in columns["lane_offered_tokens"]]
    for figure in schema.LANE_FIGURES:
        by_row = [
            v or (0 if known else None,) * 6
            for v, known in zip(columns[f"lane_{figure}"], totalled, strict=True)
        ]
        columns |= zip((f"{lane}_{figure}" for lane in LANES), zip(*by_row, strict=True), strict=True)
    for lane in LANES:
        columns[f"{lane}_starved"] = [lane in starved for starved in columns["starved"]]
    drops = [list(map(records.split_drop, entries)) for entries in columns["drops"]]
    for index, name in enumerate(("drop_lane", "drop_reason", "drop_candidates", "drop_tokens")):
        columns[name] = [[drop[index] for drop in entries] for entries in drops]
    columns["dropped_candidates"] = list(map(sum, columns["drop_candidates"]))
    columns["dropped_tokens"] = list(map(sum, columns["drop_tokens"]))
    names = [f"candidate_{name}" for name in Columns.__struct_fields__]
    lists = [
        msgspec.structs.astuple(each) if each else (None,) * len(names) for each in columns["candidates"]
    ]
    columns |= zip(names, zip(*lists, strict=True), strict=True)
