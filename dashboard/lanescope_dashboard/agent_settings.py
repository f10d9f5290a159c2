"""Draws the settings of a coding agent that would have saved money, each with the line to paste."""

from functools import partial

import streamlit as st

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.setting_advice import advise
from lanescope_dashboard import data, text


def show(traffic: Traffic, service: str) -> None:
    st.subheader(f"The settings of {AGENT_TITLES[service]}", anchor=False)
    with st.spinner("Replaying each setting"):
        found = data.cached(("settings", traffic.scope), partial(advise, traffic, service))
    for advice in found:
        with st.container(border=True, gap="xsmall"):
            text.text(advice.in_words())
            text.with_code(advice.remedy)
    if found:
        text.with_code(
            "Each is replayed alone, so the savings do not add up. For other values, or several at once, run "
            "`lanescope replay` with `--compact-at`, `--cache-lifetime` or `--max-result-tokens`."
        )
    else:
        text.text("None would have saved a twentieth of the input cost.")
