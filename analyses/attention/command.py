"""`headwise attention`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Annotated

from analyses.attention.compute import attention
from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from interp.errors import InputError
from interp.flags import Flag, passed_to
from interp.measure.metrics import OF_PAIRS


def run(
    inputs: Inputs,
    given: Namespace,
    text: Annotated[
        list[str] | None, Flag("A prompt, in place of --data. The model's continuation is shown too.", action="append")
    ] = None,
) -> Results:
    chosen = passed_to(attention, given, tokens=_token_classes(given.tokens or ()))
    data = text or inputs.data(pairs=given.metric in OF_PAIRS)
    return {"scores": attention(inputs.model, data, bos=given.bos, **chosen)}


def _token_classes(items: Sequence[str]) -> dict[str, list[str]]:
    classes = {}
    for item in items:
        name, _, members = item.partition("=")
        if not name or not members:
            raise InputError(f"--tokens takes NAME=TOKEN,TOKEN, not {item!r}")
        classes[name] = [member or "," for member in members.split(",")]
    return classes


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["head-scores"])


def unused(given: Namespace) -> Iterator[Unused]:
    if given.text:
        yield Unused(["data", "examples", "metric", "by", "only_correct"], "with --text")
    else:
        yield Unused(["max_tokens"], "without --text")


COMMAND = Command(
    "Draw attention patterns, and score what each head attends to.", attention, run, outputs, unused, one_pass=True
)
