"""How often a run is right, where it is wrong, and what it says to a prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp.arithmetic import exact
from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.ids import padded
from interp.devices import Device, checked_device
from interp.edits.edit import BoundEdit
from interp.errors import InputError, option, shown, whole_number
from interp.flags import Flag
from interp.measure import generation
from interp.measure.generation import check_beam
from interp.measure.metrics import ACCURACY
from interp.measure.sweep import sweep
from interp.models.tokens import unpadded
from interp.results.intervals import proportion_interval
from tasks.bleu import bleu, perplexity, sentence_bleus, tokeniser_for
from tasks.task import SPLITS, Rows, Split, Task, check_sample, require_flag
from tasks.training.run_files import Folder
from tasks.training.runs import Run, as_run, backend_for
from tasks.translation import Translation

_ERRORS_SHOWN = 50
_EXAMPLES = 10_000
_BY_CHARACTER = "BLEU is counted in characters (sacrebleu's char tokeniser); compare it only with BLEU counted so."


@dataclass(frozen=True, eq=False)
class Evaluation:
    examples: int
    wrong: int
    slices: pd.DataFrame
    """`by`, `value`, `examples`, `wrong`, `accuracy`, `low`, `high`, for each way that the task splits results."""
    errors: pd.DataFrame
    """The first few mistakes, as `predictions` gives them; of translations, the worst."""
    warnings: tuple[str, ...]
    bleu: float | None = None
    """Of translations, for which `wrong` counts all that are not the reference word for word."""
    perplexity: float | None = None

    @property
    def accuracy(self) -> float:
        return 1 - self.wrong / self.examples

    def __repr__(self) -> str:
        line = f"Accuracy {self.accuracy:.2%}: {self.wrong:,} wrong of {self.examples:,}"
        if self.bleu is not None:
            line += f"; BLEU {self.bleu:.1f}"
        if self.perplexity is not None:
            line += f"; perplexity {self.perplexity:.1f}"
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([f"{line}. See also .slices and .errors.", *warnings])


@exact
def evaluate(
    run: Run | Folder,
    *,
    split: Annotated[Split, Flag()] = "test",
    examples: Annotated[int, Flag(metavar="N")] = _EXAMPLES,
    exhaustive: Annotated[bool, Flag()] = False,
    seed: Annotated[int, Flag(metavar="N")] = 0,
    device: Device = "cpu",
    **settings: Any,
) -> Evaluation:
    """Measure how often a trained model gets the whole answer right.

    Args:
        run: A `Run`, or its folder.
        split: `"train"`, `"validation"` or `"test"`.
        examples: How many, at most.
        exhaustive: Try every possible input, those seen in training too.
        seed: Fixes which examples are drawn.
        device: `"cpu"` or a CUDA device.
        settings: Test settings of the task, such as `length=64`.

    Returns:
        An object with `accuracy`, `examples`, `wrong`, `slices`, `errors` and `warnings`. For translation it has `bleu`
        and `perplexity`.
    """
    run = as_run(run)
    exhaustive = require_flag("exhaustive", exhaustive)
    examples, seed = check_sample(split, examples, seed)
    task = run.task_with(**settings)
    if exhaustive:
        unused = _unused_by_exhaustive(split, examples, seed)
        evaluation = _judge_answers(run, task, map(task.batch, task.everything()), device, by_split=True)
        return replace(evaluation, warnings=(*evaluation.warnings, *unused))
    if isinstance(task, Translation):
        return _judge_translations(run, task, split, examples, seed, device)
    return _judge_answers(run, task, [task.data(split, examples, seed)], device, by_split=False)


def _unused_by_exhaustive(split: Split, examples: int, seed: int) -> list[str]:
    sample = {"split": (split, "test"), "examples": (examples, _EXAMPLES), "seed": (seed, 0)}
    return [
        f"{option(name, value)} has no effect with {option('exhaustive')}, which takes every input of every split."
        for name, (value, default) in sample.items()
        if value != default
    ]


def _judge_answers(run: Run, task: Task, batches: Iterable[Batch], device: str, *, by_split: bool) -> Evaluation:
    tallies = []
    mistakes = []
    total = 0
    wrong = 0
    for batch in batches:
        backend = backend_for(run, batch, checked_device(device))
        missed = sweep(backend, batch, [], [ACCURACY]).clean[0].numpy() == 0
        inputs = batch.inputs.numpy()
        slices = dict(task.slices(inputs.copy()))
        if by_split:
            slices["split"] = np.array(SPLITS)[task.split_of(inputs.copy())]
        for by, labels in slices.items():
            tally = pd.Series(missed).groupby(labels).agg(examples="size", wrong="sum")
            tallies.append(tally.rename_axis("value").reset_index().assign(by=by))
        if missed.any() and wrong < _ERRORS_SHOWN:
            rows = np.flatnonzero(missed)[: _ERRORS_SHOWN - wrong]
            mistakes.append(_predictions(backend, task, batch[rows]))
        total += len(batch)
        wrong += int(missed.sum())
    errors = pd.DataFrame(columns=["input", "answer", "output"])
    if mistakes:
        errors = pd.concat(mistakes, ignore_index=True)
    return Evaluation(total, wrong, _slice_table(tallies), errors, tuple(task.warnings()))


def _judge_translations(run: Run, task: Translation, split: Split, examples: int, seed: int, device: str) -> Evaluation:
    batch = task.data(split, examples, seed)
    backend = backend_for(run, batch, checked_device(device))
    table = pd.DataFrame(task.sentences(split, examples, seed)[0], columns=["input", "answer"])
    table["output"] = outputs(backend, task, batch, task.beam)
    table["bleu"] = sentence_bleus(table.output, table.answer.tolist())
    missed = table[table.bleu.round(6) < 100]
    worst = missed.nsmallest(_ERRORS_SHOWN, "bleu").reset_index(drop=True)
    warnings = list(batch.warnings)
    if tokeniser_for(table.answer) == "char":
        warnings.append(_BY_CHARACTER)
    return Evaluation(
        examples=len(table),
        wrong=len(missed),
        slices=_slice_table([]),
        errors=worst,
        warnings=tuple(warnings),
        bleu=bleu(table.output, table.answer),
        perplexity=perplexity(backend, batch),
    )


def predictions(run: Run, batch: Batch) -> pd.DataFrame:
    """`input`, the right `answer`, and the `output` that the model generates."""
    return _predictions(backend_for(run, batch, checked_device("cpu")), run.task, batch)


@exact
def generate(
    run: Run | Folder,
    prompts: str | Iterable[str],
    *,
    beam: Annotated[int | None, Flag(metavar="N", type=int)] = None,
    device: Device = "cpu",
) -> list[str]:
    """Ask a trained model some questions.

    Args:
        run: A `Run`, or its folder.
        prompts: One text or several, as a person would type them, such as `"491+112"`.
        beam: Above 1, the width of a beam search.
        device: `"cpu"` or a CUDA device.

    Returns:
        A list with each answer as text.
    """
    run = as_run(run)
    task = run.task
    batch = questions(task, prompts)
    if beam is None:
        beam = task.beam if isinstance(task, Translation) else 1
    width = whole_number("beam", beam, 1)
    check_beam(width)
    return outputs(backend_for(run, batch, checked_device(device)), task, batch, width)


def questions(task: Task, prompts: object) -> Batch:
    """From one text or several, as a person would type them."""
    encoded = [task.encode(text) for text in _texts(prompts)]
    if not all(encoded):
        which = "a prompt" if len(encoded) == 1 else f"prompt {encoded.index([]) + 1}"
        raise InputError(f"{which} is empty")
    inputs: Rows = padded(encoded).numpy()
    return task.questions(inputs)


def _texts(prompts: object) -> list[str]:
    """Going through a table or a dict would give its labels."""
    if isinstance(prompts, np.ndarray | Tensor):
        prompts = prompts.tolist()
    single = isinstance(prompts, str | bytes | pd.DataFrame | Mapping)
    texts = [prompts]
    if isinstance(prompts, Iterable) and not single:
        texts = list(prompts)
    if not texts:
        raise InputError("the list of prompts is empty")
    if odd := [text for text in texts if not isinstance(text, str)]:
        raise InputError(f'prompts must be text, such as "3 9 1", or a list of texts, not {shown(odd[0])}')
    return list(map(str, texts))


def outputs(backend: Backend, task: Task, batch: Batch, beam: int = 1, edits: Sequence[BoundEdit] = ()) -> list[str]:
    made = generation.generate(backend, batch, task.answer_limits(batch), edits, beam)
    return [task.decode(unpadded(row)) for row in made]


def _predictions(backend: Backend, task: Task, batch: Batch) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "input": [task.show(unpadded(row)) for row in batch.inputs],
            "answer": [task.decode(unpadded(row)) for row in batch.answers],
            "output": outputs(backend, task, batch),
        }
    )


def _slice_table(tallies: list[pd.DataFrame]) -> pd.DataFrame:
    if not tallies:
        return pd.DataFrame(columns=["by", "value", "examples", "wrong", "accuracy", "low", "high"])
    table = pd.concat(tallies).groupby(["by", "value"], sort=False).sum().reset_index().sort_values("by", kind="stable")
    bounds = [proportion_interval(int(n - wrong), int(n)) for n, wrong in zip(table.examples, table.wrong, strict=True)]
    low, high = np.array(bounds).T
    return table.assign(accuracy=1 - table.wrong / table.examples, low=low, high=high).reset_index(drop=True)
