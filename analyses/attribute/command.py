"""`headwise attribute`."""

from argparse import Namespace

from analyses.attribute.compute import attribute
from analyses.common.commands import Command, Inputs, Outputs, Results
from interp.flags import passed_to
from interp.results.result import PER_TOKEN


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.pairs_if_any()
    return {"scores": attribute(inputs.model, data, **passed_to(attribute, given))}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=["lens", "neurons", PER_TOKEN])


COMMAND = Command(
    "Split the logit difference among the components that write to it directly.", attribute, run, outputs, one_pass=True
)
