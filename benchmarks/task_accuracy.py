"""The accuracy of each built-in task's model, by seed: `python -m benchmarks.task_accuracy [TASK...]`.

Runs come from the user's cache, and are trained if they are not there. The tables go to standard output as Markdown.
"""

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
    shows_loss: bool = False
    """Whether the final training loss says more than accuracy, as where the test is the training set."""
    examples: int | None = 100_000
    """From the test split, at most; None for every input."""
    seeds: Sequence[int] = SEEDS


def _is_sorted_rows(positions: str) -> list[Row]:
    """Only local attention is tested on longer lists here. The is-sorted study has every scheme at every length."""
    lengths: list[Settings] = [{}, {"length": 256}] if positions == "local" else [{}]
    return [
        Row("is-sorted", {"positions": positions}, {**length, "negatives": negatives}, examples=2000)
        for length in lengths
        for negatives in ("shuffled", "one-swap")
    ]


ROWS = [
    Row("addition", examples=None),
    Row("max-list", {"length": 2}),
    Row("max-list", {"length": 2}, examples=None),
    Row("max-list", {"length": 3}, examples=None),
    Row("max-list", {"length": 4}, examples=None),
    Row("max-list"),
    Row("max-list", tested={"values": "close"}),
    Row("max-digits", examples=30_000),
    *(Row("max-digits", tested={"shared": shared}, examples=30_000) for shared in range(1, 5)),
    Row("max-digits", {"layers": 1, "heads": 1}, examples=30_000),
    Row("max-digits", {"scored": "before"}, examples=30_000, seeds=SEEDS[:1]),
    Row("sort", examples=30_000),
    *(row for positions in get_args(Positions) for row in _is_sorted_rows(positions)),
    Row("memorize", shows_loss=True),
    Row("memorize", {"masked": True}, shows_loss=True),
    Row("induction", examples=10_000),
]


def measure(row: Row, seed: int) -> tuple[str, int]:
    """A cell of the table, and the number of examples behind it."""
    run = train_once(row.task, seed=seed, **row.trained)
    result = evaluate(run, examples=row.examples or 1, exhaustive=row.examples is None, **row.tested)
    if row.shows_loss:
        return f"loss {float(run.history.train_loss.iloc[-1]):.1e}", result.examples
    right = result.examples - result.wrong
    percent = right * 10**6 // result.examples / 10**4  # rounded down, so that 100% means all
    return f"{percent:.7g}% ({result.wrong:,})", result.examples


def results_line(row: Row) -> str:
    cells = dict.fromkeys(SEEDS, "")
    for seed in row.seeds:
        cells[seed], examples = measure(row, seed)
    scope = f"all {examples:,}" if row.examples is None else f"{examples:,}"
    return table_line(row.task, _keys(row.trained), _keys(row.tested), scope, *cells.values())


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
    print_heading("Task", "Trained with", "Tested with", "Examples", *(f"Seed {seed}" for seed in SEEDS))
    for row in rows:
        print(results_line(row), flush=True)


def _keys(settings: Settings) -> str:
    return " ".join(f"`{key}={value}`" for key, value in settings.items())


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m benchmarks.task_accuracy", description="Measure the built-in tasks' models.")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="all of them unless given")
    parser.add_argument("--times", action="store_true", help="time training instead; needs an empty HEADWISE_CACHE")
    options = parser.parse_args(argv)
    return exit_status(lambda: report(options.tasks, times=options.times))


if __name__ == "__main__":
    sys.exit(main())
