"""The What if page lets the user edit a policy, and replays recorded traffic under it."""

import json
import shlex
from contextlib import suppress
from functools import partial
from typing import Any

import streamlit as st
import tomlkit
from tomlkit.exceptions import TOMLKitError

from lanescope import LanescopeError, Policy
from lanescope.selection.policy import Clear
from lanescope_collector import analysis
from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text, trials
from lanescope_collector.analysis.whatif.observed_policy import observed_policy
from lanescope_collector.analysis.whatif.search import choice_rows
from lanescope_dashboard import (
    agent_settings,
    data,
    filters,
    inputs,
    links,
    replays,
    state,
    tables,
    text,
    widgets,
)
from lanescope_dashboard.setup import Setup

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
        """Return the edited text or else the original, with the fix from a finding's link applied."""
        typed = state.get_packed(self._parameter)
        toml = self._original if typed is None else typed
        try:
            if fix := dict(json.loads(state.get("fix", "{}"))):
                return self._renamed(policy_text.to_toml(policy_text.from_toml(toml).override(fix)))
        except (ValueError, TypeError, RecursionError, LanescopeError):
            state.warn_unusable("fix", "cannot be applied to this policy, so it is ignored")
        return toml

    def _renamed(self, toml: str) -> str:
        """Return the text with a release name of its own, if it is another policy under the original's name."""
        original = policy_text.from_toml(self._original)
        with suppress(LanescopeError):
            policy = policy_text.from_toml(toml)
            if policy != original and policy.release == original.release:
                return policy_text.edited(toml, {"release": policy_text.suffixed_release(original, "edited")})
        return toml

    def save(self, toml: str) -> None:
        state.update(**{self._parameter: state.packed(self._renamed(toml))}, propose=None, fix=None)

    def discard(self) -> None:
        state.update(**{self._parameter: None}, propose=None, fix=None)

    def set_clearing(self, when: str | None) -> None:
        """Switch clearing on or off. Its other settings are put aside while it is off."""
        kept_name = f"clear:{self._parameter}"
        with suppress(TOMLKitError):
            present = tomlkit.parse(self._read()).unwrap().get("clear")
            if when is None:
                state.remember(kept_name, present)
                self.set("clear", None)
            elif present is None:
                self.set("clear", {**(state.remembered(kept_name) or {}), "when": when})
            else:
                self.set("clear.when", when)

    def set(self, key: str, value: Any) -> None:
        """Change one dotted key of the policy. A value of None removes the key."""
        # The text may have just been edited into invalid TOML. The page then reports that error itself.
        with suppress(TOMLKitError):
            self.save(policy_text.edited(self._read(), {key: value}))


def show(traffic: Traffic) -> None:
    traffic = filters.narrow_to_link(traffic) or traffic
    widgets.heading("What if", traffic)
    if traffic.dates is None:
        text.lead(widgets.EMPTY)
        return
    service = inputs.choice(
        "Service to replay",
        name="target",
        options=trials.services_by_cost(traffic),
        clears=("conversation", "fix", "propose", "start", "end", "of"),
        width=360,
    )
    traffic = data.traffic(traffic.narrowed(services=(service,)).scope)
    if service in AGENT_TITLES:
        agent_settings.show(traffic, service)
        st.subheader("A policy, through the proxy", anchor=False)
    _policy_trial(traffic, service)


def _policy_trial(traffic: Traffic, service: str) -> None:
    summary_slot = st.container(gap="small")
    left, right = st.columns(2, gap="medium")
    with left:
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
        conversation_flags = ["--conversation", conversation] if conversation else []
        _command(["replay", "policy.toml", *conversation_flags], traffic)
    parameters = {name: state.get_all(name) for name in ("start", "end", "fix")}
    parameters |= state.drafts("what_if", exclude="target")
    replays.details(
        result,
        lambda row: links.target("what_if", target=service, conversation=row["conversation"], **parameters),
    )


def _editor(draft: _Draft) -> None:
    st.text_area("Policy (TOML)", height=380, **inputs.bind("policy", draft.text, draft.save))
    with st.container(horizontal=True):
        inputs.button("Replay", partial(state.update, replay="true"), type="primary")
        inputs.button(
            "Propose a policy",
            partial(state.update, propose="true"),
            help="Runs `lanescope tune` from what was recorded, and not from your edits.",
        )
        links.download("Download the TOML", "policy.toml", lambda: draft.text)
        if draft.is_edited:
            inputs.button("Discard edits", draft.discard)


def _controls(traffic: Traffic, policy: Policy, draft: _Draft) -> None:
    """Draw a widget for each common setting. A change is written into the draft's text."""

    def set_clearing(label: str) -> None:
        draft.set_clearing(_CLEARING_BY_LABEL[label])

    def set_lifetime(label: str) -> None:
        draft.set("cache_lifetime", None if label == _AS_RECORDED else label)

    left, right = st.columns(2)
    clear = policy.clear
    clearing = _CLEARING[clear.when if clear else None]
    left.selectbox(
        "Clear old tool results",
        **inputs.bind_selectbox("clear", list(_CLEARING.values()), clearing, set_clearing),
    )
    keep_steps = (clear or Clear()).keep_steps
    right.number_input(
        "Recent steps to keep intact",
        min_value=0,
        disabled=not clear,
        **inputs.bind("steps", keep_steps, partial(draft.set, "clear.keep_steps")),
    )
    lifetime = policy.cache_lifetime or _AS_RECORDED
    lifetimes = [_AS_RECORDED, *_offered_lifetimes(traffic, policy)]
    left.selectbox("Cache lifetime", **inputs.bind_selectbox("lifetime", lifetimes, lifetime, set_lifetime))
    right.number_input(
        "Output reserve, in tokens",
        min_value=0,
        step=500,
        **inputs.bind("output", policy.reserves.output, partial(draft.set, "reserves.output")),
    )
    if clear:
        binding = inputs.bind("inputs", clear.tool_inputs, partial(draft.set, "clear.tool_inputs"))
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
        accept_new_options=True,
        help="The most expensive conversations are listed. For any other, type its id.",
        **inputs.bind_selectbox("conversation", [WHOLE_SERVICE, *most_expensive], chosen, on_change),
    )
    return None if chosen == WHOLE_SERVICE else chosen


def _command(words: list[str], traffic: Traffic) -> None:
    """Draw the command that gives the same figures."""
    scope = traffic.scope
    filters_by_flag = {
        "--since": [scope.since.isoformat()] if scope.since else [],
        "--until": [scope.until.isoformat()] if scope.until else [],
        "--service": scope.services,
        "--release": scope.releases,
        "--model": scope.models,
        "--tenant": scope.tenants,
        "--task": scope.tasks,
    }
    flags = [word for flag, values in filters_by_flag.items() for value in values for word in (flag, value)]
    if scope.shadow:
        flags.append("--shadow")
    command = ["lanescope", *words, "--store", Setup.current().store, *flags]
    st.code(shlex.join(command), language=None, wrap_lines=True)


def _proposal(traffic: Traffic, draft: _Draft) -> None:
    """Run `tune`, and draw its proposals with a button to adopt each.

    It always starts from what was recorded, so that every saving on the page has the same baseline.
    """
    try:
        with st.spinner("Searching"):
            proposal = data.cached(
                ("tune", traffic.scope), partial(analysis.tune, traffic.reader, traffic.scope)
            )
    except LanescopeError as error:
        text.problem(error)
        return
    text.with_code(proposal.message)
    if proposal.choices:
        text.quiet(
            "These savings are on the later traffic, held out from the search. The replay on this page is of all of it."
        )
    _command(["tune"], traffic)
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
            inputs.button(label, partial(draft.save, toml))
    if proposal.context_editing:
        st.caption("The closest equivalent settings for Anthropic's context editing")
        settings = {"context_management": proposal.context_editing["context_management"]}
        st.code(json.dumps(settings), language="json", wrap_lines=True)
