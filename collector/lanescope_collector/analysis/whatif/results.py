"""What a replay reports."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from lanescope_collector.analysis.traffic import from_ns
from lanescope_collector.analysis.whatif.tally import MICROUNITS, Tally, by_lane
from lanescope_collector.wording import count, usd

MAX_COSTLIER_LISTED = 20
# The result mentions dropped history only if the dropped share rises by more than this.
NOTED_SHARE = 0.005
# A conversation counts as more expensive only above this share. Less is within the cache model's rounding.
MIN_COST_RISE = 0.005
UNKNOWNS = (
    "This is a replay, not an observation. It cannot know the answers' quality, how other answers would have changed "
    "later calls, or what thinking a provider would drop after an edit. It has no content, so it runs no preflight."
)


class Coverage(Struct, frozen=True, kw_only=True):
    """How much of the scope a replay covered. Each field becomes the field of `Replay` that has its name."""

    requests: int
    replayed: int
    scaled: bool = False
    uncovered_usd: float = 0
    left_out_releases: list[str] = []


class Replay(Struct, frozen=True, kw_only=True):
    """The result of a replay: figures before and after, and sentences that sum them up."""

    # The requests in the scope.
    requests: int
    # The requests that were replayed. Only those with a record of their candidates or items can be.
    replayed: int
    # True if those were a sample. The counts and dollars below are then estimates for all that could be replayed.
    scaled: bool
    # The input bill of the calls that have no such record.
    uncovered_usd: float
    # Other live releases, whose requests are not in the scope.
    left_out_releases: list[str]
    changed: int
    new_failures: int
    # The requests that failed and would now work.
    mended_failures: int
    # Those of them that had made no call, so that their cost is not known.
    unpriced_mended_failures: int
    # The requests that were recorded under this same policy.
    same_policy: int
    # Those of them that gave the recorded digest again.
    reproduced: int
    # The real bill. `before` is a model of it, unless a baseline policy was given.
    recorded_input_cost_usd: float | None
    saving_usd: float | None
    # The saving if each revisit had cost one more call and a reread.
    saving_with_rereads_usd: float | None
    unpriced_calls: int
    # How many conversations would cost more.
    dearer_conversations: int
    before: dict[str, float | None]
    after: dict[str, float | None]
    lanes: list[dict[str, Any]]
    most_changed: list[dict[str, Any]]
    # The conversations whose cost would rise most.
    dearer: list[dict[str, Any]]
    # For each bucket of time: the mean input, and the running cost.
    timeline: list[dict[str, Any]]
    regret: dict[str, float | None]
    simulated: bool
    unknowns: str = UNKNOWNS

    def share(self, dollars: float | None) -> float | None:
        """Return `dollars` as a share of the modelled bill before the change."""
        bill = self.before["input_cost_usd"]
        if not bill or dollars is None:
            return None
        return dollars / bill

    def warnings(self) -> list[str]:
        """Return a sentence for each kind of harm that the policy would do."""
        over_window = self._rise("over_window")
        truncated = self._rise("truncated_answers")
        lines = []
        if self.new_failures > 0:
            lines.append(f"{count(self.new_failures, 'request')} that worked would fail.")
        if over_window > 0:
            lines.append(
                f"On {count(over_window, 'call')}, the policy's window is larger than the model is known to have."
            )
        if truncated > 0:
            lines.append(f"{count(truncated, 'more answer')} would be cut short.")
        return lines

    def findings(self) -> list[str]:
        """Return the sentences of `outcome`, then those that say how much was replayed."""
        return [*self.outcome(), *self._coverage_sentences()]

    def outcome(self) -> list[str]:
        """Return sentences on what the policy would change.

        The effect on the prompts comes before the cost, since a saving means little without it.
        """
        lines = self._effect_sentences()
        if self.saving_usd is not None:
            lines += self._cost_sentences(self.saving_usd)
        return lines

    def _rise(self, figure: str) -> float:
        return (self.after[figure] or 0) - (self.before[figure] or 0)

    def _effect_sentences(self) -> list[str]:
        lines = []
        if self.mended_failures:
            lines.append(f"{count(self.mended_failures, 'request')} that failed would work.")
        if self.unpriced_mended_failures and self.saving_usd is not None:
            lines.append(
                f"The costs leave out the {self.unpriced_mended_failures:,} of them that had made no call."
            )
        if compactions := self.after["added_compactions"]:
            lines.append(
                f"It takes {count(compactions, 'more compaction')}. Each pauses the agent, and loses detail. "
                "Their cost is included."
            )
        if capped := self.after["capped_results"]:
            lines.append(
                f"It shortens {count(capped, 'tool result')}. The saving is an upper bound, since the agent may ask for the rest."
            )
        dropped_before = self.before["history_drop_rate"] or 0
        dropped_after = self.after["history_drop_rate"] or 0
        if dropped_after > dropped_before + NOTED_SHARE:
            sentence = f"The policy would drop {dropped_after:.0%} of the history's tokens"
            if dropped_before >= NOTED_SHARE:
                sentence += f", up from {dropped_before:.0%}"
            lines.append(f"{sentence}.")
        return lines

    def _coverage_sentences(self) -> list[str]:
        replayed = f"Replayed {self.replayed:,} of {self.requests:,} requests"
        if self.simulated:
            replayed += " (some simulated)"
        if self.scaled:
            replayed += f", in conversations drawn at random. Scaled up, it changes about {self.changed:,}."
        else:
            replayed += f". It changes {self.changed:,} of them."
        lines = [replayed]
        if self.uncovered_usd:
            lines.append(
                f"Calls whose items are not known are left out. Their input cost {usd(self.uncovered_usd)}."
            )
        if releases := ", ".join(self.left_out_releases[:5]):
            lines.append(f"Requests under {releases} are left out, unless a filter names that release.")
        return lines

    def _cost_sentences(self, saving: float) -> list[str]:
        before = self.before["input_cost_usd"]
        after = self.after["input_cost_usd"]
        if usd(before) != usd(after):
            verb = "falls" if saving > 0 else "rises"
            about = "about " if self.scaled else ""
            lines = [
                f"Input cost {verb} from {about}{usd(before)} to {usd(after)} ({self._percent_change(saving)})."
            ]
        else:
            lines = [f"Input cost stays at {usd(after)}."]
        if revisits := self.after["revisits"]:
            net_saving = self.saving_with_rereads_usd or 0
            verb = "falls" if net_saving >= 0 else "rises"
            lines.append(
                f"The agent went back to something cleared {count(revisits, 'time')}. If each takes an extra call "
                f"and a reread, input cost {verb} by {usd(abs(net_saving))} ({self._percent_change(net_saving)})."
            )
        if self.dearer_conversations:
            lines.append(f"{count(self.dearer_conversations, 'conversation')} would cost more.")
        lines.append(self._recorded_bill_sentence())
        return lines

    def _recorded_bill_sentence(self) -> str:
        """Say how close the modelled bill comes to the real one, which shows how far to trust the saving."""
        modelled = self.before["input_cost_usd"]
        recorded = self.recorded_input_cost_usd
        if recorded and modelled:
            text = (
                f"With no change of policy, the model gives {modelled / recorded:.1%} "
                f"of the recorded bill of {usd(recorded)}."
            )
        else:
            text = f"The recorded input bill is {usd(recorded)}."
        if self.unpriced_calls:
            text += f" {count(self.unpriced_calls, 'call')} had no price."
        return text

    def _percent_change(self, saving: float) -> str:
        """Return the change in the bill, such as "−9.7%" for a saving."""
        sign = "−" if saving >= 0 else "+"
        return f"{sign}{abs(self.share(saving) or 0):.1%}"


def build_replay(before: Tally, after: Tally, coverage: Coverage) -> Replay:
    """Return the result of a replay, from the tallies of its two sides."""
    old = before.totals
    new = after.totals
    solved = new["solved"]
    priced = new["priced_calls"]
    costlier = _costlier_conversations(before, after)
    return Replay(
        **asdict(coverage),
        changed=new["changed"],
        new_failures=new["new_failures"],
        mended_failures=new["mended_failures"],
        unpriced_mended_failures=new["mended_without_call"],
        same_policy=new["same_policy"],
        reproduced=new["reproduced"],
        recorded_input_cost_usd=old["recorded_usd"] if priced else None,
        saving_usd=old["usd"] - new["usd"] if priced else None,
        saving_with_rereads_usd=before.cost - after.cost if priced else None,
        unpriced_calls=new["calls"] - priced,
        dearer_conversations=len(costlier),
        before=before.figures(),
        after=after.figures(),
        lanes=list(by_lane(before, after)),
        most_changed=[change.row for change in after.most_changed],
        dearer=costlier[:MAX_COSTLIER_LISTED],
        timeline=_timeline(before, after),
        regret={
            "solved": solved,
            "too_large": new["too_large"],
            "share_with_regret": new["with_regret"] / solved if solved else None,
            "mean_utility": new["regret"] / MICROUNITS / solved if solved else None,
        },
        simulated=bool(new["simulated"]),
    )


def _costlier_conversations(before: Tally, after: Tally) -> list[dict[str, Any]]:
    """Return a row for each conversation that would cost more, with the largest rise first."""
    rows = []
    for (service, conversation), after_usd in after.conversations.items():
        before_usd = before.conversations[service, conversation]
        if after_usd > before_usd * (1 + MIN_COST_RISE):
            rows.append(
                {
                    "service": service,
                    "conversation": conversation,
                    "before_usd": before_usd,
                    "after_usd": after_usd,
                }
            )
    return sorted(rows, key=lambda row: row["before_usd"] - row["after_usd"])


def _timeline(before: Tally, after: Tally) -> list[dict[str, Any]]:
    """Return a row for each bucket of time, with each side's mean input and its cost so far."""
    rows = []
    spent = {"before": 0.0, "after": 0.0}
    for bucket in sorted({bucket for bucket, _ in after.timeline}):
        row: dict[str, Any] = {"time": from_ns(bucket), "calls": after.timeline[bucket, "calls"]}
        for side, timeline in (("before", before.timeline), ("after", after.timeline)):
            spent[side] += timeline[bucket, "usd"]
            row[f"tokens_{side}"] = timeline[bucket, "tokens"] // max(1, timeline[bucket, "calls"])
            row[f"usd_{side}"] = spent[side]
        rows.append(row)
    return rows
