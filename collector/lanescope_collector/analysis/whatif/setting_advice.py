"""Finds which of an agent's own settings would have cut its bill, by replaying each."""

from itertools import product
from typing import Literal
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.from_settings import AgentSettings
from lanescope_collector.analysis.whatif.replay import scale_up, with_own_restart
from lanescope_collector.analysis.whatif.setting_lines import how_to_apply, lines_for
from lanescope_collector.analysis.whatif.source import Source, at_random
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally
from lanescope_collector.wording import count, share, usd

SAMPLED_CALLS = 5000
# Each list runs from what gives up least to what gives up most.
THRESHOLDS = (400_000, 200_000, 150_000, 100_000)
RESULT_CAPS = (5000, 2500)
LIFETIMES = ("5m", "1h")
# A gentler value is preferred if it saves this share of what the boldest does.
ENOUGH_OF_BEST = 0.7
MIN_SAVING_SHARE = 0.05
MIN_SAVING_USD = 0.05
Lever = Literal["compaction", "cache_lifetime", "result_cap"]


class SettingAdvice(Struct, frozen=True, kw_only=True):
    """One setting, and what it would have done if it had been the only change."""

    lever: Lever
    service: str
    settings: AgentSettings
    saving_usd: float
    saving_share: float  # Of the input bill.
    change: str
    gives_up: str
    lines: list[str]
    remedy: str
    replayed: int
    scaled: bool

    def in_words(self) -> str:
        amount = usd(self.saving_usd)
        if self.lever == "result_cap":
            amount = f"at most {amount}"
        elif self.scaled:
            amount = f"about {amount}"
        return f"{self.change} would have saved {amount}, {share(self.saving_share)} of the input cost. {self.gives_up}"


# Several checks and pages ask about the same traffic, and each answer takes a dozen replays.
_known: "WeakKeyDictionary[Traffic, dict[str, list[SettingAdvice]]]" = WeakKeyDictionary()


def agents_in(traffic: Traffic) -> list[str]:
    """Return the traffic's services that are coding agents."""
    return sorted(set(traffic.calls["service"]).intersection(AGENT_TITLES))


def advise(traffic: Traffic, service: str) -> list[SettingAdvice]:
    """Return the settings that would have saved this agent money, the largest saving first."""
    known = _known.setdefault(traffic, {})
    if service not in known:
        found = (
            _Adviser(traffic.narrowed(services=(service,)), service).advise()
            if service in AGENT_TITLES
            else []
        )
        known[service] = sorted(found, key=lambda advice: -advice.saving_usd)
    return known[service]


class _Adviser:
    def __init__(self, traffic: Traffic, service: str) -> None:
        self._traffic = traffic
        self._service = service
        source = Source(traffic)
        # A conversation that a policy fitted is not the agent's own doing.
        self._population = [unit for unit in source.units if not unit.allocations]
        self._units = at_random(self._population, SAMPLED_CALLS)
        self._engine = source.held(
            self._units, ReplaySettings(traffic.reader.store.models()), most_allocations=0
        )
        self._replayed = self._engine.requests
        self._bill_usd = self._run(None).totals["usd"]

    def advise(self) -> list[SettingAdvice]:
        if not self._bill_usd:
            return []
        peak_tokens = self._traffic.calls["peak_input_tokens"].max()
        restart = with_own_restart(AgentSettings(compact_at=THRESHOLDS[0]), self._traffic)
        compactions = [replace(restart, compact_at=tokens) for tokens in THRESHOLDS if tokens < peak_tokens]
        caps = [AgentSettings(max_result_tokens=tokens) for tokens in RESULT_CAPS]
        found = [
            self._choose("compaction", compactions, ENOUGH_OF_BEST),
            self._choose("result_cap", caps, ENOUGH_OF_BEST),
            self._choose("cache_lifetime", self._lifetimes(), enough=1),
        ]
        return [advice for advice in found if advice]

    def _lifetimes(self) -> list[AgentSettings]:
        """Return each choice of lifetimes that the agent offers. Those that treat subagents alike come first."""
        pairs = [(lifetime, lifetime) for lifetime in LIFETIMES]
        if self._service == "claude-code":
            pairs += [(main, sub) for main, sub in product(LIFETIMES, LIFETIMES) if main != sub]
        return [AgentSettings(cache_lifetime=main, subagent_cache_lifetime=sub) for main, sub in pairs]

    def _run(self, settings: AgentSettings | None) -> Tally:
        tally = self._engine.run(settings)
        if len(self._units) < len(self._population):
            scale_up(tally, self._units, self._population)
        return tally

    def _choose(self, lever: Lever, options: list[AgentSettings], enough: float) -> SettingAdvice | None:
        """Return the first option that saves `enough` of what the best one does, if that is worth a change."""
        tallies = {
            settings: self._run(settings) for settings in options if lines_for(self._service, settings)
        }
        savings = {settings: self._bill_usd - tally.totals["usd"] for settings, tally in tallies.items()}
        least_usd = max(
            enough * max(savings.values(), default=0), MIN_SAVING_USD, MIN_SAVING_SHARE * self._bill_usd
        )
        chosen = next((settings for settings in savings if savings[settings] >= least_usd), None)
        if chosen is None:
            return None
        change, gives_up = _describe(lever, chosen, tallies[chosen])
        return SettingAdvice(
            lever=lever,
            service=self._service,
            settings=chosen,
            saving_usd=savings[chosen],
            saving_share=savings[chosen] / self._bill_usd,
            change=change,
            gives_up=gives_up,
            lines=lines_for(self._service, chosen),
            remedy=how_to_apply(self._service, chosen) or "",
            replayed=self._replayed,
            scaled=len(self._units) < len(self._population),
        )


def _describe(lever: Lever, settings: AgentSettings, tally: Tally) -> tuple[str, str]:
    """Return the change as the subject of a sentence, and a sentence on what it gives up."""
    if lever == "compaction":
        compactions = count(tally.totals["added_compactions"], "more compaction")
        return (
            f"Compacting at {settings.compact_at:,} tokens",
            f"That includes the cost of {compactions}, each of which pauses the agent and loses detail.",
        )
    if lever == "result_cap":
        results = count(tally.totals["capped_results"], "result")
        return (
            f"Capping each tool result at {settings.max_result_tokens:,} tokens",
            f"That is an upper bound: it shortens {results}, and the agent may ask for the rest.",
        )
    words = {"5m": "5 minutes", "1h": "1 hour"}
    change = f"Caching for {words[str(settings.cache_lifetime)]}"
    if settings.subagent_cache_lifetime != settings.cache_lifetime:
        change += f", and for {words[str(settings.subagent_cache_lifetime)]} in subagents,"
    if settings.cache_lifetime == "1h":
        return change, "That allows for the higher price of its cache writes, and gives up nothing."
    return change, "Its cache writes cost less, but the first call after a longer pause is slower."
