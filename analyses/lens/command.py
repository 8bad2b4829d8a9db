"""`headwise lens`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Annotated

from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from analyses.lens.compute import lens
from interp.flags import Flag, passed_to
from interp.measure.metrics import OF_PAIRS


def run(
    inputs: Inputs,
    given: Namespace,
    text: Annotated[
        list[str] | None, Flag("A prompt, in place of --data. Its answer is the model's next token.", action="append")
    ] = None,
) -> Results:
    data = text or inputs.data(pairs=given.metric in OF_PAIRS)
    return {"scores": lens(inputs.model, data, bos=given.bos, **passed_to(lens, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["ranks", "examples", "first-example"])


def unused(given: Namespace) -> Iterator[Unused]:
    if given.text:
        yield Unused(["data", "examples", "by", "only_correct"], "with --text")


COMMAND = Command("Read what the model would answer after each layer: the logit lens.", lens, run, outputs, unused)
