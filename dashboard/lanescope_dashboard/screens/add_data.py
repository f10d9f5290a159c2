"""How to send traffic here, and an upload for trace files."""

import streamlit as st

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.ingest.importer import Importer
from lanescope_dashboard import data, links, widgets

_APPLICATION = """\
from lanescope import Budgeter, Policy, export_to_collector

export_to_collector("http://127.0.0.1:4318", service="my-app")
budgeter = Budgeter(Policy.load("policy.toml"))  # lanescope init --model NAME writes one

context = budgeter.fit(messages)
with context.call(provider="openai", model=model) as call:
    response = call.record(client.chat.completions.create(model=model, **context.openai_chat()))
"""


def show(traffic: Traffic) -> None:
    st.header("Add data", anchor=False)
    if data.is_empty():
        st.info(
            "The store is empty. Send it traces in one of these ways, or run `lanescope demo` to look at samples."
        )
    st.markdown("**From the logs of Claude Code, Codex or pi**")
    st.code("lanescope watch", language="bash")
    st.markdown("**From your application**")
    st.code(_APPLICATION, language="python")
    st.markdown("**From the OpenTelemetry instrumentation that you already have**")
    st.code("export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:4318/v1/traces", language="bash")
    st.caption("These use the default address. `lanescope serve` prints its own when it starts.")
    with st.form("upload", clear_on_submit=True, border=False):
        st.markdown("**From files**")
        label = "Agents' logs, OTLP, Jaeger, Tempo or console output; plain, gzip or zstd. No text is stored."
        files = st.file_uploader(label, accept_multiple_files=True)
        submitted = st.form_submit_button("Add to the store")
    if submitted and files:
        importer = Importer(traffic.reader.store)
        with st.spinner("Reading"):
            for file in files:
                importer.add_stream(file, file.name)
            report = importer.finish()
            Deriver(traffic.reader.store).catch_up()
        data.refresh()
        (st.warning if report.rejected or not (report.stored or report.duplicates) else st.success)(
            report.summary()
        )
        widgets.text("\n".join([*report.by_kind(), *report.problems, *report.notices]))
        links.link("overview", "Go to the overview", "arrow_forward")
