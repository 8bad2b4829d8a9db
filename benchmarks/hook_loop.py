"""Head patching as people write it: torch hooks on a Llama model from Hugging Face, in the model's own precision."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.data.batch import Batch
from interp.models.tokens import lengths


@torch.no_grad()
def patched_heads(model: Any, data: Batch, heads: Sequence[tuple[int, int]]) -> tuple[float, np.ndarray]:
    """The mean logit difference on the corrupt prompts, and the same with each (layer, head) from the clean run."""
    data = data.on(model.device)
    assert data.corrupt is not None and data.wrong is not None
    projections = [block.self_attn.o_proj for block in model.model.layers]
    width = projections[0].in_features // model.config.num_attention_heads
    rows = torch.arange(len(data), device=model.device)
    last = lengths(data.prompts) - 1
    columns = torch.cat([data.answers, data.wrong], 1)
    clean: dict[object, Tensor] = {}

    def logit_diff(tokens: Tensor) -> Tensor:
        hidden = model.model(tokens.clamp(min=0), use_cache=False).last_hidden_state
        right, wrong = model.lm_head(hidden[rows, last]).gather(1, columns).double().unbind(1)
        return (right - wrong).mean()

    def keep(module: object, inputs: tuple[Tensor]) -> None:
        clean[module] = inputs[0]

    def patch(features: slice, module: object, inputs: tuple[Tensor]) -> None:
        inputs[0][..., features] = clean[module][..., features]

    with ExitStack() as hooks:
        for projection in projections:
            hooks.enter_context(projection.register_forward_pre_hook(keep))
        logit_diff(data.prompts)
    patched = []
    for layer, head in heads:
        with projections[layer].register_forward_pre_hook(partial(patch, slice(head * width, (head + 1) * width))):
            patched.append(logit_diff(data.corrupt))
    return float(logit_diff(data.corrupt)), torch.stack(patched).cpu().numpy()
