"""The attention patterns that a report of `attention` draws: as many as fit on a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from analyses.common.attention_panels import MOST_DRAWN, PAGE_WEIGHTS, example_panels, panel, weights_per_head
from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.measure.patterns import aligning_head, axis_tokens
from interp.models.sites import Component
from interp.report.left_out import evidence
from interp.report.maps import STACK_NAMES
from interp.report.patterns import NAMED_ALLOWANCE
from interp.report.views import Panel

_STACK_ORDER = ("cross", "enc", "dec", "")


@dataclass(frozen=True, eq=False)
class Patterns:
    panels: Sequence[Panel]
    examples_drawn: int
    examples: int
    heads_drawn: int
    heads: int


NO_PATTERNS = Patterns((), 0, 0, 0, 0)


@evidence("the alignments", ())
def alignment_panels(evaluator: Evaluator, heads: list[Component]) -> list[Panel]:
    """For each of the first examples, the cross-attention of the head that best shows its alignment."""
    cross_heads = [head for head in heads if head.site.stack == "cross"]
    if not cross_heads:
        return []
    batch = evaluator.batch[:MOST_DRAWN]
    best = aligning_head(evaluator.backend, batch, cross_heads)
    return example_panels(evaluator.backend, batch, {"": [best]})


@evidence("the attention patterns", NO_PATTERNS)
def pattern_panels(
    evaluator: Evaluator,
    ranked: list[Component],
    named: Sequence[str],
    common: Tensor,
    averages: Mapping[Component, Tensor],
) -> Patterns:
    """The heads that the finding has `named` are kept first. `averages` are the mean patterns of the rows `common`."""
    batch = evaluator.batch
    patterns_that_fit = max(1, PAGE_WEIGHTS // weights_per_head(batch))
    means_drawn = 1 if averages else 0
    examples_that_fit = patterns_that_fit // len(ranked) - means_drawn
    examples_drawn = max(1, min(MOST_DRAWN, len(batch), examples_that_fit))
    heads_that_fit = max(1, patterns_that_fit // (examples_drawn + means_drawn))
    by_name = {str(head): head for head in ranked}
    first = [by_name[name] for name in named if name in by_name][: NAMED_ALLOWANCE * heads_that_fit]
    heads = list(dict.fromkeys([*first, *ranked]))[: max(heads_that_fit, len(first))]

    layers = _by_layer(heads)
    panels: list[Panel] = example_panels(evaluator.backend, batch[:examples_drawn], layers)
    if averages:
        panels += [_mean_panel(evaluator, layer, members, common, averages) for layer, members in layers.items()]
    return Patterns(panels, examples_drawn, len(batch), len(heads), len(ranked))


def _by_layer(heads: list[Component]) -> dict[str, list[Component]]:
    layers: dict[str, list[Component]] = {}
    for head in sorted(heads, key=lambda head: (_STACK_ORDER.index(head.site.stack), head.site.layer, head.head)):
        name = f"{STACK_NAMES.get(head.site.stack, '')} layer {head.site.layer}".strip()
        layers.setdefault(name, []).append(head)
    return layers


def _mean_panel(
    evaluator: Evaluator, layer: str, heads: list[Component], common: Tensor, averages: Mapping[Component, Tensor]
) -> Panel:
    batch = evaluator.batch
    query_tokens, key_tokens = axis_tokens(evaluator.backend, batch[common], heads[0].site)
    queries = _shared_labels(batch, query_tokens)
    keys = _shared_labels(batch, key_tokens)
    title = f"mean of {len(common):,} examples of one length"
    return panel(evaluator.backend, title, layer, heads, queries, keys, averages)


def _shared_labels(batch: Batch, tokens: Tensor) -> list[str]:
    """A position's token if all the examples have the same there, else its number."""
    return [
        batch.codec.label(int(column[0])) if (column == column[0]).all() else f"#{place}"
        for place, column in enumerate(tokens.T)
    ]
