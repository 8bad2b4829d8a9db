"""The panels that show attention patterns."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.measure.patterns import axis_tokens, patterns
from interp.models.sites import Component, Site
from interp.models.tokens import unpadded
from interp.report.left_out import evidence
from interp.report.maps import STACK_NAMES
from interp.report.views import Panel
from interp.report.words import example_name

PAGE_WEIGHTS = 6_000_000
"""How many attention weights one view may put on a page: about 16 MB."""


def example_panels(backend: Backend, batch: Batch, groups: Mapping[str, Sequence[Component]]) -> list[Panel]:
    """A panel for each example and group. The heads of a group must be of one stack."""
    panels: dict[int, list[Panel]] = {row: [] for row in range(len(batch))}
    for rows, _, found in patterns(backend, batch, [head for heads in groups.values() for head in heads]):
        for place, row in enumerate(rows.tolist()):
            own = {site: pattern[place] for site, pattern in found.items()}
            name = example_name(int(batch.described.row_numbers[row]), batch.codec.show(unpadded(batch.inputs[row])))
            for group, heads in groups.items():
                queries, keys = (batch.labels(side[0]) for side in axis_tokens(backend, batch[row], heads[0].site))
                panels[row].append(panel(backend, name, group, heads, queries, keys, own))
    return [made for row in panels.values() for made in row]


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
    found: Mapping[Site, Float[Tensor, "query head key"]],
) -> Panel:
    stack = heads[0].site.stack
    weights = torch.stack([found[head.site][: len(queries), head.head, : len(keys)] for head in heads]).cpu().numpy()
    causal = backend.config.causal and stack in ("", "dec")
    return Panel(example, group, [str(head) for head in heads], queries, keys, weights, stack == "cross", causal)


def weights_per_head(batch: Batch) -> int:
    return max(batch.inputs.shape[1], batch.prompts.shape[1] + batch.answers.shape[1] - 1) ** 2
