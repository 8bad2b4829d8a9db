"""A model's config and tensors, laid out for the engine."""

from dataclasses import dataclass, field

import einops
import torch
from torch import Tensor
from torch.nn import functional

from interp.backends.engine.kernels import Kernel, Linear, plain_linear
from interp.models.config import Config
from interp.models.sites import output_stack, sites
from interp.models.weight_names import (
    State,
    attention_name,
    block_name,
    final_norm_name,
)

_MLP = {"W_in": "in.weight", "b_in": "in.bias", "W_gate": "gate.weight", "W_out": "out.weight", "b_out": "out.bias"}


@dataclass(eq=False)
class Weights:
    """Matrices are `[out, in]`, with queries, keys and values fused. A bias or gain that a model lacks is absent."""

    config: Config
    tensors: dict[str, Tensor]
    kernel: Kernel = plain_linear
    _prepared: dict[tuple[str, int, int | None], Linear] = field(default_factory=dict, repr=False)

    @classmethod
    def from_state(cls, config: Config, state: State, kernel: Kernel = plain_linear) -> "Weights":
        rest = dict(state)
        tensors = {"unembed.weight": rest.pop("unembed.W_U").T}
        if "unembed.b_U" in rest:
            tensors["unembed.bias"] = rest.pop("unembed.b_U")
        for site in sites(config, "z"):
            name = attention_name(site)
            inputs = [rest.pop(f"{name}.W_{letter}") for letter in "QKV"]
            biases = [rest.pop(f"{name}.b_{letter}", None) for letter in "QKV"]
            tensors[f"{name}.qkv.weight"] = torch.cat([w.mT for w in inputs]).flatten(0, 1)
            if any(bias is not None for bias in biases):
                filled = [torch.zeros_like(w[:, 0]) if b is None else b for w, b in zip(inputs, biases, strict=True)]
                tensors[f"{name}.qkv.bias"] = torch.cat(filled).flatten()
            tensors[f"{name}.out.weight"] = rest.pop(f"{name}.W_O").flatten(0, 1).T
            if f"{name}.b_O" in rest:
                tensors[f"{name}.out.bias"] = rest.pop(f"{name}.b_O")
        for name, tensor in rest.items():
            owner, _, part = name.rpartition(".")
            tensors[f"{owner}.{_MLP.get(part, part)}"] = tensor.t() if part in _MLP else tensor
        return cls(config, tensors, kernel)

    def to_state(self) -> State:
        """The inverse of `from_state`. The tensors are detached copies."""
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

    def linear(self, name: str, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Apply a linear layer. With `start` or `stop`, compute only that slice of its output features."""
        key = (name, start, stop)
        if key not in self._prepared:
            weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
            if start or stop:
                weight, bias = weight[start:stop], None if bias is None else bias[start:stop]
            self._prepared[key] = self.kernel(weight, bias)
        return self._prepared[key](x)

    def norm(self, name: str, x: Tensor) -> Tensor:
        kind, gain = self.config.normalization_type, self.tensors.get(f"{name}.w")
        if kind is None:
            return x
        if kind.startswith("RMS"):
            return _rms_norm(x, gain, self.config.eps)
        return functional.layer_norm(x, x.shape[-1:], gain, self.tensors.get(f"{name}.b"), self.config.eps)

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(final_norm_name(output_stack(self.config)), x)


def _rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """On a CPU, torch's `rms_norm` is not fused and allocates three tensors the size of `x`. This allocates one."""
    if x.device.type != "cpu" or x.requires_grad or (gain is not None and gain.requires_grad):
        return functional.rms_norm(x, x.shape[-1:], gain, eps)
    scaled = x * (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
    return scaled if gain is None else scaled.mul_(gain)
