"""`headwise trace`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Results
from analyses.trace.compute import trace
from interp.flags import passed_to
from interp.measure.metrics import OF_PAIRS


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data(pairs=given.metric in OF_PAIRS)
    return {"scores": trace(inputs.model, data, **passed_to(trace, given))}


COMMAND = Command("Put noise on the subject, and find the activations that restore the answer.", trace, run)
