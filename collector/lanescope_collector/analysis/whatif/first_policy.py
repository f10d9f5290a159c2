"""The policy that `lanescope init --store` writes. It clears ahead of need only where a replay shows a saving."""

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import observed_policy
from lanescope_collector.analysis.whatif.policy_text import from_toml
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.analysis.whatif.trials import SAMPLE_REQUESTS
from lanescope_collector.wording import count, usd

LEAST_SHARE = 0.01  # A smaller saving is within the cache model's own error.


def first_policy(traffic: Traffic, model: str | None, window: int | None) -> str:
    """As TOML."""
    careful = observed_policy(traffic, model, window, clear_when="full")
    saving = observed_policy(traffic, model, window, clear_when="pays")
    if saving == careful:
        return careful
    try:
        result = replay(
            traffic.reader,
            from_toml(saving),
            traffic.scope,
            baseline=from_toml(careful),
            sample=SAMPLE_REQUESTS,
        )
    except LanescopeError as error:
        if error.code != "not_replayable":
            raise
        return careful
    replayed = f"# In a replay of {count(result.replayed, 'call')}, clearing old results when it pays"
    if result.scaled:
        replayed = f"# By a random {result.replayed:,} of {result.requests:,} calls, clearing old results when it pays"
    share = result.share(result.saving_with_rereads_usd) or 0
    if share < LEAST_SHARE:
        return f"{replayed} saved under {LEAST_SHARE:.0%} of the input bill.\n{careful}"
    return f"{replayed} saved {usd(result.saving_with_rereads_usd)} ({share:.0%}) after rereads.\n{saving}"
