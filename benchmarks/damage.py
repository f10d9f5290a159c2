"""Damages a random file of a store in a random way, and repairs it: python -m benchmarks.damage [TRIALS]"""

import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from lanescope import LanescopeError
from lanescope_collector import connect
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.store import datafiles, health
from lanescope_collector.store.repair import repair
from tests.claude import Claude, asking, history
from tests.traces import Filled

SPANS = "SELECT trace_id, span_id, start_ns, input_tokens, model FROM _spans ORDER BY ALL"
FIGURES = (
    SPANS,
    "SELECT count(*), sum(input_tokens), round(sum(cost_usd), 6), sum(unseen_tokens) FROM calls",
    "SELECT count(*), sum(sent_tokens) FROM items",
    "SELECT count(*), sum(reusable_tokens) FROM cache_reuse",
)


def make(path: Path) -> None:
    """With merged files, their sources, a checkpoint, and commits after it."""
    filled = Filled(path)
    claude = Claude()
    for number in range(48):
        claude.send(asking(history(number % 12, task=f"Task {number // 12}.", size=200)), 10 * number)
    for start in range(0, 48, 2):
        filled.send(*claude.spans[start : start + 2])


def damage(path: Path, rng: random.Random) -> tuple[Path, str]:
    """Spans, logs and the other files are each as likely, however many of each there are."""
    files = sorted(
        each
        for each in path.rglob("*")
        if each.is_file() and each.stat().st_size and not each.name.startswith(".")
    )
    live = [
        path / name for table in ("spans", "nodes") for name in (path / f"{table}.files").read_text().split()
    ]
    logs = [
        each for each in files if each.parent.name == "_delta_log" and each.parts[-3] in ("spans", "nodes")
    ]
    latest = [each for each in logs if not each.name[:20].isdecimal() or int(each.name[:20]) >= 19]
    file = rng.choice(rng.choice([live, latest, files]))
    data = bytearray(file.read_bytes())
    how = rng.choice(["flip", "flip", "truncate", "empty", "delete", "overwrite", "append"])
    place = rng.randrange(len(data))
    if how == "flip":
        data[place] ^= 1 << rng.randrange(8)
    elif how == "overwrite":
        data[place : place + 512] = rng.randbytes(len(data[place : place + 512]))
    else:
        data = {"truncate": data[:place], "append": data + rng.randbytes(9)}.get(how, bytearray())
    file.unlink() if how == "delete" else file.write_bytes(data)
    return file, how


def answers(path: Path) -> list[Any]:
    reader = connect(path)
    return [reader.rows(query) for query in FIGURES]


def trial(original: Path, expected: list[Any], path: Path, seed: int) -> str:
    shutil.copytree(original, path)
    file, how = damage(path, random.Random(seed))
    what = f"seed {seed}: {how} {file.relative_to(path)}"
    try:
        assert answers(path) == expected, f"a silent wrong figure after {what}"
        outcome = "no figure changed"
    except LanescopeError as error:
        assert error.code == "store_damaged", f"{error} after {what}"
        assert file.relative_to(path).parts[0] in str(error), f"{error} after {what}"
        outcome = "refused"
    store, report = repair(path)
    Deriver(store).catch_up()
    assert health.check(store) == [], what
    after = answers(path)
    lost = sum(loss.rows for loss in report.lost if loss.table == "spans")
    held = datafiles.from_name(file.name, 0) if file.parent.name == "spans" else None
    assert lost <= (held.rows if held else 0), f"{report} after {what}"
    assert len(after[0]) == len(expected[0]) - lost, f"{report} after {what}"
    assert all(row in expected[0] for row in after[0]), what
    assert report.lost or after == expected, what
    shutil.rmtree(path)
    return outcome + (", and the repair told of a loss" if report.lost else ", and the repair lost nothing")


def run(folder: Path, seeds: range) -> Counter[str]:
    make(folder / "original")
    expected = answers(folder / "original")
    return Counter(trial(folder / "original", expected, folder / "copy", seed) for seed in seeds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for outcome, count in run(Path(scratch), range(int((sys.argv[1:] or [500])[0]))).most_common():
            print(f"{count}: {outcome}")
