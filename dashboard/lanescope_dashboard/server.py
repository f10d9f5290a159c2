"""Serves the Streamlit app behind the origin check and the login."""

import socket
from pathlib import Path

import streamlit as st
from streamlit.web.bootstrap import load_config_options

from lanescope_collector.garbage import reduce_gc_frequency
from lanescope_collector.server.access import Access, SameOriginOnly
from lanescope_collector.server.run import web_server
from lanescope_dashboard.login import Login
from lanescope_dashboard.setup import Setup

MAX_UPLOAD_MB = 200
SETTINGS = {
    "browser.gatherUsageStats": False,
    "client.showErrorLinks": False,
    "global.disableWidgetStateDuplicationWarning": True,  # inputs.py sets every widget from the URL.
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "runner.magicEnabled": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": MAX_UPLOAD_MB,
    "theme.light.primaryColor": "#4F46E5",
    "theme.dark.primaryColor": "#818CF8",
}


def run(setup: Setup, access: Access, listener: socket.socket) -> None:
    """Serve the dashboard on a socket that is already bound, until the process is stopped."""
    setup.publish()
    port = listener.getsockname()[1]
    load_config_options({**SETTINGS, "server.address": access.host, "server.port": port})
    app = st.App(Path(__file__).with_name("app.py"))
    reduce_gc_frequency()
    guarded_app = SameOriginOnly(Login(app, access), access)
    web_server(guarded_app, access).run([listener])
