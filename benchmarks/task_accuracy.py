"""Each built-in task's target against what it measures: `python -m benchmarks.task_accuracy [TASK...]`.

Runs come from the user's cache, and are trained if they are not there. The tables go to standard output as Markdown.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from benchmarks.markdown import print_heading, table_line
from interp.errors import exit_status, require_choice
from interp.flags import Parser
from tasks.is_sorted import Positions
from tasks.training.evaluation import evaluate
from tasks.training.loop import train_once

SEEDS = (10, 11, 12)
"""No recipe was tuned on these."""
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    task: str
    trained: Settings = field(default_factory=dict)
    tested: Settings = field(default_factory=dict)
    accuracy: float | None = None
    """The least that every seed must reach."""
    loss: float | None = None
    """What every seed's final training loss must be under, if that is the target."""
    examples: int | None = 100_000
    """From the test split, at most; None for every input."""
    seeds: Sequence[int] = SEEDS


def _is_sorted_rows(positions: str) -> list[Row]:
    """The is-sorted study has every scheme at every length."""
    targets = {
        ("sinusoidal", None, "shuffled"): 0.98,
        ("learned", None, "shuffled"): 0.98,
        ("local", 256, "shuffled"): 0.99,
        ("local", 256, "one-swap"): 0.95,
    }
    return [
        Row(
            "is-sorted",
            {"positions": positions},
            ({"length": length} if length else {}) | {"negatives": negatives},
            targets.get((positions, length, negatives)),
            examples=2000,
        )
        for length in ([None, 256] if positions == "local" else [None])
        for negatives in ("shuffled", "one-swap")
    ]


ROWS = [
    Row("addition", accuracy=0.99999, examples=None),
    Row("max-list", {"length": 2}, accuracy=0.995),
    Row("max-list", {"length": 2}, accuracy=0.995, examples=None),
    Row("max-list", {"length": 3}, accuracy=0.99999, examples=None),
    Row("max-list", {"length": 4}, accuracy=0.99999, examples=None),
    Row("max-list", accuracy=0.9999),
    Row("max-list", tested={"values": "close"}, accuracy=0.9999),
    Row("max-digits", accuracy=0.9999, examples=30_000),
    *(Row("max-digits", tested={"shared": shared}, accuracy=0.9999, examples=30_000) for shared in range(1, 5)),
    Row("max-digits", {"layers": 1, "heads": 1}, examples=30_000),
    Row("max-digits", {"scored": "before"}, examples=30_000, seeds=SEEDS[:1]),
    Row("sort", accuracy=0.999, examples=30_000),
    *(row for positions in get_args(Positions) for row in _is_sorted_rows(positions)),
    Row("memorize", loss=1e-4),
    Row("memorize", {"masked": True}, loss=1e-4),
    Row("induction", examples=10_000),
]


def measure(row: Row, seed: int) -> tuple[str, int, bool]:
    """A cell of the table, the examples behind it, and whether it meets the row's target."""
    run = train_once(row.task, seed=seed, **row.trained)
    result = evaluate(run, examples=row.examples or 1, exhaustive=row.examples is None, **row.tested)
    if row.loss is not None:
        loss = float(run.history.train_loss.iloc[-1])
        return f"loss {loss:.1e}", result.examples, loss < row.loss and not result.wrong
    allowed = math.floor(round(result.examples * (1 - (row.accuracy or 0)), 6))
    percent = (result.examples - result.wrong) * 10**6 // result.examples / 10**4  # down, so that 100% means all
    return f"{percent:.7g}% ({result.wrong:,})", result.examples, result.wrong <= allowed


def results_line(row: Row) -> str:
    cells, examples, met = zip(*(measure(row, seed) for seed in row.seeds), strict=True)
    target = f"loss under {row.loss:.0e}" if row.loss else f"{row.accuracy * 100:g}%" if row.accuracy else ""
    scope = f"all {examples[0]:,}" if row.examples is None else f"{examples[0]:,}"
    verdict = "" if not target else "yes" if all(met) else "**no**"
    blanks = [""] * (len(SEEDS) - len(cells))
    return table_line(row.task, _keys(row.trained), _keys(row.tested), scope, target, *cells, *blanks, verdict)


def training_line(row: Row) -> str:
    """Trains every seed. A time means nothing if the run was in the cache."""
    seconds = []
    for seed in row.seeds:
        began = time.process_time()
        run = train_once(row.task, seed=seed, **row.trained)
        seconds.append(f"{time.process_time() - began:.0f}")
    return table_line(row.task, _keys(row.trained), f"{run.step:,}", ", ".join(seconds))


def report(tasks: Sequence[str], *, times: bool) -> None:
    for task in tasks:
        require_choice("task", task, dict.fromkeys(row.task for row in ROWS))
    rows = [row for row in ROWS if row.task in tasks or not tasks]
    if times:
        print_heading("Task", "Trained with", "Steps", "CPU seconds, by seed")
        for row in {(row.task, _keys(row.trained)): row for row in rows}.values():
            print(training_line(row), flush=True)
        return
    print_heading(
        "Task", "Trained with", "Tested with", "Examples", "Target", *(f"Seed {seed}" for seed in SEEDS), "Met"
    )
    for row in rows:
        print(results_line(row), flush=True)


def _keys(settings: Settings) -> str:
    return " ".join(f"`{key}={value}`" for key, value in settings.items())


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m benchmarks.task_accuracy", description="Measure the built-in tasks against targets."
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="all of them unless given")
    parser.add_argument("--times", action="store_true", help="time training instead; needs an empty HEADWISE_CACHE")
    options = parser.parse_args(argv)
    return exit_status(lambda: report(options.tasks, times=options.times))


if __name__ == "__main__":
    sys.exit(main())
