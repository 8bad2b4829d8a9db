"""What a careful user of TransformerLens or nnsight would write. Each function measures the edits that it is given.

Every edit costs a peer one whole forward pass (two for a path), so a share of the edits times the whole.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from interp import Batch

Places = Sequence[tuple[int, int]]
"""A layer, and a head or a position."""


class Peer:
    """Caches are made before the clock starts, which favours the peer."""

    def __init__(self, name: str, model: Any, batch: Batch) -> None:
        assert batch.corrupt is not None and batch.wrong is not None
        self.name = name
        self.model = model
        self.clean = batch.prompts
        self.corrupt = batch.corrupt
        self.answers = torch.cat([batch.answers, batch.wrong], 1)
        _, self.clean_cache = model.run_with_cache(self.clean)
        _, self.corrupt_cache = model.run_with_cache(self.corrupt)

    def logit_diff(self, logits: Tensor) -> Tensor:
        right, wrong = logits[:, -1].gather(1, self.answers).T
        return (right - wrong).mean()

    def patch_heads(self, places: Places) -> list[float]:
        return self._their_patching("get_act_patch_attn_head_out_all_pos", places, "head")

    def patch_stream(self, places: Places) -> list[float]:
        return self._their_patching("get_act_patch_resid_pre", places, "pos")

    def ablate_heads(self, places: Places) -> list[float]:
        hooks = [_head_from(_z(layer), head, self.clean_cache[_z(layer)].mean(0, True)) for layer, head in places]
        return [float(self.logit_diff(self.model.run_with_hooks(self.clean, fwd_hooks=[hook]))) for hook in hooks]

    def patch_paths(self, places: Places, receiver: tuple[int, int]) -> list[float]:
        found = []
        query = f"blocks.{receiver[0]}.attn.hook_q"
        for layer, head in places:
            held = [(_z(n), lambda z, hook, n=n: self.corrupt_cache[_z(n)]) for n in range(receiver[0])]
            with self.model.hooks(fwd_hooks=[*held, _head_from(_z(layer), head, self.clean_cache[_z(layer)])]):
                arrived = self.model.run_with_cache(self.corrupt, names_filter=query)[1][query]
            logits = self.model.run_with_hooks(self.corrupt, fwd_hooks=[_head_from(query, receiver[1], arrived)])
            found.append(float(self.logit_diff(logits)))
        return found

    def trace_heads(self, places: Places, *, ablate: bool = False) -> list[float]:
        """With nnsight, unembedding the last position alone."""
        found = []
        for layer, head in places:
            z = self.clean_cache[_z(layer)][:, :, head]
            span = self._features(head)
            output = self._output(layer)
            with self._traced.trace(self.clean if ablate else self.corrupt, logits_to_keep=1, use_cache=False):
                output.input[:, :, span] = z.mean(0) if ablate else z
                logits = self._traced.lm_head.output.save()
            found.append(float(self.logit_diff(logits)))
        return found

    def trace_stream(self, places: Places) -> list[float]:
        found = []
        for layer, position in places:
            with self._traced.trace(self.corrupt, logits_to_keep=1, use_cache=False):
                self._blocks[layer].input[:, position] = self.clean_cache[f"blocks.{layer}.hook_resid_pre"][:, position]
                logits = self._traced.lm_head.output.save()
            found.append(float(self.logit_diff(logits)))
        return found

    def trace_paths(self, places: Places, receiver: tuple[int, int]) -> list[float]:
        """The first trace stops at the receiver's query."""
        found = []
        block = self._blocks[receiver[0]]
        queries = block.attn.c_attn if self._is_gpt2 else block.self_attn.q_proj
        span = self._features(receiver[1])
        outputs = [self._output(layer) for layer in range(receiver[0])]
        for layer, head in places:
            held = [self.corrupt_cache[_z(n)] for n in range(receiver[0])]
            held[layer] = held[layer].clone()
            held[layer][:, :, head] = self.clean_cache[_z(layer)][:, :, head]
            with self._traced.trace(self.corrupt, use_cache=False) as tracer:
                for output, z in zip(outputs, held, strict=True):
                    output.input = z.flatten(2)
                arrived = queries.output[:, :, span].save()
                tracer.stop()
            with self._traced.trace(self.corrupt, logits_to_keep=1, use_cache=False):
                queries.output[:, :, span] = arrived
                logits = self._traced.lm_head.output.save()
            found.append(float(self.logit_diff(logits)))
        return found

    def _features(self, head: int) -> slice:
        width = self.model.cfg.d_head
        return slice(head * width, (head + 1) * width)

    def _output(self, layer: int) -> Any:
        """The projection that reads a layer's heads."""
        return self._blocks[layer].attn.c_proj if self._is_gpt2 else self._blocks[layer].self_attn.o_proj

    @cached_property
    def _traced(self) -> Any:
        from nnsight import NNsight
        from transformers import AutoModelForCausalLM

        return NNsight(
            AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).to(self.clean.device).eval()
        )

    @property
    def _is_gpt2(self) -> bool:
        return self.model.original_model.config.model_type == "gpt2"

    @property
    def _blocks(self) -> Any:
        return self._traced.transformer.h if self._is_gpt2 else self._traced.model.layers

    def _their_patching(self, function: str, places: Places, axis: str) -> list[float]:
        from transformer_lens import patching

        chosen = {"index_axis_names": None, "index_df": pd.DataFrame(places, columns=["layer", axis])}
        return getattr(patching, function)(
            self.model, self.corrupt, self.clean_cache, self.logit_diff, **chosen
        ).tolist()


def addition_loop(model: Any, batch: Batch, means: Any, groups: Sequence[Sequence[str]]) -> list[float]:
    """The accuracy of the encoder-decoder with each group of heads, such as `cross.L0H1`, mean-ablated."""
    stacks = {"enc": "encoder.{}.attn.hook_z", "dec": "decoder.{}.attn.hook_z", "cross": "decoder.{}.cross_attn.hook_z"}
    found = []
    for group in groups:
        places = [(stacks[name.partition(".")[0]].format(name[-3]), int(name[-1])) for name in group]
        hooks = [_head_from(name, head, means[name]) for name, head in places]
        logits = model.run_with_hooks(batch.source, decoder_input(batch), fwd_hooks=hooks)
        found.append(float((logits.argmax(2) == batch.answers).all(1).double().mean()))
    return found


def decoder_input(batch: Batch) -> Tensor:
    return torch.cat([batch.prompts, batch.answers[:, :-1]], 1).clamp(min=0)


def _z(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_z"


def _head_from(name: str, head: int, source: Tensor) -> tuple[str, Callable[..., Tensor]]:
    def replace(value: Tensor, hook: Any) -> Tensor:
        value = value.clone()
        value[:, :, head] = source[:, :, head]
        return value

    return name, replace
