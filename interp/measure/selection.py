"""Reading prompts, and keeping the examples that a model gets right, which takes a backend."""

import json
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

import torch
from torch import Tensor

from interp.arithmetic import exact
from interp.backends.backend import Choice
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.header import ColumnNames, Naming
from interp.data.pairing import read_paired_rows
from interp.data.promptfile import Source
from interp.data.prompts import Unequal, encode_rows
from interp.errors import InputError, option, require_choice, shown, whole_number
from interp.flags import Flag, at_least
from interp.measure.metrics import ACCURACY, PAIR_ACCURACY, PROB_DIFF, Metric
from interp.measure.own_answers import with_own_answers
from interp.measure.sweep import sweep
from interp.models.model import AnyModel
from interp.models.opening import open_model

_RIGHT = {
    ACCURACY: "each token of the answer is its first choice",
    PAIR_ACCURACY: "it finds the answer likelier than the wrong one",
    PROB_DIFF: "it finds the right answers likelier than the wrong ones",
}


def _chat_option(text: str) -> tuple[str, Any]:
    """Its value is JSON, or Python's `True` or `False`, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write NAME=VALUE, as in enable_thinking=false, not {shown(text)}")
    try:
        return name.strip(), json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return name.strip(), value


def _with_newlines(text: str) -> str:
    """A shell leaves a typed backslash and n as they are."""
    return re.sub(r"\\([n\\])", lambda escape: "\n" if escape[1] == "n" else "\\", text)


ChatOptions = Annotated[
    Mapping[str, Any] | None,
    Flag(
        "An option of the model's chat template, as in enable_thinking=false.",
        name="--chat-option",
        metavar="NAME=VALUE",
        action="append",
        type=_chat_option,
    ),
]


@exact
def read_prompts(
    path: Source,
    model: AnyModel,
    *,
    columns: Annotated[
        ColumnNames,
        Flag(
            "Which columns are clean or messages, answer, corrupt and wrong, as in clean=prompt,answer=target.",
            metavar="NAME=COLUMN,...",
            action="append",
        ),
    ] = None,
    records: Annotated[str | None, Flag(metavar="KEY")] = None,
    template: Annotated[str | None, Flag(metavar="TEXT", type=_with_newlines)] = None,
    shots: Annotated[int, Flag(metavar="N", type=at_least(0))] = 0,
    seed: int = 0,
    corrupt: Annotated[Source | None, Flag(metavar="FILE", type=Path)] = None,
    unequal: Annotated[
        Unequal | None,
        Flag(
            "Leave out rows whose clean and corrupt prompts differ in length.",
            name="--drop-unequal",
            action="store_const",
            const="drop",
        ),
        Flag(
            "Keep such rows, to patch or steer at last or at named positions.",
            name="--keep-unequal",
            action="store_const",
            const="keep",
        ),
    ] = None,
    only_correct: Annotated[bool, Flag()] = False,
    chat: Annotated[bool, Flag()] = False,
    system: Annotated[str | None, Flag(metavar="TEXT")] = None,
    chat_options: ChatOptions = None,
    generate: Annotated[int | None, Flag(metavar="N", type=at_least(1))] = None,
    bos: Annotated[bool, Flag("Put no BOS token before prompts.")] = True,
    literal: Annotated[bool, Flag()] = False,
) -> Batch:
    """Read your own examples: a column `clean` or `messages`, and optionally `answer`, `corrupt` and `wrong`.

    Args:
        path: A file (CSV, TSV, JSON, Parquet or xlsx), a DataFrame, a list of dicts or a Hugging Face dataset.
        model: The model whose tokenizer is used.
        columns: What your columns are called, as in `{"clean": "prompt"}`. A nested field is `"rewrite.prompt"`.
        records: The key of the list of rows, in a JSON object that holds several.
        template: Make each prompt from columns, as in `"The capital of {country} is"`. Each becomes a named position.
        shots: Put this many other rows, with their answers, before each prompt.
        seed: Fixes which rows those are.
        corrupt: A second table, which has the corrupt prompt of each row in the same order.
        unequal: `"drop"` leaves out pairs whose clean and corrupt prompts differ in length. `"keep"` keeps them,
            for patching or steering at `last` or at named positions.
        only_correct: Keep the rows whose answer the model finds likelier than the wrong one or, with no wrong one,
            would write greedily.
        chat: Put each prompt in the model's chat template, as the user's turn. Conversations always are.
        system: The system prompt of rows that have none. `{name}` in it is filled from the column `name`.
        chat_options: The chat template's own options, as in `{"enable_thinking": False}`.
        generate: Rows with no answer get the model's own greedy continuation, of up to this many tokens.
        bos: Whether each prompt begins with the model's BOS token.
        literal: Add, drop or move no space between a prompt and its answer, and take brackets as text.

    Returns:
        A `Batch`, which keeps the other columns. If rows were left out, its `warnings` say so, and the column
        `source_row` numbers the rest.
    """
    if unequal is not None:
        require_choice("unequal", unequal, get_args(Unequal))
    if generate is not None:
        generate = whole_number("generate", generate, 1)
    shots = whole_number("shots", shots, 0)
    seed = whole_number("seed", seed, 0)
    naming = Naming.of(columns, template=template, records=records)
    rows = read_paired_rows(path, corrupt, naming, generating=generate is not None, literal=literal)
    model = open_model(model)
    of_chat: dict[str, Any] = {"chat": chat, "system": system, "chat_options": chat_options}
    batch = encode_rows(rows, model, bos=bos, literal=literal, unequal=unequal, shots=shots, seed=seed, **of_chat)
    if generate is not None:
        batch = with_own_answers(model, batch, generate)
    if isinstance(path, str | os.PathLike):
        batch = replace(batch, topic=f"Give the answers to the prompts of {Path(path).name}. {batch.topic}".rstrip())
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
    batch.check_answered(option("only_correct"))
    accuracy = ACCURACY if batch.wrong is None else PAIR_ACCURACY
    metric = PROB_DIFF if batch.scale else accuracy
    values = sweep(choose_backend(model, batch, executor), batch, [], [metric]).clean[0]
    return metric, (values > 0).nonzero()[:, 0]
