"""`headwise ablate`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Annotated

from analyses.ablate.compute import ablate
from analyses.common.commands import Command, Inputs, Outputs, Results, Unused
from analyses.common.generated_texts import MaxTokens, metric_of_command, unused_flags
from analyses.pruning import prune_heads
from interp.flags import Flag, passed_to
from interp.measure.generated import MAX_TOKENS
from interp.measure.metrics import OF_PAIRS
from interp.models.sites import split_names
from interp.report.texts import TEXTS
from interp.results.result import PER_TOKEN


def run(
    inputs: Inputs,
    given: Namespace,
    prune: Annotated[bool, Flag("Also remove the components jointly, the least needed first.")] = False,
    keep_together: Annotated[
        str | None, Flag("For --prune: rows with one value of this column are held out together.", metavar="COLUMN")
    ] = None,
    max_tokens: MaxTokens = MAX_TOKENS,
) -> Results:
    pairs = given.metric in OF_PAIRS
    data = inputs.data(pairs=pairs)
    reference = inputs.reference()
    chosen = passed_to(ablate, given, reference=reference, metric=metric_of_command(given, max_tokens))
    results = {"scores": ablate(inputs.model, data, **chosen)}
    if prune:
        validation = None if keep_together else inputs.validation(pairs=pairs)
        chosen = passed_to(prune_heads, given, reference=reference, heads=_ablated_names(given), group=keep_together)
        results["pruning"] = prune_heads(inputs.model, data, validation=validation, **chosen)
    return results


def _ablated_names(given: Namespace) -> str | list[str]:
    if not given.groups:
        return given.components
    members = [name for group in given.groups for name in split_names(group)]
    return list(dict.fromkeys(members))


def outputs(given: Namespace) -> Outputs:
    tables = ["classes", "estimates", "top-examples", "promoted", PER_TOKEN, TEXTS]
    if given.groups:
        tables.append("members")
    return Outputs(tables, results=["pruning"] if given.prune else [])


def unused(given: Namespace) -> Iterator[Unused]:
    yield from unused_flags(given, "prune", "screen")
    if not given.prune:
        yield Unused(["keep_together"], "without --prune")


COMMAND = Command("Remove heads, MLPs or neurons, and measure what the model loses.", ablate, run, outputs, unused)
