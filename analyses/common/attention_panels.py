"""The panels that show attention patterns."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.measure.patterns import axis_tokens, patterns
from interp.models.sites import Component
from interp.models.tokens import unpadded
from interp.report.left_out import evidence
from interp.report.maps import STACK_NAMES
from interp.report.views import Panel
from interp.report.words import example_name

PAGE_WEIGHTS = 6_000_000
"""How many attention weights one view may put on a page: about 16 MB."""
MOST_DRAWN = 4
"""Examples."""
TOP_HEADS = 6


def example_panels(backend: Backend, batch: Batch, groups: Mapping[str, Sequence[Component]]) -> list[Panel]:
    """A panel for each example and group. The heads of a group must be of one stack."""
    found: list[dict[Component, Tensor]] = [{} for _ in range(len(batch))]
    for some in patterns(backend, batch, [head for heads in groups.values() for head in heads]):
        for head, values in some.by_head():
            for row, pattern in zip(some.rows.tolist(), values, strict=True):
                found[row][head] = pattern
    panels = []
    for row, own in enumerate(found):
        example = batch[row]
        name = example_name(int(batch.described.row_numbers[row]), batch.codec.show(unpadded(batch.inputs[row])))
        for group, heads in groups.items():
            queries, keys = (batch.labels(side[0]) for side in axis_tokens(backend, example, heads[0].site))
            panels.append(panel(backend, name, group, heads, queries, keys, own))
    return panels


def expect_panels(backend: Backend, batch: Batch) -> None:
    """Before an analysis runs the model, so that the examples that its report draws need not be run again."""
    several = TOP_HEADS * weights_per_head(batch[:MOST_DRAWN]) <= PAGE_WEIGHTS // 8
    backend.expect_patterns(batch[: MOST_DRAWN if several else 1])


@evidence("the attention patterns", ())
def leading_panels(backend: Backend, batch: Batch, ranked: Sequence[Component], weights: int) -> list[Panel]:
    """Every head on up to three examples, or the first heads on one, in so many weights; a panel for each stack."""
    budget = weights // weights_per_head(batch[:3])
    batch = batch[: max(1, min(3, budget // max(1, len(ranked))))]
    groups: dict[str, list[Component]] = {}
    for head in ranked[: max(1, budget // len(batch))]:
        groups.setdefault(STACK_NAMES.get(head.site.stack, "top heads"), []).append(head)
    return example_panels(backend, batch, groups) if groups else []


def panel(
    backend: Backend,
    example: str,
    group: str,
    heads: Sequence[Component],
    queries: Sequence[str],
    keys: Sequence[str],
    found: Mapping[Component, Float[Tensor, "query key"]],
) -> Panel:
    stack = heads[0].site.stack
    weights = torch.stack([found[head][: len(queries), : len(keys)] for head in heads]).cpu().numpy()
    causal = backend.config.causal and stack in ("", "dec")
    return Panel(example, group, [str(head) for head in heads], queries, keys, weights, stack == "cross", causal)


def weights_per_head(batch: Batch) -> int:
    return max(batch.inputs.shape[1], batch.prompts.shape[1] + batch.answers.shape[1] - 1) ** 2
