"""The Add data page shows how to send traffic to the store, and accepts uploads of logs and traces."""

import io
import shlex
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import streamlit as st
from msgspec import Struct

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

_IMPORTS = ThreadPoolExecutor(1)
_STARTING_IMPORT = threading.Lock()
_APPLICATION = """\
# First: lanescope init --model gpt-5-mini
{imports}from openai import OpenAI

from lanescope import Budgeter, Policy, export_to_collector

export_to_collector("{collector}", service="my-app"{token})
budgeter = Budgeter(Policy.load("policy.toml"))

client = budgeter.wrap(OpenAI())
client.chat.completions.create(model="gpt-5-mini", messages=[{{"role": "user", "content": "Say hello."}}])
"""


class _Upload(Struct, frozen=True):
    """What came of importing one file."""

    file_name: str
    model_calls: int
    is_known: bool  # The store already had all of it.
    summary: str
    problems: str


def show(traffic: Traffic) -> None:
    st.header("Add data", anchor=False)
    summary_slot = st.container()
    setup = Setup.current()
    _snippets(setup)
    with st.form("upload", border=False):
        st.markdown("**From files**")
        label = (
            "Upload agents' logs, or traces in OTLP, Jaeger, Tempo or console format. "
            "Files may be compressed with gzip or zstd. No prompt text is stored."
        )
        st.file_uploader(label, accept_multiple_files=True, key=state.widget_key(_uploader_name()))
        st.form_submit_button("Add to the store", on_click=_start_import, args=(traffic.reader.store, setup))
    if imports := list(_imports().values()):
        with st.spinner("Reading"):
            uploads = imports[-1].result()
        data.refresh()
        _report(uploads)
    with summary_slot:
        _summary()


def _start_import(store: Store, setup: Setup) -> None:
    """Import the chosen files on a thread, where a second click, which restarts the script, cannot cut it short."""
    state.update()
    # Streamlit can end this callback at any use of the session, so there is none once the import has started.
    imports = _imports()
    uploader = _uploader_name()
    files = state.widget_value(uploader)
    # Each click of a double click runs on a thread of its own, and both can get this far.
    with _STARTING_IMPORT:
        if files and uploader not in imports:
            contents = [(file.name, file.getvalue()) for file in files]
            imports[uploader] = _IMPORTS.submit(_import_files, store, setup, contents)


def _imports() -> dict[str, Future[list[_Upload]]]:
    """Return the imports that were started in this visit to the page, by the name of their uploader."""
    return state.remembered_or_new(state.visit_key("imports"), {})


def _uploader_name() -> str:
    """Return a name that changes once an import has started, which empties the uploader.

    A form that cleared itself would drop the files before the second click of a double click, which may be the only
    one that runs.
    """
    return state.visit_key(f"files-{len(_imports())}")


def _summary() -> None:
    if data.is_empty():
        text.lead(
            "The store is empty. Send it traffic in one of these ways, or run lanescope demo to look at samples."
        )
        return
    inventory = data.inventory()
    spans = count(inventory["spans"].sum(), "span")
    services = count(inventory["service"].nunique(), "service")
    text.lead(f"The store holds {spans} from {services}.")


def _report(uploads: list[_Upload]) -> None:
    calls = count(sum(upload.model_calls for upload in uploads if not upload.is_known), "model call")
    message = f"Found {calls} in {count(len(uploads), 'file')}."
    if known := sum(upload.is_known for upload in uploads):
        message += f" That leaves out {count(known, 'file')} that the store already had."
    if all(upload.model_calls and not upload.problems for upload in uploads):
        st.success(message)
    else:
        st.warning(f"{message} Some files had problems or no model calls.")
    for upload in uploads:
        calls = count(upload.model_calls, "model call")
        text.text(f"{upload.file_name}: {calls}. {upload.summary} {upload.problems}")
    links.link("overview", "Go to the overview", "arrow_forward")


def _snippets(setup: Setup) -> None:
    """Draw the commands and code that send traffic to this store."""
    store = shlex.quote(setup.store)
    collector = setup.collector or "http://127.0.0.1:4318"
    # A client cannot connect to a wildcard address, so the snippets use the loopback address.
    collector = collector.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    exports = [
        f"export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={collector}/v1/traces",
        "export OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf",
    ]
    imports = ""
    token_argument = ""
    if setup.needs_token:
        exports.append('export OTEL_EXPORTER_OTLP_TRACES_HEADERS="Authorization=Bearer%20$LANESCOPE_TOKEN"')
        imports = "import os\n\n"
        token_argument = ', token=os.environ["LANESCOPE_TOKEN"]'

    st.markdown(f"**From the logs of {agents_in_words()}**")
    st.code(f"lanescope ingest --store {store} ~/.claude/projects", language="bash")
    st.markdown("**From any program that calls OpenAI or Anthropic**")
    st.code(f"lanescope run --store {store} -- python my_agent.py", language="bash")
    st.markdown("**From the OpenTelemetry instrumentation that you already have**")
    st.code("\n".join(exports), language="bash")
    st.markdown("**From an application that uses the allocator**")
    st.code(
        _APPLICATION.format(collector=collector, imports=imports, token=token_argument), language="python"
    )
    if setup.needs_token:
        st.caption("Set `LANESCOPE_TOKEN` to the token that `serve` was given.")
    if not setup.collector:
        st.caption(
            "This dashboard has no collector, so the examples use the default address of `lanescope serve`."
        )


def _import_files(store: Store, setup: Setup, contents: list[tuple[str, bytes]]) -> list[_Upload]:
    uploads = [_import_file(store, setup, name, content) for name, content in contents]
    derive_all(store)
    return uploads


def _import_file(store: Store, setup: Setup, name: str, content: bytes) -> _Upload:
    importer = Importer(store, setup.intake)
    importer.add_stream(io.BytesIO(content), name)
    report = importer.finish()
    Deriver(store).catch_up()
    importer.correct_call_count(DuckDbReader(store, partial=True))
    problems = [*report.problems, *report.notices]
    if report.without_spans:
        problems.append("The file has no spans.")
    return _Upload(
        file_name=name,
        model_calls=report.calls.total(),
        is_known=not report.stored and bool(report.duplicates),
        summary=report.summary(),
        problems=" ".join(problems),
    )
