"""`headwise routing`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Annotated

from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from analyses.routing.compute import routing
from analyses.routing.view import ROUTING
from interp.flags import Flag, passed_to


def run(
    inputs: Inputs,
    given: Namespace,
    text: Annotated[list[str] | None, Flag("A prompt, in place of --data.", action="append")] = None,
) -> Results:
    return {"scores": routing(inputs.model, text or inputs.data(), bos=given.bos, **passed_to(routing, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=[ROUTING])


def unused(given: Namespace) -> Iterator[Unused]:
    if given.text:
        yield Unused(["data", "examples", "by", "only_correct"], "with --text")


COMMAND = Command("Show which experts each token is sent to.", routing, run, outputs, unused, one_pass=True)
