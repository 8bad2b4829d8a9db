"""Running a model yourself, with some of it ablated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from analyses.ablation import Positions, as_positions
from interp.data import Batch
from interp.edits import Write, by_site
from interp.errors import InputError, require_choice
from interp.executor import choose_executor
from interp.lens import Model
from interp.lens.describe import describe
from interp.lens.hooks import attached
from interp.means import measure_means
from interp.sites import Names, Site, output_stack, parse


@contextmanager
def ablated(
    model: Model,
    components: Names,
    *,
    method: Literal["mean", "zero"] = "mean",
    reference: Batch | None = None,
    positions: Positions = None,
) -> Iterator[Model]:
    """Inside the block, every call of the model has these heads or MLPs ablated.

    `mean` averages over `reference`. Negative `positions` count back from the end of what the model is given.
    Pad rows on the right, if at all.
    """
    require_choice("method", method, ("mean", "zero"))
    config, places = describe(model), as_positions(positions)
    heads = by_site(parse(components, config))
    if odd := [site for site in heads if site.kind not in ("z", "mlp_out", "attn_out")]:
        raise InputError(f"only heads, MLPs and attention layers can be ablated, not {odd[0].kind}")
    if (method == "mean") != (reference is not None):
        raise InputError("pass reference=EXAMPLES to average over for mean ablation, or method='zero' without it")
    means = None if reference is None else measure_means(choose_executor(model, reference), reference, heads)
    # While generating with cached keys, a hook sees only the new tokens; the first pattern tells how many came before.
    first_pattern, earlier = Site("pattern", 0, output_stack(config)), 0

    def visit(site: Site, value: Tensor) -> Tensor:
        nonlocal earlier
        if site == first_pattern:
            earlier = value.shape[3] - value.shape[1]
            return value
        start = 0 if site.on_source else earlier
        end = start + value.shape[1]
        where = torch.tensor(
            [places is None or p in places or p - end in places for p in range(start, end)], device=value.device
        )
        if means and means.bos and not site.on_source and start == 0:
            where[0] = False
        replacement = means.table(site, end)[start:] if means else value.new_zeros(())
        return Write(site, heads[site], where[None], replacement, where[None]).applied(value)

    with attached(model, [*heads, *([first_pattern] if means or places else [])], visit):
        yield model
