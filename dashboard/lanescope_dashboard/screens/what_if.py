"""The What if page lets the user edit a policy, and replays recorded traffic under it."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import streamlit as st
from tomlkit.exceptions import TOMLKitError

from lanescope import LanescopeError, Policy
from lanescope.selection.policy import Clear
from lanescope_collector import analysis
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text, trials
from lanescope_collector.analysis.whatif.observed_policy import observed_policy
from lanescope_collector.analysis.whatif.search import choice_rows
from lanescope_dashboard import data, filters, links, replays, state, tables, text, widgets

WHOLE_SERVICE = "The whole service"
# The label for each value of the policy's `clear.when`.
_CLEARING = {None: "Never", "pays": "When it pays", "full": "When full"}
_CLEARING_BY_LABEL = {label: when for when, label in _CLEARING.items()}
_AS_RECORDED = "As recorded"


class _Draft:
    """The policy text that is being edited for one service.

    An edit lives only in the URL, in a parameter for that service, so switching services loses nothing.
    """

    def __init__(self, service: str, original: str) -> None:
        self._parameter = f"policy:{service}"
        self._original = original
        self.is_edited = bool(state.get_all(self._parameter))
        self.text = self._read()

    def _read(self) -> str:
        """Return the edited text, or else the original with the fix from a finding's link applied."""
        typed = state.get_packed(self._parameter)
        if typed is not None:
            return typed
        try:
            fix = dict(json.loads(state.get("fix", "{}")))
            if fix:
                fixed = policy_text.from_toml(self._original).override(fix)
                return policy_text.to_toml(fixed)
        except (ValueError, TypeError, RecursionError, LanescopeError):
            state.warn_unusable("fix", "cannot be applied to this policy, so it is ignored")
        return self._original

    def save(self, toml: str) -> None:
        state.update(**{self._parameter: state.packed(toml)}, propose=None)

    def discard(self) -> None:
        state.update(**{self._parameter: None}, propose=None)

    def set(self, key: str, value: Any) -> None:
        """Change one dotted key of the policy. A value of None removes the key."""
        # The text may have just been edited into invalid TOML. The page then reports that error itself.
        with suppress(TOMLKitError):
            self.save(policy_text.edited(self._read(), {key: value}))


def show(traffic: Traffic) -> None:
    traffic = filters.narrow_to_link(traffic) or traffic
    widgets.heading("What if", traffic)
    if traffic.inventory.empty:
        return
    summary_slot = st.container(gap="small")
    left, right = st.columns(2, gap="medium")
    with left:
        service = state.choice(
            "Service to replay",
            name="target",
            options=trials.services_by_cost(traffic),
            clears=("conversation", "fix", "propose", "start", "end", "of"),
        )
        traffic = data.traffic(traffic.narrowed(services=(service,)).scope)
        recorded = data.cached(("policy", traffic.scope), lambda: latest_policy(traffic))
        if recorded:
            original = policy_text.to_toml(recorded)
        else:
            original = data.cached(("draft", traffic.scope), lambda: observed_policy(traffic))
        draft = _Draft(service, original)
        controls_slot = st.container()
        _editor(draft)
    with summary_slot:
        policy = policy_text.from_toml(draft.text)
    with controls_slot:
        _controls(traffic, policy, draft)
    with right:
        conversation = _choose_conversation(traffic)
    if state.get("propose"):
        with left:
            _proposal(traffic, draft)
    replay_requested = conversation or state.get("replay")
    if policy == recorded and not replay_requested:
        dates = widgets.date_range(traffic)
        with summary_slot:
            text.lead(
                f"This is the policy that {service} ran {dates}. Change it to see what would have happened."
            )
        return
    with right, st.spinner("Replaying"):
        result = data.cached(
            (traffic.scope, policy, conversation), lambda: trials.trial(traffic, policy, conversation)
        )
    with summary_slot:
        replays.summary(result)
    with right:
        replays.timeline(result, by_call=bool(conversation))
        replays.figures(result)
    parameters = {name: state.get_all(name) for name in ("start", "end", "fix")}
    parameters |= state.drafts("what_if", exclude="target")
    replays.details(
        result,
        lambda row: links.target("what_if", target=service, conversation=row["conversation"], **parameters),
    )


def _editor(draft: _Draft) -> None:
    st.text_area("Policy (TOML)", height=380, **state.bind("policy", draft.text, draft.save))
    with st.container(horizontal=True):
        state.button("Replay", partial(state.update, replay="true"), type="primary")
        state.button(
            "Propose a policy",
            partial(state.update, propose="true"),
            help="Runs `lanescope tune` from this policy.",
        )
        # A script in page.html handles this button, so that the download has the text exactly as it is typed.
        state.button("Download the TOML", key="download-editor")
        if draft.is_edited:
            state.button("Discard edits", draft.discard)


def _controls(traffic: Traffic, policy: Policy, draft: _Draft) -> None:
    """Draw a widget for each common setting. A change is written into the draft's text."""

    def set_clearing(label: str) -> None:
        if when := _CLEARING_BY_LABEL[label]:
            draft.set("clear.when", when)
        else:
            draft.set("clear", None)

    def set_lifetime(label: str) -> None:
        draft.set("cache_lifetime", None if label == _AS_RECORDED else label)

    left, right = st.columns(2)
    clear = policy.clear
    clearing = _CLEARING[clear.when if clear else None]
    left.selectbox(
        "Clear old tool results", list(_CLEARING.values()), **state.bind("clear", clearing, set_clearing)
    )
    keep_steps = (clear or Clear()).keep_steps
    right.number_input(
        "Recent steps to keep intact",
        min_value=0,
        disabled=not clear,
        **state.bind("steps", keep_steps, partial(draft.set, "clear.keep_steps")),
    )
    lifetime = policy.cache_lifetime or _AS_RECORDED
    lifetimes = list(dict.fromkeys([_AS_RECORDED, *_offered_lifetimes(traffic, policy), lifetime]))
    left.selectbox("Cache lifetime", lifetimes, **state.bind("lifetime", lifetime, set_lifetime))
    right.number_input(
        "Output reserve, in tokens",
        min_value=0,
        step=500,
        **state.bind("output", policy.reserves.output, partial(draft.set, "reserves.output")),
    )
    if clear:
        binding = state.bind("inputs", clear.tool_inputs, partial(draft.set, "clear.tool_inputs"))
        st.toggle("Clear large arguments too", **binding)


def _offered_lifetimes(traffic: Traffic, policy: Policy) -> list[str]:
    """Return the cache lifetimes that the model's provider offers, if it offers a choice."""
    called_models = traffic.calls["model"].dropna()
    model = policy.model or next(iter(called_models), None)
    rule = traffic.reader.store.models().cache_of(None, model)
    if not rule.long_lifetime_seconds:
        return []
    return [f"{rule.lifetime_seconds // 60}m", f"{rule.long_lifetime_seconds // 3600}h"]


def _choose_conversation(traffic: Traffic) -> str | None:
    """Draw the choice of what to replay, and return the conversation's id, or None for the whole service."""

    def on_change(choice: str) -> None:
        state.update(conversation=None if choice == WHOLE_SERVICE else choice)

    most_expensive = data.conversation_list(traffic)["conversation"]
    chosen = state.get("conversation", WHOLE_SERVICE)
    st.selectbox(
        "Conversation to replay",
        list(dict.fromkeys([WHOLE_SERVICE, *most_expensive, chosen])),
        accept_new_options=True,
        help="The most expensive conversations are listed. For any other, type its id.",
        **state.bind("conversation", chosen, on_change),
    )
    return None if chosen == WHOLE_SERVICE else chosen


def _proposal(traffic: Traffic, draft: _Draft) -> None:
    """Run `tune`, and draw its proposals with a button to adopt each."""
    # Traffic that was only observed has no policy, so `tune` picks its own start unless the user has written one.
    has_policy = traffic.requests["replayable"].any() or draft.is_edited
    start = draft.text if has_policy else None
    try:
        with st.spinner("Searching"):
            proposal = data.cached(
                ("tune", traffic.scope, start),
                lambda: analysis.tune(traffic.reader, traffic.scope, text=start),
            )
    except LanescopeError as error:
        text.problem(error)
        return
    text.text(proposal.message)
    toml_by_label = {}
    if proposal.choices:
        rows = [row | {"choice": row["choice"].removesuffix(" (written)")} for row in choice_rows(proposal)]
        tables.table(rows)
        for choice in proposal.choices:
            toml_by_label[f"Use the {choice.name} policy"] = choice.toml
    elif proposal.improved:
        rows = []
        for change in proposal.changes:
            rows.append({key: str(value) for key, value in change.items()})
        tables.table(rows)
        toml_by_label["Use the proposal"] = proposal.toml
    with st.container(horizontal=True):
        for label, toml in toml_by_label.items():
            state.button(label, partial(draft.save, toml))
    if proposal.context_editing:
        st.caption("The closest equivalent settings for Anthropic's context editing")
        settings = {"context_management": proposal.context_editing["context_management"]}
        st.code(json.dumps(settings), language="json", wrap_lines=True)
