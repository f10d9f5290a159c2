"""Edit a policy, and replay recorded traffic under it."""

import json
from collections.abc import Callable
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
_CLEARING = {None: "Never", "pays": "When it pays", "full": "When full"}
_AS_RECORDED = "As recorded"


def show(traffic: Traffic) -> None:
    traffic = filters.drilled(traffic) or traffic
    widgets.heading("What if", traffic)
    if traffic.inventory.empty:
        return
    opening = st.container(gap="small")
    left, right = st.columns(2, gap="medium")
    with left:
        service = state.choice(
            "The policy of",
            "target",
            trials.services_by_cost(traffic),
            clears=("conversation", "fix", "propose", "start", "end", "of"),
        )
        traffic = data.traffic(traffic.narrowed(services=(service,)).scope)
        recorded = data.kept(("policy", traffic.scope), lambda: latest_policy(traffic))
        if recorded:
            draft = _Draft(service, policy_text.to_toml(recorded))
        else:
            draft = _Draft(service, data.kept(("draft", traffic.scope), lambda: observed_policy(traffic)))
        controls = st.container()
        st.text_area("Policy (TOML)", height=380, **state.bound("policy", draft.text, draft.keep))
        with st.container(horizontal=True):
            state.button("Replay", partial(state.put, replay="true"), type="primary")
            state.button(
                "Propose a policy",
                partial(state.put, propose="true"),
                help="Runs `lanescope tune` from this policy.",
            )
            state.button("Download the TOML", key="download-editor")
            if draft.is_edited:
                state.button("Start again", partial(draft.keep, None))
    with opening:
        policy = policy_text.from_toml(draft.text)
    with controls:
        _controls(traffic, policy, draft)
    with right:
        conversation = _conversation(traffic)
    if state.get("propose"):
        with left:
            _proposal(traffic, draft)
    if policy == recorded and not (conversation or state.get("replay")):
        with opening:
            text.lead(
                f"This is the policy that {service} ran {widgets.when(traffic)}. Change it to see what would have happened."
            )
        return
    with right, st.spinner("Replaying"):
        result = data.kept(
            (traffic.scope, policy, conversation), lambda: trials.trial(traffic, policy, conversation)
        )
    with opening:
        replays.summary(result)
    with right:
        replays.timeline(result, by_call=bool(conversation))
        replays.figures(result)
    view = {name: state.every(name) for name in ("start", "end", "fix")} | state.drafts(
        "what_if", but="target"
    )
    replays.details(
        result, lambda row: links.target("what_if", target=service, conversation=row["conversation"], **view)
    )


class _Draft:
    """What has been typed for one service. Each service has its own, so none is lost on a switch."""

    def __init__(self, service: str, original: str) -> None:
        self._name = f"policy:{service}"
        self._original = original
        self.is_edited = bool(state.every(self._name))
        self.text = self._read()

    def _read(self) -> str:
        if (typed := state.long_text(self._name)) is not None:
            return typed
        try:
            if fix := dict(json.loads(state.get("fix", "{}"))):
                return policy_text.to_toml(policy_text.from_toml(self._original).override(fix))
        except (ValueError, TypeError, RecursionError, LanescopeError):
            state.unusable("fix", "cannot be applied to this policy, so it is left out")
        return self._original

    def keep(self, toml: str | None) -> None:
        state.put(**{self._name: None if toml is None else state.packed(toml), "propose": None})

    def setter(self, changes: Callable[[Any], dict[str, Any]]) -> Callable[[Any], None]:
        def change(value: Any) -> None:
            with suppress(
                TOMLKitError
            ):  # It was edited at the same moment, and the page says what is wrong with it.
                self.keep(policy_text.edited(self._read(), changes(value)))

        return change


def _controls(traffic: Traffic, policy: Policy, draft: _Draft) -> None:
    clear, left, right = policy.clear, *st.columns(2)
    by_name = {name: when for when, name in _CLEARING.items()}
    set_clearing = draft.setter(
        lambda name: {"clear.when": by_name[name]} if by_name[name] else {"clear": None}
    )
    left.selectbox(
        "Clear old tool results",
        list(_CLEARING.values()),
        **state.bound("clear", _CLEARING[clear.when if clear else None], set_clearing),
    )
    steps = state.bound(
        "steps", (clear or Clear()).keep_steps, draft.setter(lambda steps: {"clear.keep_steps": steps})
    )
    right.number_input("Newest steps left whole", 0, disabled=not clear, **steps)
    rule = traffic.reader.store.models().cache_of(
        None, policy.model or next(iter(traffic.calls["model"].dropna()), None)
    )
    offered = (
        [f"{rule.lifetime_seconds // 60}m", f"{rule.long_lifetime_seconds // 3600}h"]
        if rule.long_lifetime_seconds
        else []
    )
    current = policy.cache_lifetime or _AS_RECORDED
    set_lifetime = draft.setter(lambda name: {"cache_lifetime": None if name == _AS_RECORDED else name})
    left.selectbox(
        "Cache lifetime",
        list(dict.fromkeys([_AS_RECORDED, *offered, current])),
        **state.bound("lifetime", current, set_lifetime),
    )
    output = state.bound(
        "output", policy.reserves.output, draft.setter(lambda tokens: {"reserves.output": tokens})
    )
    right.number_input("Output reserve, in tokens", 0, step=500, **output)
    if clear:
        inputs = state.bound("inputs", clear.tool_inputs, draft.setter(lambda on: {"clear.tool_inputs": on}))
        st.toggle("Clear large arguments too", **inputs)


def _conversation(traffic: Traffic) -> str | None:
    dearest = data.conversation_list(traffic)["conversation"]
    chosen = state.get("conversation", WHOLE_SERVICE)
    st.selectbox(
        "Replay",
        list(dict.fromkeys([WHOLE_SERVICE, *dearest, chosen])),
        accept_new_options=True,
        help="The dearest conversations are listed. Type the id of any other.",
        **state.bound(
            "conversation", chosen, lambda new: state.put(conversation=None if new == WHOLE_SERVICE else new)
        ),
    )
    return None if chosen == WHOLE_SERVICE else chosen


def _proposal(traffic: Traffic, draft: _Draft) -> None:
    observed = not traffic.requests["replayable"].any()
    start = None if observed and not draft.is_edited else draft.text
    try:
        with st.spinner("Searching"):
            proposal = data.kept(
                ("tune", traffic.scope, start),
                lambda: analysis.tune(traffic.reader, traffic.scope, text=start),
            )
    except LanescopeError as error:
        text.problem(error)
        return
    text.text(proposal.message)
    if proposal.choices:
        tables.table(
            [row | {"choice": row["choice"].removesuffix(" (written)")} for row in choice_rows(proposal)]
        )
    elif proposal.improved:
        tables.table([{key: str(value) for key, value in change.items()} for change in proposal.changes])
    offers = {f"Use the {each.name} one": each.toml for each in proposal.choices}
    with st.container(horizontal=True):
        for label, toml in (
            offers or {"Use the proposal": proposal.toml} if proposal.improved or offers else {}
        ).items():
            state.button(label, partial(draft.keep, toml))
    if proposal.context_editing:
        st.caption("The nearest settings for Anthropic's context editing")
        st.code(
            json.dumps({"context_management": proposal.context_editing["context_management"]}),
            "json",
            wrap_lines=True,
        )
