"""`headwise probe`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.probe.compute import probe
from interp.flags import passed_to
from interp.measure.metrics import OF_PAIRS
from interp.results.result import DIRECTIONS_FILE

_EXAMPLES_OF_DATA_SET = 200


def run(inputs: Inputs, given: Namespace) -> Results:
    examples = None if inputs.has_task else _EXAMPLES_OF_DATA_SET
    data = inputs.data(pairs=given.metric in OF_PAIRS, examples=examples)
    return {"scores": probe(inputs.model, data, **passed_to(probe, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["probes"], files=[DIRECTIONS_FILE])


COMMAND = Command(
    "Find where a label can be read by a linear probe, and whether the model uses it.", probe, run, outputs
)
