"""The options that analyses share. Each is a parameter's type, its words in `help()` and `--help`, and a flag."""

import inspect
import time
from argparse import ArgumentTypeError
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Literal, TypeVar, cast

from interp.arithmetic import exact
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits import positions
from interp.errors import InputError
from interp.flags import Flag, at_least, descriptions, with_args
from interp.measure.generated import OF_TEXTS
from interp.measure.metrics import METRICS, MetricSpec
from interp.models.sites import Names

_MODEL_AND_DATA = {
    "model": "From `load_pretrained` or `run.model`, or any TransformerLens or Hugging Face language model.",
    "data": "The examples, from `read_prompts`, `load_dataset`, `Batch.from_tokens` or a task.",
}
Function = TypeVar("Function", bound=Callable[..., object])


def exact_and_documented(function: Function) -> Function:
    """For a public analysis: it runs with `exact` arithmetic, and its docstring describes the shared options too."""
    described = _MODEL_AND_DATA | descriptions(function)
    in_order = {name: described[name] for name in inspect.signature(function).parameters if name in described}
    function.__doc__ = with_args(inspect.getdoc(function) or "", in_order)
    return cast(Function, _timed(exact(function)))


def _timed(function: Callable[..., object]) -> Callable[..., object]:
    """The `seconds` of a result's summary are those of the whole call, with all that is gathered for its report."""

    @wraps(function)
    def run(*arguments: object, **keywords: object) -> object:
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        summary = getattr(result, "summary", None)
        if isinstance(summary, dict) and "seconds" in summary:
            summary["seconds"] = time.perf_counter() - began
        return result

    return run


def _positions(text: str) -> str:
    try:
        positions.as_indices(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


AblationMethod = Literal["mean", "zero", "resample"]

Method = Annotated[
    AblationMethod, '`"mean"`, `"zero"` or `"resample"`: what takes the place of an ablated activation.', Flag()
]
Metric = Annotated[
    MetricSpec,
    'A name such as `"logit_diff"` or, in Python, a function of the logits and the batch. By default it is accuracy '
    "for a task, `logit_diff` with wrong answers, and otherwise `logprob`.",
    Flag(choices=tuple(METRICS)),
]
MetricOrGenerated = Annotated[
    MetricSpec,
    'A name such as `"logit_diff"`, or `"contains_answer"` to judge generated text. In Python, also a function of the '
    "logits and the batch, or a `Generated`. By default it is accuracy for a task, `logit_diff` with wrong answers, "
    "and otherwise `logprob`.",
    Flag(choices=(*METRICS, *OF_TEXTS)),
]
Seed = Annotated[int, "Fixes any random choice.", Flag(metavar="N", type=at_least(0))]
Executor = Annotated[
    Choice,
    '`"engine"` is fast, `"hooks"` runs the model\'s own code, and `"auto"` takes the engine where it can.',
    Flag(),
]
Positions = Annotated[
    positions.Positions,
    'The tokens to edit: indices from 0, `"last"`, or names such as `"subject:last"`. By default, all.',
    Flag(metavar="POSITION", nargs="+", type=_positions),
]
EachPosition = Annotated[
    positions.Positions,
    'The tokens to try, each by itself: indices from 0, `"last"`, or names such as `"subject:last"`.',
    Flag(metavar="POSITION", nargs="+", type=_positions),
]
ByToken = Annotated[bool, "Also give each answer token's own effect, in the table `per_token`.", Flag()]
Places = Annotated[Names | None, Flag(metavar="NAMES")]
Group = Annotated[
    str | None,
    "A column whose rows are held out together when they share its value. By default, related rows are found.",
    Flag(metavar="COLUMN"),
]
Reference = Annotated[
    Batch | None, "Examples to take means from, in place of the analysed ones.", Flag(metavar="NAME|FILE")
]
Screen = Annotated[
    int | None,
    "Report only this many of the largest effects, found without measuring every edit.",
    Flag(metavar="N", type=at_least(1)),
]
