"""Rotary embeddings that do more than rotate: they scale, or they depend on the length of the input."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from interp.models.tokens import lengths


def rotary_scale(modules: Sequence[nn.Module], layer: int) -> float:
    """YaRN and LongRoPE lengthen both the query and the key, in all layers or in those of one kind.

    The modules are those of `rotary_embeddings`.
    """
    embeddings = [vars(module) for module in modules]
    for own in embeddings:
        if isinstance(own["rope_type"], dict) and (kinds := getattr(own["config"], "layer_types", None)):
            return float(own.get(f"{kinds[layer]}_attention_scaling", 1))
    return next((float(own.get("attention_scaling", 1)) for own in embeddings), 1.0)


@contextmanager
def rows_rotated_as_if_alone(modules: Sequence[Any], tokens: Int[Tensor, "row position"]) -> Iterator[None]:
    """LongRoPE changes its frequencies for a whole batch once any row is past the original context. Undo that."""
    with ExitStack() as stack:
        for module in modules:
            if module.rope_type == "longrope":
                limit = module.config.rope_parameters["original_max_position_embeddings"]
                if tokens.shape[1] > limit:
                    hook = partial(_by_row, lengths(tokens) <= limit, limit)
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def rotary_embeddings(model: nn.Module) -> list[Any]:
    """Hugging Face's own modules. A bridge's wrappers pass attributes on, so only a module's own count."""
    return [module for module in model.modules() if "rope_type" in vars(module)]


def _by_row(
    short: Tensor, limit: int, module: nn.Module, args: Any, kwargs: Any, tables: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The cosines and sines `[row, position, feature]`. Past `limit`, a short row has only padding."""
    stream = args[0] if args else kwargs["x"]
    own = module.forward(stream, torch.arange(limit, device=stream.device)[None])
    return tuple(
        torch.where(short[:, None, None], torch.cat([start, table[:1, limit:]], 1), table)
        for start, table in zip(own, tables, strict=True)
    )
