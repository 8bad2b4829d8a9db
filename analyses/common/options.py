"""The options that several analyses have. Each is a parameter's type and, through its `Flag`, a flag of the command."""

import inspect
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar, cast

from interp.arithmetic import exact
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits import positions
from interp.errors import InputError
from interp.flags import Flag, at_least
from interp.measure.metrics import METRICS, MetricSpec
from interp.models.sites import Names

_SHARED = {
    "model": "From `load_pretrained` or `run.model`, or any TransformerLens or Hugging Face language model.",
    "data": "The examples, from `read_prompts`, `load_dataset`, `Batch.from_tokens` or a task.",
    "method": '`"mean"`, `"zero"` or `"resample"`: what takes the place of an ablated activation.',
    "positions": 'The tokens to edit: indices, `"last"`, or names such as `"subject:last"`. By default, all.',
    "reference": "Examples to take means from, in place of the analysed ones.",
    "screen": "Report only this many of the largest effects, found without measuring every edit.",
    "metric": 'A name such as `"logit_diff"`, or a function of the logits and the batch. By default it suits the data.',
    "seed": "Fixes any random choice.",
    "executor": '`"engine"` is fast, `"hooks"` runs the model\'s own code, and `"auto"` takes the engine where it can.',
}
Function = TypeVar("Function", bound=Callable[..., object])


def exact_and_documented(function: Function) -> Function:
    """For a public analysis: it runs with `exact` arithmetic, and its docstring gets the options that all share."""
    before, found, after = re.split(r"(?s)Args:\n(.*?)\n\n", inspect.getdoc(function) or "Args:\n\n\n", maxsplit=1)
    texts = _SHARED | dict(re.findall(r"(?ms)^    (\w+): (.*?)(?=\n    \w|\Z)", found))
    entries = "".join(
        f"    {name}: {texts[name]}\n" for name in inspect.signature(function).parameters if name in texts
    )
    function.__doc__ = f"{before}Args:\n{entries}\n{after}"
    return cast(Function, exact(function))


def _positions(text: str) -> str:
    try:
        positions.as_indices(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


AblationMethod = Literal["mean", "zero", "resample"]

Method = Annotated[AblationMethod, Flag("what takes the place of an ablated activation")]
Metric = Annotated[
    MetricSpec,
    Flag("default: accuracy for a task, logit_diff with wrong answers, else logprob", choices=tuple(METRICS)),
]
Seed = Annotated[int, Flag("of data, splits, and a task that is trained", metavar="N", type=at_least(0))]
Executor = Annotated[Choice, Flag("what runs the model: the fast engine where it can, or TransformerLens's hooks")]
Positions = Annotated[
    positions.Positions,
    Flag(
        "edit only these: token indices from 0, last, or a column's name, as in subject or subject:last",
        metavar="POSITION",
        nargs="+",
        type=_positions,
    ),
]
EachPosition = Annotated[
    positions.Positions,
    Flag(
        "try each of these: token indices from 0, last, or a column's name, as in subject:last",
        metavar="POSITION",
        nargs="+",
        type=_positions,
    ),
]
Places = Annotated[
    Names | None,
    Flag("try each of these: heads, mlps, or names; default: the residual stream by layer", metavar="NAMES"),
]
Group = Annotated[
    str | None,
    Flag("rows with one value of this column are held out together; default: related rows are found", metavar="COLUMN"),
]
Reference = Annotated[Batch | None, Flag("take means from these examples, not the analysed ones", metavar="NAME|FILE")]
Screen = Annotated[
    int | None, Flag("find the N largest effects without measuring every edit", metavar="N", type=at_least(1))
]
