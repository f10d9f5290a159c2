"""`rollout`: try a candidate policy on a share of conversations, and see what it did."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import GATE_FAILED, say, show, show_record

if TYPE_CHECKING:
    from lanescope.rollouts.file import RolloutFile
    from lanescope.rollouts.stage import Stage
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.rollouts.status import Status

DEFAULT_FILE = Path("rollout.toml")


def fraction(text: str) -> float:
    """Parse a share such as 0.1 or 10%."""
    number = text.strip()
    value = float(number.removesuffix("%")) / 100 if number.endswith("%") else float(number)
    if not 0 <= value <= 1:
        raise ValueError(f"{text!r} is not a share from 0 to 1, such as 0.1 or 10%.")
    return value


def toml_path(text: str) -> Path:
    if Path(text).suffix.lower() != ".toml":
        raise ValueError(f"{text!r} does not end in .toml.")
    return Path(text)


file_option = click.option(
    "--file", "path", type=toml_path, default=str(DEFAULT_FILE), metavar="FILE", help="The rollout file."
)


@click.group()
def rollout() -> None:
    """Try a policy on a share of conversations, and see what it did.

    These commands edit a small file. `Rollout` in Python, `proxy --rollout` and `run --rollout` follow it.
    """


@rollout.command()
@click.argument("candidate", type=options.INPUT_FILE)
@click.option(
    "--live",
    type=options.INPUT_FILE,
    metavar="POLICY",
    help="The policy for the other conversations. Defaults to the file's. With none, their requests go unchanged.",
)
@click.option("--share", type=fraction, default="0", metavar="SHARE", help="The candidate's first share.")
@file_option
def start(candidate: Path, live: Path | None, share: float, path: Path) -> None:
    """Put the policy CANDIDATE on trial. At a share of 0 it is only in shadow."""
    from lanescope import LanescopeError
    from lanescope.rollouts.file import RolloutFile
    from lanescope_cli.rollout_file import edit, relative_to_file

    def change(old: RolloutFile) -> RolloutFile:
        if old.candidate and old.share:
            message = f"{old.candidate} is still on trial. Run `lanescope rollout stop` or `promote` first."
            raise LanescopeError("invalid_rollout", message)
        new = RolloutFile(
            live=relative_to_file(live, path) if live else old.live,
            candidate=relative_to_file(candidate, path),
            share=share,
        )
        stage = new.stage(path.parent)
        if stage.live and stage.candidate and stage.live.release == stage.candidate.release:
            message = (
                f"both policies have the release {stage.live.release!r}. Give {candidate} a name of its own."
            )
            raise LanescopeError("invalid_rollout", message)
        return new

    say(_describe(edit(path, change, create=True)))
    say(
        f"To follow it, give `lanescope run` or `lanescope proxy` the flag --rollout {shlex.quote(str(path))}."
    )


@rollout.command("set")
@click.option(
    "--share",
    type=fraction,
    required=True,
    metavar="SHARE",
    help="The candidate's share, such as 0.1 or 10%.",
)
@file_option
def set_share(share: float, path: Path) -> None:
    """Change the candidate's share of conversations. Raising it only adds conversations."""
    say(_describe(_set_share(path, share)))


@rollout.command()
@file_option
def promote(path: Path) -> None:
    """Make the candidate the live policy, for all conversations."""
    from lanescope.rollouts.file import RolloutFile
    from lanescope_cli.rollout_file import edit

    say(_describe(edit(path, lambda old: RolloutFile(live=_candidate_of(old, path)))))


@rollout.command()
@file_option
def stop(path: Path) -> None:
    """Withdraw the candidate, so that all conversations get the live policy."""
    from lanescope.rollouts.file import RolloutFile
    from lanescope_cli.rollout_file import edit

    def change(old: RolloutFile) -> RolloutFile:
        _candidate_of(old, path)
        return RolloutFile(live=old.live)

    say(_describe(edit(path, change)))


@rollout.command()
@file_option
@click.option("--stop-on-harm", is_flag=True, help="On clear harm, also set the share to 0.")
@click.option(
    "--margin",
    type=fraction,
    default="0.2",
    metavar="SHARE",
    help="The harm to rule out in calls, cost and scores, as a share of the live arm's figure.",
)
@options.output()
@options.scope
@options.reader
def status(
    reader: "Reader", scope: "Scope", path: Path, stop_on_harm: bool, margin: float, form: str
) -> None:
    """Say what the policies saved, and whether the candidate does harm.

    It exits with status 3 on clear harm. You can run it as often as you like: its intervals allow for that.
    """
    from msgspec.structs import asdict, replace

    from lanescope.rollouts.file import RolloutFile
    from lanescope_collector.analysis.rollouts import status as standing

    stage = RolloutFile.load(path).stage(path.parent)
    if stage.candidate is None:
        _print_without_candidate(reader, scope, stage, form)
        return
    trial = standing.trial_of(stage)
    found = standing.status(reader, trial, scope, margin=margin)
    for other in standing.trials(reader, scope):
        if other.candidate_release == trial.candidate_release and other.rollout_id != trial.rollout_id:
            note = (
                f"The release {trial.candidate_release} was also on trial as a different policy, or against another. "
                "Those conversations are left out."
            )
            found = replace(found, notes=[*found.notes, note])
            break
    if form == "json":
        show_record(found)
    elif form == "csv":
        show(map(asdict, found.guards), form)
    else:
        _print_status(found, path)
    if found.verdict == "harm":
        if stop_on_harm:
            say(_describe(_set_share(path, 0, only_for=stage)), err=form != "table")
        sys.exit(GATE_FAILED)


def _print_status(found: "Status", path: Path) -> None:
    from lanescope_collector.analysis.rollouts.status import guard_rows

    say(found.trial.in_words())
    for saving in found.savings:
        say(saving.in_words())
    if found.guards:
        say(f"\n{found.conversations_in_words()}")
        show(guard_rows(found), "table")
    say(f"\n{found.message}")
    for note in found.notes:
        say(note)
    if found.next_step:
        file_flag = "" if path == DEFAULT_FILE else f" --file {shlex.quote(str(path))}"
        say(f"Next: {found.next_step}{file_flag}")


def _print_without_candidate(reader: "Reader", scope: "Scope", stage: "Stage", form: str) -> None:
    from msgspec.structs import asdict

    from lanescope_collector import analysis

    live_sha256 = stage.live.source_sha256 if stage.live else None
    savings = [
        saving
        for saving in analysis.savings(reader, scope)
        if saving.source_sha256 == live_sha256 and not saving.shadow
    ]
    if form == "json":
        show_record({"trial": None, "verdict": None, "savings": list(map(asdict, savings))})
    elif form == "csv":
        show(map(asdict, savings), form)
    else:
        say(_describe(stage))
        for saving in savings:
            say(saving.in_words())


def _set_share(path: Path, share: float, only_for: "Stage | None" = None) -> "Stage":
    """Set the share. With `only_for`, a file that has moved on to other policies is left as it is."""
    from msgspec.structs import replace

    from lanescope_cli.rollout_file import edit

    def change(old: "RolloutFile") -> "RolloutFile":
        if only_for and old.stage(path.parent).rollout_id != only_for.rollout_id:
            return old
        return replace(old, candidate=_candidate_of(old, path), share=share)

    return edit(path, change)


def _candidate_of(file: "RolloutFile", path: Path) -> str:
    from lanescope import LanescopeError

    if file.candidate is None:
        message = f"{path} has no candidate. Name one with `lanescope rollout start CANDIDATE`."
        raise LanescopeError("invalid_rollout", message)
    return file.candidate


def _describe(stage: "Stage") -> str:
    from lanescope_collector.analysis.rollouts.status import trial_of

    if stage.candidate:
        return trial_of(stage).in_words()
    if stage.live:
        return f"{stage.live.release} is live for all conversations, and there is no candidate."
    return "There is no policy, so requests go unchanged."


COMMANDS = (rollout,)
