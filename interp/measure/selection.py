"""Reading prompts, and keeping the examples that a model gets right, which takes a backend."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor

from interp.arithmetic import exact
from interp.backends.backend import Choice
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.header import ColumnNames, Naming
from interp.data.promptfile import Source, read_rows
from interp.data.prompts import encode_rows
from interp.errors import InputError, option, require_choice
from interp.flags import Flag
from interp.measure.metrics import ACCURACY, PAIR_ACCURACY, PROB_DIFF, Metric
from interp.measure.sweep import sweep
from interp.models.model import AnyModel
from interp.models.opening import open_model

_RIGHT = {
    ACCURACY: "each token of the answer is its first choice",
    PAIR_ACCURACY: "it finds the answer likelier than the wrong one",
    PROB_DIFF: "it finds the right answers likelier than the wrong ones",
}


@exact
def read_prompts(
    path: Source,
    model: AnyModel,
    *,
    columns: Annotated[
        ColumnNames,
        Flag(
            "Which of a file's columns are clean, answer, corrupt and wrong, as in clean=prompt,answer=target.",
            metavar="NAME=COLUMN,...",
            action="append",
        ),
    ] = None,
    unequal: Annotated[
        Literal["error", "drop"] | None,
        Flag(
            "Leave out rows whose clean and corrupt prompts differ in length.",
            name="--drop-unequal",
            action="store_const",
            const="drop",
        ),
    ] = None,
    only_correct: Annotated[bool, Flag()] = False,
    chat: Annotated[bool, Flag()] = False,
    bos: Annotated[bool, Flag("Put no BOS token before prompts.")] = True,
    literal: Annotated[bool, Flag()] = False,
) -> Batch:
    """Read your own examples: the columns `clean` and `answer`, and optionally `corrupt` and `wrong`.

    Args:
        path: A file (CSV, TSV, JSON, Parquet or xlsx), a DataFrame, a list of dicts or a Hugging Face dataset.
        model: The model whose tokenizer is used.
        columns: What your columns are called, as in `{"clean": "prompt"}`.
        unequal: `"drop"` leaves out pairs whose clean and corrupt prompts differ in length.
        only_correct: Keep the rows whose answer the model finds likelier than the wrong one or, with no wrong one,
            would write greedily.
        chat: Put each prompt in the model's chat template, as the user's turn.
        bos: Whether each prompt begins with the model's BOS token.
        literal: Add, drop or move no space between a prompt and its answer.

    Returns:
        A `Batch`, which keeps the other columns. If rows were left out, its `warnings` say so, and the column
        `source_row` numbers the rest.
    """
    if unequal is not None:
        require_choice("unequal", unequal, ("error", "drop"))
    rows = read_rows(path, Naming.of(columns))
    model = open_model(model)
    batch = encode_rows(rows, model, bos=bos, literal=literal, chat=chat, drop_unequal=unequal == "drop")
    if isinstance(path, str | os.PathLike):
        batch = replace(batch, topic=f"Give the answers to the prompts of {Path(path).name}.")
    return correct_examples(model, lambda _: batch) if only_correct else batch


def correct_examples(
    model: AnyModel, first: Callable[[int | None], Batch], wanted: int | None = None, executor: Choice = "auto"
) -> Batch:
    """Those that the model gets right, or the first `wanted` of them. `first(n)` gives the first n examples, or all."""
    asked = wanted and 4 * wanted
    while True:  # ever more, so that a few examples of a long file cost little
        batch = for_model(first(asked), model)
        metric, right = _judged(model, batch, executor)
        if not asked or not wanted or len(batch) < asked or len(right) >= wanted:
            break
        asked *= 4
    kept = right[:wanted]
    tried = int(kept[-1]) + 1 if len(kept) == wanted else len(batch)
    if not len(kept):
        cause = f"the model gets none of these {tried:,} examples right, where right means that {_RIGHT[metric]}"
        raise InputError(". ".join([f"{cause}; leave out {option('only_correct')}", *batch.warnings]))
    among = f"the first {tried:,}" if tried < len(batch) else f"{tried:,}"
    note = f"Kept {len(kept):,} of {among} examples, those that the model gets right: {_RIGHT[metric]}."
    if len(kept) < tried and batch.described.numbers is None:
        batch = replace(batch, extras=batch.described.alone(numbers=torch.arange(len(batch)) + 1))
    return replace(batch[kept], warnings=(*batch.warnings, note))


def _judged(model: AnyModel, batch: Batch, executor: Choice) -> tuple[Metric, Tensor]:
    """What counts as right, and the rows that are."""
    accuracy = ACCURACY if batch.wrong is None else PAIR_ACCURACY
    metric = PROB_DIFF if batch.scale else accuracy
    values = sweep(choose_backend(model, batch, executor), batch, [], [metric]).clean[0]
    return metric, (values > 0).nonzero()[:, 0]
