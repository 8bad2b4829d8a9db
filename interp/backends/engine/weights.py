"""A model's config and tensors, laid out for the engine."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import einops
import torch
from torch import Tensor
from torch.nn import functional

from interp.backends.engine import kernels
from interp.models.config import Config
from interp.models.precision import widened
from interp.models.sites import Site, output_stack, sites
from interp.models.weight_names import (
    State,
    attention_name,
    block_name,
    final_norm_name,
    norm_name,
    post_norm_name,
)

_MLP = {"W_in": "in.weight", "b_in": "in.bias", "W_gate": "gate.weight", "W_out": "out.weight", "b_out": "out.bias"}
_WORTH_COPYING = 500_000
"""Below this many numbers, one product with queries, keys and values together repays a copy of the three."""


@dataclass(eq=False)
class Weights:
    """Matrices are `[out, in]`, with queries, keys and values fused. A bias or gain that a model lacks is absent.

    Large matrices are views of the model's own, in its precision and on any of its devices. Everything that is
    computed is at least float32, and on its first device.
    """

    config: Config
    tensors: dict[str, Tensor]
    unfused: dict[str, list[Tensor]] = field(default_factory=dict)
    """In place of a fused matrix that would be a large copy: its parts, one below the other."""

    @classmethod
    def from_state(cls, config: Config, state: State, *, fused: bool = False) -> "Weights":
        """With `fused`, every weight is in `tensors`."""
        rest = {name: tensor if ".W_" in name else widened(tensor) for name, tensor in state.items()}
        tensors, unfused = {"unembed.weight": rest.pop("unembed.W_U").T}, {}
        if "unembed.b_U" in rest:
            tensors["unembed.bias"] = rest.pop("unembed.b_U")
        for site in sites(config, "z"):
            name = attention_name(site)
            letters = "QKV" if config.attention(site.layer).keys_from is None else "Q"
            inputs = [rest.pop(f"{name}.W_{letter}") for letter in letters]
            biases = [rest.pop(f"{name}.b_{letter}", None) for letter in letters]
            if fused or sum(w.numel() for w in inputs) < _WORTH_COPYING:
                tensors[f"{name}.qkv.weight"] = torch.cat([w.mT for w in inputs]).flatten(0, 1)
            else:
                unfused[f"{name}.qkv.weight"] = _joined([w.mT.flatten(0, 1) for w in inputs])
            if any(bias is not None for bias in biases):
                zeros = next(bias for bias in biases if bias is not None).new_zeros
                filled = [zeros(w[:, 0].shape) if b is None else b for w, b in zip(inputs, biases, strict=True)]
                tensors[f"{name}.qkv.bias"] = torch.cat(filled).flatten()
            tensors[f"{name}.out.weight"] = rest.pop(f"{name}.W_O").flatten(0, 1).T
            if f"{name}.b_O" in rest:
                tensors[f"{name}.out.bias"] = rest.pop(f"{name}.b_O")
        for name, tensor in rest.items():
            owner, _, part = name.rpartition(".")
            tensors[f"{owner}.{_MLP.get(part, part)}"] = tensor.t() if part in _MLP else tensor
        return cls(config, tensors, unfused)

    def to_state(self) -> State:
        """The inverse of `from_state` with `fused`. The tensors are detached copies."""
        c, rest = self.config, dict(self.tensors)
        state = {"unembed.W_U": rest.pop("unembed.weight").T}
        heads = [c.n_heads, c.kv_heads, c.kv_heads]
        for site in sites(c, "z"):
            name = attention_name(site)
            inputs = einops.rearrange(rest.pop(f"{name}.qkv.weight"), "(head d) model -> head model d", d=c.d_head)
            biases = rest.pop(f"{name}.qkv.bias").view(-1, c.d_head)
            for letter, weight, bias in zip("QKV", inputs.split(heads), biases.split(heads), strict=True):
                state |= {f"{name}.W_{letter}": weight, f"{name}.b_{letter}": bias}
            state[f"{name}.W_O"] = rest.pop(f"{name}.out.weight").T.reshape(c.n_heads, c.d_head, c.d_model)
            state[f"{name}.b_O"] = rest.pop(f"{name}.out.bias")
        for site in sites(c, "mlp_out"):
            name = block_name(site) + ".mlp"
            state |= {f"{name}.{a}": rest.pop(f"{name}.{b}").t() for a, b in _MLP.items() if f"{name}.{b}" in rest}
        return {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in (state | rest).items()}

    @cached_property
    def like(self) -> Tensor:
        """A tensor with the device and dtype of activations."""
        return widened(next(iter(self.tensors.values())).detach()[:0])

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> list[tuple[Tensor, Tensor | None]]:
        """The weights and biases that give a slice of a linear layer's output features, in order."""
        key, bias, found, first = f"{name}.weight", self.tensors.get(f"{name}.bias"), [], 0
        parts = self.unfused.get(key) or [self.tensors[key]]
        if len(parts) == 1 and not (start or stop):
            return [(parts[0], bias)]
        for part in parts:
            low, high = max(start, first), min(stop or first + len(part), first + len(part))
            if low < high:
                found.append((part[low - first : high - first], None if bias is None else bias[low:high]))
            first += len(part)
        return found

    def linear(self, name: str, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Apply a linear layer. With `start` or `stop`, compute only that slice of its output features."""
        results = [kernels.linear(x, weight, bias) for weight, bias in self.rows(name, start, stop)]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def pre_norm(self, site: Site, x: Tensor) -> Tensor:
        """The stream as the attention or MLP of a site reads it."""
        return self.norm(norm_name(site), x) if self.config.extras.pre_norms else x

    def post_norm(self, site: Site, x: Tensor) -> Tensor:
        """Its output, as that is added to the stream."""
        return self.rms_norm(post_norm_name(site), x) if self.config.extras.post_norms else x

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        return _rms_norm(x, self.tensors.get(f"{name}.w"), self.config.eps)

    def norm(self, name: str, x: Tensor) -> Tensor:
        if (kind := self.config.normalization_type) is None:
            return x
        if kind.startswith("RMS"):
            return self.rms_norm(name, x)
        gain, bias = (self.tensors.get(f"{name}.{part}") for part in "wb")
        return functional.layer_norm(x, x.shape[-1:], gain, bias, self.config.eps)

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(final_norm_name(output_stack(self.config)), x)


def _joined(parts: list[Tensor]) -> list[Tensor]:
    """As one view, if they already lie one below the other in memory."""
    first = parts[0]
    for above, below in pairwise(parts):
        alike = below.stride() == first.stride() and below.untyped_storage() is first.untyped_storage()
        if not alike or below.storage_offset() != above.storage_offset() + len(above) * above.stride(0):
            return parts
    return parts if first.requires_grad else [first.as_strided((sum(map(len, parts)), first.shape[1]), first.stride())]


def _rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """On a CPU, torch's `rms_norm` is not fused and allocates three tensors the size of `x`. This allocates one."""
    if x.device.type != "cpu" or x.requires_grad or (gain is not None and gain.requires_grad):
        return functional.rms_norm(x, x.shape[-1:], gain, eps)
    scaled = x * (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
    return scaled if gain is None else scaled.mul_(gain)
