"""Works out the answers that analysis/prepared.py keeps: those that the pages open with, before any filter."""

from contextlib import suppress

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import conversations, costs, prepared
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text, trials
from lanescope_collector.analysis.whatif.needs import observed_policy
from lanescope_collector.store.reader import Reader

MAX_FIXES, MAX_SERVICES = 6, 2  # Any others are replayed when their page is opened.


def prepare_answers(reader: Reader) -> None:
    traffic = Traffic(reader, prepared=(preparing := prepared.Preparing(reader)))
    costs.dearest_items(traffic)
    conversations.listed(traffic)
    for finding in [each for each in examine(traffic) if each.fix][:MAX_FIXES]:
        with suppress(LanescopeError):  # Its page says why it cannot be replayed.
            trials.tested_fix(trials.affected(traffic, finding), finding)
    for service in trials.dearest_first(traffic)[:MAX_SERVICES]:
        conversations.listed(own := traffic.narrowed(services=(service,)))
        with suppress(LanescopeError):
            if not latest_policy(own):
                trials.trial(own, policy_text.from_toml(observed_policy(own)))
    with reader.store.reaching():
        preparing.save()
