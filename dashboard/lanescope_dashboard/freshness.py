"""Keeps an open page up with the store, or says that there is more."""

import streamlit as st

from lanescope_collector.wording import timestamp
from lanescope_dashboard import data, inputs, state, text

CHECK_SECONDS = 5


def show() -> None:
    """Call this once the page is drawn, when it is known which of its answers are out of date."""
    state.remember("just_drawn", True)
    state.remember("was_empty", data.is_empty())
    _check()


@st.fragment(run_every=CHECK_SECONDS)
def _check() -> None:
    # Only this fragment runs on the timer, so nothing that is being typed or selected is disturbed.
    is_on_timer = not state.remembered("just_drawn")
    state.remember("just_drawn", False)
    if is_on_timer:
        inputs.note_received_values()
    oldest = data.oldest_answer()
    has_changed = is_on_timer and data.has_changed()
    if has_changed and (state.get("live") == "true" or state.remembered("was_empty")):
        # This explains the run, so that an old value in the timer's message is not taken for an edit.
        state.update()
        st.rerun()
    if not oldest and not has_changed:
        return
    with st.container(horizontal=True, vertical_alignment="center", key="freshness"):
        if oldest:
            text.quiet(f"Some figures are as of {timestamp(oldest)}. Newer ones are being computed.")
        else:
            text.quiet("New calls have arrived since this page was drawn.")
        if inputs.button("Refresh", type="tertiary", icon=":material/refresh:"):
            st.rerun()
