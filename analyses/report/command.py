"""`headwise report`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.report.compute import all_results, report
from interp.flags import passed_to
from interp.measure.metrics import OF_PAIRS


def run(inputs: Inputs, given: Namespace) -> Results:
    data = inputs.data(pairs=given.metric in OF_PAIRS)
    pairs = None
    if inputs.has_task and data.metric == "accuracy":
        pairs = inputs.pairs_if_any()
    return all_results(inputs.model, data, pairs, **passed_to(report, given))


def outputs(given: Namespace) -> Outputs:
    return Outputs(
        tables=["classes", "lens", "neurons", "head-scores"],
        results=["attribution", "patching", "path-patching", "attention"],
    )


COMMAND = Command(
    "Ablation, patching, attribution and attention of a model on one page.", report, run, outputs, title="Report"
)
