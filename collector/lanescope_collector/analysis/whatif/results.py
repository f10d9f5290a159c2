"""What a replay reports."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from lanescope_collector.analysis.traffic import from_ns
from lanescope_collector.analysis.whatif.tally import Tally, by_lane
from lanescope_collector.wording import count, usd

MOST_DEARER = 20
NOTED_SHARE = 0.005  # Of the history, for its loss to lead the result.
DEARER_BY = 0.005  # A smaller share is within the model's rounding.
UNKNOWNS = (
    "This is a replay, not an observation. It cannot know the answers' quality, how other answers would have changed "
    "later calls, or what thinking a provider would drop after an edit. It has no content, so it runs no preflight."
)


class Coverage(Struct, frozen=True, kw_only=True):
    """These are Replay's fields of the same names."""

    requests: int
    replayed: int
    scaled: bool = False
    uncovered_usd: float = 0
    left_out_releases: list[str] = []


class Replay(Struct, frozen=True, kw_only=True):
    requests: int  # In the scope.
    replayed: int  # Those with a record of their candidates or items.
    scaled: bool  # Those were a sample, and the counts and dollars below are estimates for all that could be replayed.
    uncovered_usd: float  # The input bill of the calls that have no such record.
    left_out_releases: list[str]  # Other live releases, whose requests are not in the scope.
    changed: int
    new_failures: int
    mended_failures: int
    unpriced_mended_failures: int  # Those that had made no call, so that their cost is not known.
    same_policy: int  # Requests for which this is the recorded policy,
    reproduced: int  # and how many of those gave the recorded digest.
    recorded_input_cost_usd: float | None  # What `before` models, unless it is under another policy.
    saving_usd: float | None
    saving_with_rereads_usd: float | None  # If each revisit had cost one more call and a reread.
    unpriced_calls: int
    dearer_conversations: int
    before: dict[str, float | None]
    after: dict[str, float | None]
    lanes: list[dict[str, Any]]
    most_changed: list[dict[str, Any]]
    dearer: list[dict[str, Any]]  # Those that would get dearer by most.
    timeline: list[dict[str, Any]]  # The mean input, and the running cost.
    regret: dict[str, float | None]
    simulated: bool
    unknowns: str = UNKNOWNS

    def share(self, dollars: float | None) -> float | None:
        """Of the modelled bill before."""
        bill = self.before["input_cost_usd"]
        return dollars / bill if bill and dollars is not None else None

    def warnings(self) -> list[str]:
        over, cut = (
            (self.after[name] or 0) - (self.before[name] or 0)
            for name in ("over_window", "truncated_answers")
        )
        said = {
            f"{count(self.new_failures, 'request')} that worked would fail.": self.new_failures,
            f"On {count(over, 'call')}, the policy's window is larger than the model is known to have.": over,
            f"{count(cut, 'more answer')} would be cut short.": cut,
        }
        return [sentence for sentence, number in said.items() if number > 0]

    def findings(self) -> list[str]:
        return [*self.outcome(), *self._coverage()]

    def outcome(self) -> list[str]:
        """What the model would see comes first, since a saving means little without that."""
        money = [] if self.saving_usd is None else self._money(self.saving_usd)
        return [*self._effects(), *money]

    def _effects(self) -> list[str]:
        lines = []
        if self.mended_failures:
            lines.append(f"{count(self.mended_failures, 'request')} that failed would work.")
        if self.unpriced_mended_failures and self.saving_usd is not None:
            lines.append(
                f"The dollars leave out the {self.unpriced_mended_failures:,} of them that had made no call."
            )
        was = self.before["history_drop_rate"] or 0
        now = self.after["history_drop_rate"] or 0
        if now > was + NOTED_SHARE:
            earlier = f", and not {was:.0%}" if was >= NOTED_SHARE else ""
            lines.append(f"The policy would drop {now:.0%} of the history's tokens{earlier}.")
        return lines

    def _coverage(self) -> list[str]:
        replayed = f"Replayed {self.replayed:,} of {self.requests:,} requests"
        if self.simulated:
            replayed += " (some simulated)"
        if self.scaled:
            lines = [
                f"{replayed}, in conversations drawn at random, and scaled up: about {self.changed:,} change."
            ]
        else:
            lines = [f"{replayed}: {self.changed:,} change."]
        if self.uncovered_usd:
            lines.append(f"Calls whose items are not known cost {usd(self.uncovered_usd)} more.")
        if releases := ", ".join(self.left_out_releases[:5]):
            lines.append(f"Requests under {releases} are left out, unless a filter names that release.")
        return lines

    def _money(self, saving: float) -> list[str]:
        before = self.before["input_cost_usd"]
        after = self.after["input_cost_usd"]
        lines = [
            f"Input would cost {'about ' * self.scaled}{usd(after)} and not {usd(before)}: {self._in_words(saving)}."
        ]
        if not saving:
            lines = [f"Input would cost the same, {usd(after)}."]
        if revisits := self.after["revisits"]:
            lines.append(
                f"The agent went back to something cleared {count(revisits, 'time')}. If each had cost a call "
                f"and a reread, it is {self._in_words(self.saving_with_rereads_usd or 0)}."
            )
        if self.dearer_conversations:
            lines.append(f"{count(self.dearer_conversations, 'conversation')} would get dearer.")
        recorded = f"The recorded input bill is {usd(self.recorded_input_cost_usd)}"
        if self.recorded_input_cost_usd and before:
            recorded += f", and the figure before is {before / self.recorded_input_cost_usd:.1%} of it"
        return [
            *lines,
            recorded
            + "."
            + f" {count(self.unpriced_calls, 'call')} had no price." * bool(self.unpriced_calls),
        ]

    def _in_words(self, saving: float) -> str:
        return f"{usd(abs(saving))} ({abs(self.share(saving) or 0):.1%}) {'less' if saving >= 0 else 'more'}"


def result(before: Tally, after: Tally, coverage: Coverage) -> Replay:
    was = before.totals
    now = after.totals
    solved = now["solved"]
    priced = now["priced_calls"]
    dearer = [
        {
            "service": key[0],
            "conversation": key[1],
            "before_usd": before.conversations[key],
            "after_usd": cost,
        }
        for key, cost in after.conversations.items()
        if cost > before.conversations[key] * (1 + DEARER_BY)
    ]
    return Replay(
        **asdict(coverage),
        changed=now["changed"],
        new_failures=now["new_failures"],
        mended_failures=now["mended_failures"],
        unpriced_mended_failures=now["mended_without_call"],
        same_policy=now["same_policy"],
        reproduced=now["reproduced"],
        recorded_input_cost_usd=was["recorded_usd"] if priced else None,
        saving_usd=was["usd"] - now["usd"] if priced else None,
        saving_with_rereads_usd=before.cost - after.cost if priced else None,
        unpriced_calls=now["calls"] - priced,
        dearer_conversations=len(dearer),
        before=before.figures(),
        after=after.figures(),
        lanes=list(by_lane(before, after)),
        most_changed=[change.row for change in after.most_changed],
        dearer=sorted(dearer, key=lambda row: row["before_usd"] - row["after_usd"])[:MOST_DEARER],
        timeline=_timeline(before, after),
        regret={
            "solved": solved,
            "too_large": now["too_large"],
            "share_with_regret": now["with_regret"] / solved if solved else None,
            "mean_utility": now["regret"] / 1e6 / solved if solved else None,
        },
        simulated=bool(now["simulated"]),
    )


def _timeline(before: Tally, after: Tally) -> list[dict[str, Any]]:
    rows = []
    spent = {"before": 0.0, "after": 0.0}
    for bucket in sorted({bucket for bucket, _ in after.timeline}):
        row: dict[str, Any] = {"time": from_ns(bucket), "calls": after.timeline[bucket, "calls"]}
        for side, line in (("before", before.timeline), ("after", after.timeline)):
            spent[side] += line[bucket, "usd"]
            row |= {
                f"tokens_{side}": line[bucket, "tokens"] // max(1, line[bucket, "calls"]),
                f"usd_{side}": spent[side],
            }
        rows.append(row)
    return rows
