"""`headwise weights`."""

from argparse import Namespace
from collections.abc import Iterator

from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from analyses.weights.compute import weights
from interp.flags import passed_to


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data() if given.data else None
    return {"scores": weights(inputs.model, data, **passed_to(weights, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["composition"])


def unused(given: Namespace) -> Iterator[Unused]:
    if not given.data:
        yield Unused(["examples", "bos", "only_correct"], "on an analysis of weights without --data")


COMMAND = Command(
    "Read QK and OV circuits, copying and composition from the weights alone.",
    weights,
    run,
    outputs,
    unused,
    from_weights=True,
)
