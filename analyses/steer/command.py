"""`headwise steer`."""

from argparse import Namespace
from collections.abc import Iterator

from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from analyses.steer.compute import steer
from interp.flags import passed_to
from interp.results.result import DIRECTIONS_FILE

_PAIRS = 200
_VALIDATION_PAIRS = 1000
_REFERENCE_EXAMPLES = 100


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data(pairs=True, examples=_PAIRS)
    validation = None if given.group else inputs.validation(pairs=True, examples=_VALIDATION_PAIRS)
    reference = inputs.reference() if given.reference else inputs.training(_REFERENCE_EXAMPLES)
    return {"scores": steer(inputs.model, data, validation=validation, **passed_to(steer, given, reference=reference))}


def outputs(given: Namespace) -> Outputs:
    tables = ["interchange", "additions", "classes", "training-rows", "strengths", "generations", "cost"]
    return Outputs(tables, files=[DIRECTIONS_FILE])


def unused(given: Namespace) -> Iterator[Unused]:
    if given.method != "das":
        yield Unused(["steps"], "on a difference of means, which is not trained")


COMMAND = Command(
    "Find a direction from pairs, two answers or two classes, and steer the model with it.", steer, run, outputs, unused
)
