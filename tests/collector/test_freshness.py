"""A command sees every span, a page of a large store may be a little behind, and metrics count each call once."""

import threading

import pytest
from prometheus_client import CollectorRegistry

from lanescope import LanescopeError
from lanescope_collector import connect
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.derived.rollups import derive_all
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.shapes import read_otlp
from lanescope_collector.reading import connect_for_pages
from lanescope_collector.server.call_metrics import CallMetrics
from lanescope_collector.server.counting import CallCounter
from lanescope_collector.store import freshness
from lanescope_collector.store.rewrite import Removal
from lanescope_collector.store.store import Store
from lanescope_dashboard.answers import AnswerCache
from tests.traces import T0, chat, request, span

COUNT = "SELECT count(*) AS calls FROM calls"


def store_without_deriving(filled, number):
    importer = Importer(filled.store)
    importer.add(*read_otlp(request(span(number, chat(5), trace=number))))
    importer.finish()


def test_a_reader_catches_the_derived_tables_up(filled):
    store_without_deriving(filled, 1)
    reader = connect(filled.path)
    assert reader.rows(COUNT) == [{"calls": 1}]
    assert reader.lag is None
    assert "_resolved_calls" not in reader.snapshot.views
    assert freshness.lag(filled.store) is None


def test_one_that_cannot_write_reads_the_spans_and_says_what_it_lacks(filled, monkeypatch):
    def refuse(self):
        raise LanescopeError("store_unavailable", "read only")

    filled.send(span(1, chat(5)))
    store_without_deriving(filled, 2)
    monkeypatch.setattr(Deriver, "catch_up", refuse)
    reader = connect(filled.path)
    assert reader.rows(COUNT) == [{"calls": 2}]
    assert "not derived yet" in reader.lag


def test_pages_of_a_large_store_leave_the_newest_spans_to_their_writer(filled, monkeypatch):
    filled.send(span(1, chat(5)))
    store_without_deriving(filled, 2)
    monkeypatch.setattr(freshness, "LARGE_SPANS", 2)
    assert connect_for_pages(filled.path, None).rows(COUNT) == [{"calls": 1}]
    monkeypatch.setattr(freshness, "LARGE_SPANS", 3)
    assert connect_for_pages(filled.path, None).rows(COUNT) == [{"calls": 2}]


def test_files_that_earlier_releases_kept_among_the_rollups_are_cleared_away(filled):
    for name in ("inventory.parquet", "answers"):
        filled.store.location.replace(f"rollups/{name}", b"old")
    derive_all(filled.store)
    assert list(filled.path.glob("rollups/*")) == []


def test_the_last_answer_is_served_while_the_next_is_worked_out():
    answers = AnswerCache()
    finish = threading.Event()

    def ask(version, work, may_be_old=True):
        return answers.get("question", version, work, may_be_old=may_be_old).result.result()

    assert ask(1, lambda: "first") == ask(1, None) == "first"
    assert ask(2, lambda: finish.wait() and "second") == ask(3, None) == "first"
    finish.set()
    assert ask(2, None, may_be_old=False) == "second"
    with pytest.raises(ZeroDivisionError):
        ask(3, lambda: 1 / 0, may_be_old=False)
    assert ask(3, lambda: "third", may_be_old=False) == "third"


class Process:
    """One that serves metrics for a store."""

    def __init__(self, filled, is_collector):
        self.registry = CollectorRegistry()
        self.counter = CallCounter(Store(filled.path), CallMetrics(self.registry), is_collector=is_collector)

    def calls(self):
        self.counter.count()
        samples = (sample for family in self.registry.collect() for sample in family.samples)
        return sum(each.value for each in samples if each.name == "lanescope_observed_calls_total")


def test_one_process_counts_each_call_whoever_derived_it(filled):
    proxy = Process(filled, is_collector=False)
    filled.send(span(1, chat(5)))
    assert proxy.calls() == 1
    collector = Process(filled, is_collector=True)
    filled.send(span(2, chat(5), trace=2), span(3, chat(5), trace=3))
    assert proxy.calls() == 1
    assert collector.calls() == 2
    collector.counter.close()
    filled.send(span(4, chat(5), trace=4))
    assert proxy.calls() == 2


@pytest.mark.parametrize("removal", [None, Removal(last_ms=T0 // 10**6), Removal(services=("app",))])
def test_a_rebuild_or_a_prune_neither_adds_to_the_metrics_nor_holds_them_back(filled, removal):
    collector = Process(filled, is_collector=True)
    filled.send(span(1, chat(5)), span(2, chat(5), trace=2, at=10))
    assert collector.calls() == 2
    if removal:
        filled.store.remove(removal)
    derive_all(filled.store, rebuild=True)
    assert collector.calls() == 2
    filled.send(span(3, chat(5), trace=3, at=20))
    assert collector.calls() == 3
