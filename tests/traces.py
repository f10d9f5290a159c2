"""Spans in OTLP's shapes, and a store to put them in."""

import gzip
import io
import json
import urllib.error
import urllib.request
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from lanescope.prompts.tree import items_of
from lanescope_collector import connect
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.rows import IngestSettings
from lanescope_collector.store.store import Store

T0 = 1_790_000_000 * 10**9


def value(item):
    if isinstance(item, list | tuple):
        return {"arrayValue": {"values": [value(each) for each in item]}}
    kind = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}[type(item)]
    return {kind: str(item) if kind == "intValue" else item}


def span(number, attributes=None, *, parent=None, trace=1, name="chat", at=0, lasts=1, **fields):
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(T0 + round(at * 10**9)),
        "endTimeUnixNano": str(T0 + round((at + lasts) * 10**9)),
        "attributes": [{"key": key, "value": value(item)} for key, item in (attributes or {}).items()],
    } | fields


def chat(tokens, **more):
    usage = {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": 1}
    return {"gen_ai.operation.name": "chat", **usage} | {
        key.replace("__", "."): item for key, item in more.items()
    }


def request(*spans):
    resource = {"attributes": [{"key": "service.name", "value": value("app")}]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def post(url, body, headers=None, *, compress=False, context=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    sent = (
        {"Content-Type": "application/json"}
        | ({"Content-Encoding": "gzip"} if compress else {})
        | (headers or {})
    )
    return fetch(urllib.request.Request(url, gzip.compress(data) if compress else data, sent), context)


def fetch(target, context=None):
    try:
        response = urllib.request.urlopen(target, timeout=60, context=context)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read(), response.headers


class Filled:
    """A store that is filled by the same code as `lanescope ingest`."""

    def __init__(self, path):
        self.path = path
        self.store = Store(path, create=True)
        self.reader, self._deriver = connect(path), Deriver(self.store)

    def _finish(self, importer):
        report = importer.finish()
        self._deriver.catch_up()
        self.reader.refresh()
        return report

    def read(self, data, name="file.json", keep=(), tenant_attribute=None):
        importer = Importer(self.store, IngestSettings(keep, tenant_attribute))
        importer.add_stream(io.BytesIO(data.encode() if isinstance(data, str) else data), name)
        return self._finish(importer)

    def send(self, *spans):
        return self.read(json.dumps(request(*spans)))

    def add(self, spans):
        importer = Importer(self.store)
        for each in spans:
            importer.add(each)
        return self._finish(importer)

    def take(self, app, seconds=None):
        """Store what an application has recorded. `seconds` gives each request its time."""
        spans = list(protobuf.read_request(encode_spans(app.spans()).SerializeToString()))
        app.exporter.clear()
        if seconds is not None:
            moments = iter(seconds)
            now = T0
            for each in sorted(spans, key=lambda each: each.start_ns):
                now = T0 + next(moments) * 10**9 if each.name == "lanescope.allocate" else now + 10**6
                each.start_ns = each.end_ns = now
        self.add(spans)
        return spans

    def rows(self, sql):
        self.reader.refresh()
        return [tuple(row.values()) for row in self.reader.rows(sql)]

    def one(self, sql):
        (row,) = self.rows(sql)
        return row if len(row) > 1 else row[0]

    def prompts(self):
        """The kinds of item in each call, in order."""
        tips = [node for (node,) in self.rows("SELECT prompt_node FROM _current_calls ORDER BY start_ns")]
        nodes = self.store.nodes.load([tip for tip in tips if tip is not None])
        return [items_of(nodes.get(tip)) for tip in tips]

    def kinds(self):
        return [[item.kind for item in items] for items in self.prompts()]

    def stored_text(self):
        """All that the store's files hold."""
        contents = []
        for path in self.path.rglob("*"):
            is_table = path.suffix == ".parquet" and path.parent.name != "_replaced"
            # A running collector can rename a draft after it has been listed.
            with suppress(FileNotFoundError):
                if path.is_file():
                    contents.append(pq.read_table(path).to_pylist() if is_table else path.read_bytes())
        return str(contents)

    def check_sums(self):
        """Items and what is unseen make up each call, and each conversation's items make up its calls."""
        parts = "SELECT count(*) FROM _current_calls WHERE coalesce(list_sum(part_tokens), 0) + unseen_tokens <> input_tokens"
        assert self.one(f"{parts} OR unseen_tokens < 0") == 0
        sums = "SELECT service, conversation, sum({}), sum({}) FROM {} WHERE {} IS NOT NULL GROUP BY 1, 2 ORDER BY 1, 2"
        items = self.rows(sums.format("sent_tokens", "cost_usd", "items", "sent_tokens"))
        calls = self.rows(sums.format("input_tokens", "input_cost_usd", "calls", "input_tokens"))
        assert [row[:3] for row in items] == [row[:3] for row in calls]
        assert [row[3] for row in items] == pytest.approx([row[3] for row in calls])
