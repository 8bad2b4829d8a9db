"""`headwise knockout`."""

from argparse import Namespace

from analyses.common.commands import Command, Inputs, Outputs, Results
from analyses.common.generated_texts import MaxTokens, metric_of_command, unused_flags
from analyses.knockout.compute import knockout
from interp.flags import passed_to
from interp.measure.generated import MAX_TOKENS
from interp.measure.metrics import OF_PAIRS
from interp.report.texts import TEXTS
from interp.results.result import PER_TOKEN


def run(inputs: Inputs, given: Namespace, max_tokens: MaxTokens = MAX_TOKENS) -> Results:
    data = inputs.data(pairs=given.metric in OF_PAIRS)
    chosen = passed_to(knockout, given, metric=metric_of_command(given, max_tokens))
    return {"scores": knockout(inputs.model, data, **chosen)}


def outputs(given: Namespace) -> Outputs:
    return Outputs(tables=[PER_TOKEN, TEXTS])


COMMAND = Command("Cut attention from some positions to others, layer by layer.", knockout, run, outputs, unused_flags)
