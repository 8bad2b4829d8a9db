"""`headwise knockout`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.knockout.compute import knockout
from interp.flags import passed_to
from interp.measure.metrics import OF_PAIRS
from interp.results.result import PER_TOKEN


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data(pairs=given.metric in OF_PAIRS)
    return {"scores": knockout(inputs.model, data, **passed_to(knockout, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=[PER_TOKEN])


COMMAND = Command("Cut attention from some positions to others, layer by layer.", knockout, run, outputs)
