"""Edit a policy, and replay recorded traffic under it."""

import json

import streamlit as st

from lanescope import LanescopeError, Policy
from lanescope_collector import analysis
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.policy_text import from_toml, to_toml
from lanescope_collector.analysis.whatif.results import Replay
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import links, widgets
from lanescope_dashboard.screens.requests import narrowed_by_link

LATEST_REQUESTS = 5000
_FIGURES = {
    "failures": ("Failed allocations", "{:,.0f}"),
    "drop_rate": ("Candidates dropped", "{:.1%}"),
    "starved_rate": ("Requests with a starved lane", "{:.1%}"),
    "utility": ("Utility a request", "{:,.2f}"),
    "selected_tokens": ("Selected tokens a request", "{:,.0f}"),
    "stranded_tokens": ("Stranded tokens a request", "{:,.0f}"),
    "reusable_rate": ("Reusable share of input", "{:.1%}"),
    "token_hit_rate": ("Cache hit rate (estimated)", "{:.1%}"),
    "truncated_answers": ("Recorded answers over the cap", "{:,.0f}"),
    "input_cost_usd": ("Input cost (estimated)", "${:,.2f}"),
}


def show(traffic: Traffic) -> None:
    traffic = narrowed_by_link(traffic)
    widgets.heading("What if", traffic)
    if widgets.needs_allocator(traffic, "what another policy would have done with these same requests"):
        return
    services = sorted(set(traffic.inventory.loc[traffic.inventory["kind"] == "allocation", "service"]))
    left, right = st.columns(2, gap="medium")
    service = left.selectbox("The policy of", services, key="target", bind="query-params")
    scope = traffic.narrowed(services=(service,)).scope
    if (current := latest_policy(traffic.within(scope))) is None:
        st.info("No request in this range has a record of its candidates.")
        return
    key = f"policy/{service}/{st.query_params.get('fix')}"
    with left:
        editor, buttons = st.container(), st.container(horizontal=True)
        run = buttons.button("Replay", type="primary") or "fix" in st.query_params
        if buttons.button("Propose a policy", help="Runs `lanescope tune` on this traffic."):
            with st.spinner("Searching"):
                proposal = analysis.tune(traffic.reader, scope)
            widgets.text(proposal.message)
            st.session_state[key], run = proposal.toml, proposal.improved
        st.session_state.setdefault(key, to_toml(_with_fix(current)))
        text = editor.text_area("Policy (TOML)", key=key, height=440)
    with right:
        policy = from_toml(text)
        with buttons:
            download(policy, text)
        if run or policy != current:
            with st.spinner("Replaying"):
                show_replay(analysis.replay(traffic.reader, policy, scope, latest=LATEST_REQUESTS))
        else:
            st.caption(
                "Change the policy and press Replay. The real allocator runs again on the recorded candidates."
            )


def _with_fix(policy: Policy) -> Policy:
    try:
        return policy.override(dict(json.loads(st.query_params.get("fix", "{}"))))
    except (ValueError, TypeError, RecursionError) as error:
        raise LanescopeError("invalid_policy", f"the fix in this link cannot be applied: {error}") from None


def download(policy: Policy, text: str | None = None) -> None:
    st.download_button("Download the TOML", text or to_toml(policy), "policy.toml")


def show_replay(result: Replay, *, brief: bool = False) -> None:
    st.markdown(
        f"Replayed **{result.replayed:,}** of {result.requests:,} requests: "
        f"{result.changed:,} change, and {result.new_failures:,} newly fail."
    )
    rows = [
        {
            "figure": label,
            **{side: UNKNOWN if value is None else form.format(value) for side, value in sides.items()},
        }
        for name, (label, form) in _FIGURES.items()
        if (sides := {"before": result.before[name], "after": result.after[name]})
    ]
    widgets.table(
        [row for row in rows if not brief or row["before"] != row["after"]],
        empty="The selection stays the same.",
    )
    st.caption(result.unknowns)
    if brief:
        return
    widgets.table(result.lanes, empty="No drops, before or after.")
    st.markdown("**The requests that change most**")
    if (
        row := widgets.table(
            result.most_changed, key="changed", hide=["allocation_id", "trace_id"], drop_empty=True
        )
    ) is not None:
        links.go("request", id=row["allocation_id"])
    if result.regret["solved"]:
        st.caption(
            f"The exact solver did better on {result.regret['share_with_regret']:.0%} "
            f"of {result.regret['solved']} sampled requests."
        )
