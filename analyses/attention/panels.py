"""The attention patterns that a report of `attention` draws: as many as fit on a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from analyses.common.attention_panels import PAGE_WEIGHTS, example_panels, panel, weights_per_head
from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.measure.patterns import aligning_head, axis_tokens
from interp.models.sites import Component, Site
from interp.report.left_out import evidence
from interp.report.maps import STACK_NAMES
from interp.report.views import Panel

_EXAMPLES_DRAWN = 4


@dataclass(frozen=True, eq=False)
class Patterns:
    panels: Sequence[Panel]
    examples_drawn: int
    examples: int
    heads_drawn: int
    heads: int


@evidence("the alignments", ())
def alignment_panels(evaluator: Evaluator, heads: list[Component]) -> list[Panel]:
    """For each of the first examples, the cross-attention of the head that best shows its alignment."""
    crossing, batch = [head for head in heads if head.site.stack == "cross"], evaluator.batch[:_EXAMPLES_DRAWN]
    if not crossing:
        return []
    return example_panels(evaluator.backend, batch, {"": [aligning_head(evaluator.backend, batch, crossing)]})


@evidence("the attention patterns", Patterns((), 0, 0, 0, 0))
def pattern_panels(
    evaluator: Evaluator, ranked: list[Component], common: Tensor, averages: Mapping[Site, Tensor]
) -> Patterns:
    """`averages` are the mean patterns of the rows `common`."""
    backend, batch = evaluator.backend, evaluator.batch
    budget = max(1, PAGE_WEIGHTS // weights_per_head(batch))
    count = max(1, min(_EXAMPLES_DRAWN, len(batch), budget // len(ranked) - bool(averages)))
    heads = ranked[: max(1, budget // (count + bool(averages)))]
    groups: dict[str, list[Component]] = {}
    for head in sorted(
        heads, key=lambda head: (["cross", "enc", "dec", ""].index(head.site.stack), head.site.layer, head.head)
    ):
        groups.setdefault(f"{STACK_NAMES.get(head.site.stack, '')} layer {head.site.layer}".strip(), []).append(head)
    panels: list[Panel] = example_panels(backend, batch[:count], groups)
    for group, members in groups.items() if averages else ():
        queries, keys = (_shared_labels(batch, side) for side in axis_tokens(backend, batch[common], members[0].site))
        panels.append(
            panel(backend, f"mean of {len(common):,} examples of one length", group, members, queries, keys, averages)
        )
    return Patterns(panels, count, len(batch), len(heads), len(ranked))


def _shared_labels(batch: Batch, tokens: Tensor) -> list[str]:
    """A position's token if all the examples have the same there, else its number."""
    return [
        batch.codec.label(int(column[0])) if (column == column[0]).all() else f"#{place}"
        for place, column in enumerate(tokens.T)
    ]
