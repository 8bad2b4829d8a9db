"""How often a run is right, where it is wrong, and what it says to a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from interp import generation
from interp.data import Batch, padded, unpadded
from interp.devices import checked_device
from interp.errors import InputError
from interp.executor import Executor
from interp.intervals import proportion_interval
from interp.metrics import ACCURACY
from interp.sweep import sweep
from tasks.runs import Run, executor_for
from tasks.task import Rows, Split, Task

_ERRORS_SHOWN = 50


@dataclass(frozen=True, eq=False)
class Evaluation:
    examples: int
    wrong: int
    slices: pd.DataFrame
    """`by`, `value`, `examples`, `wrong`, `accuracy`, `low`, `high`, for each way that the task splits results."""
    errors: pd.DataFrame
    """The first few mistakes, as `predictions` gives them."""
    warnings: tuple[str, ...]

    @property
    def accuracy(self) -> float:
        return 1 - self.wrong / self.examples


def evaluate(
    run: Run,
    *,
    split: Split = "test",
    examples: int = 10_000,
    exhaustive: bool = False,
    seed: int = 0,
    device: str = "cpu",
    **settings: Any,
) -> Evaluation:
    """Whole-answer accuracy on a split or, if `exhaustive`, on every input, those seen in training too."""
    task = run.task_with(**settings)
    batches = map(task.batch, task.everything()) if exhaustive else [task.data(split, examples, seed)]
    tallies, mistakes, total, wrong = [], [], 0, 0
    for batch in batches:
        executor = executor_for(run, batch, checked_device(device))
        missed, inputs = sweep(executor, batch, [], [ACCURACY]).clean[0].numpy() == 0, batch.inputs.numpy()
        slices = dict(task.slices(inputs))
        if exhaustive:
            slices["split"] = np.array(["train", "validation", "test"])[task.split_of(inputs)]
        for by, labels in slices.items():
            tally = pd.Series(missed).groupby(labels).agg(examples="size", wrong="sum")
            tallies.append(tally.rename_axis("value").reset_index().assign(by=by))
        if missed.any() and wrong < _ERRORS_SHOWN:
            mistakes.append(_predictions(executor, task, batch[np.flatnonzero(missed)[: _ERRORS_SHOWN - wrong]]))
        total, wrong = total + len(batch), wrong + int(missed.sum())
    errors = pd.concat(mistakes, ignore_index=True) if mistakes else pd.DataFrame(columns=["input", "answer", "output"])
    return Evaluation(total, wrong, _slice_table(tallies), errors, task.warnings())


def predictions(run: Run, batch: Batch) -> pd.DataFrame:
    """`input`, the right `answer`, and the `output` that the model generates."""
    return _predictions(executor_for(run, batch, checked_device("cpu")), run.task, batch)


def generate(run: Run, prompts: str | Sequence[str], *, device: str = "cpu") -> list[str]:
    """The model's answer to each prompt, written as a person would write it."""
    task, texts = run.task, [prompts] if isinstance(prompts, str) else prompts
    encoded = [task.encode(text) for text in texts]
    if not encoded or not all(encoded):
        raise InputError("a prompt is empty")
    inputs: Rows = padded(encoded).numpy()
    batch = task.questions(inputs)
    return _outputs(executor_for(run, batch, checked_device(device)), task, batch)


def _outputs(executor: Executor, task: Task, batch: Batch) -> list[str]:
    made = generation.generate(executor, replace(batch, corrupt=None), task.longest_answer())
    return [task.decode(unpadded(row)) for row in made]


def _predictions(executor: Executor, task: Task, batch: Batch) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "input": [task.show(unpadded(row)) for row in batch.inputs],
            "answer": [task.decode(unpadded(row)) for row in batch.answers],
            "output": _outputs(executor, task, batch),
        }
    )


def _slice_table(tallies: list[pd.DataFrame]) -> pd.DataFrame:
    if not tallies:
        return pd.DataFrame(columns=["by", "value", "examples", "wrong", "accuracy", "low", "high"])
    table = pd.concat(tallies).groupby(["by", "value"], sort=False).sum().reset_index().sort_values("by", kind="stable")
    bounds = [proportion_interval(int(n - wrong), int(n)) for n, wrong in zip(table.examples, table.wrong, strict=True)]
    low, high = np.array(bounds).T
    return table.assign(accuracy=1 - table.wrong / table.examples, low=low, high=high).reset_index(drop=True)
