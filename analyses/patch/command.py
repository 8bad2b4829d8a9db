"""`headwise patch`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.patch.compute import patch
from interp.flags import passed_to
from interp.results.result import PER_TOKEN


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data(pairs=True)
    return {"scores": patch(inputs.model, data, **passed_to(patch, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["estimates", "top-examples", "promoted", PER_TOKEN])


COMMAND = Command("Move activations between clean and corrupt prompts, and measure the change.", patch, run, outputs)
