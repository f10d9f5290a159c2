"""The policy that `lanescope init --store` writes. It clears ahead of need only where a replay shows a saving."""

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import observed_policy
from lanescope_collector.analysis.whatif.policy_text import from_toml
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.analysis.whatif.trials import SAMPLE_REQUESTS
from lanescope_collector.wording import count, usd

# A smaller saving is within the cache model's own error.
MIN_SAVING_SHARE = 0.01


def first_policy(traffic: Traffic, model: str | None, window: int | None) -> str:
    """Return the policy as TOML, under a comment that says what the replay showed."""
    when_full = observed_policy(traffic, model, window, clear_when="full")
    when_pays = observed_policy(traffic, model, window, clear_when="pays")
    if when_pays == when_full:
        return when_full
    try:
        result = replay(
            traffic.reader,
            from_toml(when_pays),
            traffic.scope,
            baseline=from_toml(when_full),
            sample=SAMPLE_REQUESTS,
        )
    except LanescopeError as error:
        if error.code != "not_replayable":
            raise
        return when_full
    calls = count(result.replayed, "call")
    if result.scaled:
        calls = f"a random {result.replayed:,} of {result.requests:,} calls"
    opening = f"# In a replay of {calls}, clearing old results when it pays"
    saving = result.saving_with_rereads_usd
    share = result.share(saving) or 0
    if share < MIN_SAVING_SHARE:
        return f"{opening} saved under {MIN_SAVING_SHARE:.0%} of the input bill.\n{when_full}"
    return f"{opening} saved {usd(saving)} ({share:.0%}) after rereads.\n{when_pays}"
