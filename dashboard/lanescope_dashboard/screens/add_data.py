"""How to send traffic here, and an upload for trace files."""

import shlex
from typing import IO, Any

import streamlit as st

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.derived.rollups import derive_all
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.logs.formats import agents_in_words
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.wording import count
from lanescope_dashboard import data, links, state, text
from lanescope_dashboard.setup import Setup

_APPLICATION = """\
# First: lanescope init --model gpt-5-mini
{imports}from openai import OpenAI

from lanescope import Budgeter, Policy, export_to_collector

export_to_collector("{collector}", service="my-app"{token})
budgeter = Budgeter(Policy.load("policy.toml"))

context = budgeter.fit([{{"role": "user", "content": "Say hello."}}])
with context.call(provider="openai", model="gpt-5-mini") as call:
    call.record(OpenAI().chat.completions.create(model="gpt-5-mini", **context.openai_chat()))
"""


def show(traffic: Traffic) -> None:
    st.header("Add data", anchor=False)
    if data.is_empty():
        text.lead(
            "The store is empty. Send it traffic in one of these ways, or run lanescope demo to look at samples."
        )
    else:
        held = data.inventory()
        text.lead(
            f"The store holds {count(held['spans'].sum(), 'span')} from {count(held['service'].nunique(), 'service')}."
        )
    setup = Setup.current()
    _snippets(setup)
    with st.form("upload", clear_on_submit=True, border=False):
        st.markdown("**From files**")
        label = "Agents' logs, OTLP, Jaeger, Tempo or console output; plain, gzip or zstd. No text is stored."
        files = st.file_uploader(label, accept_multiple_files=True)
        submitted = st.form_submit_button("Add to the store", on_click=state.put)
    if submitted and files:
        with st.spinner("Reading"):
            rows = [_upload(traffic.reader.store, setup, file) for file in files]
            derive_all(traffic.reader.store)
        data.refresh()
        whole = all(row["model_calls"] and not row["problems"] for row in rows)
        calls = count(sum(row["model_calls"] for row in rows), "model call")
        (st.success if whole else st.warning)(
            f"Found {calls} in {count(len(rows), 'file')}." + " Not every file was of use." * (not whole)
        )
        for row in rows:
            text.text(
                f"{row['file']}: {count(row['model_calls'], 'model call')}. {row['stored']} {row['problems'] or ''}"
            )
        links.link("overview", "Go to the overview", "arrow_forward")


def _snippets(setup: Setup) -> None:
    store = shlex.quote(setup.store)
    collector = setup.collector or "http://127.0.0.1:4318"
    collector = collector.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    st.markdown(f"**From the logs of {agents_in_words()}**")
    st.code(f"lanescope ingest --store {store} ~/.claude/projects", language="bash")
    st.markdown("**From any program that calls OpenAI or Anthropic**")
    st.code(f"lanescope run --store {store} -- python my_agent.py", language="bash")
    st.markdown("**From the OpenTelemetry instrumentation that you already have**")
    lines = [f"export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={collector}/v1/traces"]
    lines += [
        'export OTEL_EXPORTER_OTLP_TRACES_HEADERS="Authorization=Bearer%20$LANESCOPE_TOKEN"'
    ] * setup.needs_token
    st.code("\n".join(lines), language="bash")
    st.markdown("**From an application that uses the allocator**")
    secret = {"imports": "import os\n\n", "token": ', token=os.environ["LANESCOPE_TOKEN"]'}
    st.code(
        _APPLICATION.format(
            collector=collector, **{key: part * setup.needs_token for key, part in secret.items()}
        ),
        "python",
    )
    if setup.needs_token:
        st.caption("Set `LANESCOPE_TOKEN` to the token that `serve` was given.")
    if not setup.collector:
        st.caption(
            "No collector runs beside this dashboard, so these use the default address of `lanescope serve`."
        )


def _upload(store: Store, setup: Setup, file: IO[bytes]) -> dict[str, Any]:
    importer = Importer(store, setup.intake)
    importer.add_stream(file, file.name)
    report = importer.finish()
    Deriver(store).catch_up()
    importer.settle_count(DuckDbReader(store, partial=True))
    problems = [*report.problems, *report.notices, *["It holds no spans."] * bool(report.without_spans)]
    return {
        "file": file.name,
        "model_calls": report.calls.total(),
        "stored": report.summary(),
        "problems": " ".join(problems),
    }
