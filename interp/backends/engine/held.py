"""The forward pass with attention patterns, the divisors of norms, and neurons held constant for the backward pass.

Its values are the model's own. What is left to differentiate is linear: whatever is read from the residual stream is
the sum of what the embeddings, each MLP's neurons and each bias contribute, and each of those is a value times its
gradient. Experts, and per-layer embeddings, are held as a whole.
"""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.weights import Weights
from interp.models.feed import Feed
from interp.models.precision import stored_linear, strips, widened
from interp.models.sites import Site, Stack, output_stack, sites
from interp.models.weight_names import block_name


@dataclass(eq=False)
class _HeldWeights(Weights):
    """For one pass. It notes what each MLP reads and writes, under the name of that linear layer."""

    read: dict[str, Tensor] = field(default_factory=dict)
    written: dict[str, Tensor] = field(default_factory=dict)

    def linear(self, name: str, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        if name.endswith(".qkv"):
            return self._queries_keys_values(name, x, start, stop)
        if name.endswith((".mlp.in", ".mlp.gate")):
            self.read[name] = x
            return self._constant(name, x)
        output = self._differentiable(name, x, start, stop)
        if name.endswith(".mlp.out"):
            self.written[name] = output.requires_grad_()
        return output

    def _queries_keys_values(self, name: str, x: Tensor, start: int, stop: int | None) -> Tensor:
        """With queries and keys constant, so are the patterns."""
        heads = self.config.attention(int(name.split(".")[1]))
        first_value = (heads.n_heads + heads.kv_heads) * heads.d_head
        if heads.keys_from is not None or (stop is not None and stop <= first_value):
            return self._constant(name, x, start, stop)
        values = self._differentiable(name, x, first_value, stop)
        return torch.cat([self._constant(name, x, start, first_value), values], -1)

    @torch.no_grad()
    def _constant(self, name: str, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        return super().linear(name, x, start, stop)

    def _differentiable(self, name: str, x: Tensor, start: int, stop: int | None) -> Tensor:
        """By torch's own product, since oneDNN's cannot take a batch of gradients."""
        parts = [stored_linear(x, weight, bias) for weight, bias in self.rows(name, start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        scaled = x * (x.detach().square().mean(-1, keepdim=True) + self.config.eps).rsqrt()
        gain = self.tensors.get(f"{name}.w")
        return scaled if gain is None else scaled * gain

    def norm(self, name: str, x: Tensor) -> Tensor:
        kind = self.config.normalization_type
        if kind is None:
            return x
        if kind.startswith("RMS"):
            return self.rms_norm(name, x)
        scaled = self.rms_norm(name, x - x.mean(-1, keepdim=True))
        bias = self.tensors.get(f"{name}.b")
        return scaled if bias is None else scaled + bias


@dataclass(frozen=True, eq=False)
class Source:
    """Something that enters the linear part of the pass."""

    tensor: Tensor
    """To take gradients with respect to."""
    value: Tensor
    """What it adds there. The tensor may also hold what another source adds."""


class HeldRun:
    """Of a feed with one row."""

    @torch.enable_grad()
    def __init__(self, weights: Weights, feed: Feed) -> None:
        config = weights.config
        tensors = {name: tensor.detach() for name, tensor in weights.tensors.items()}
        biases = [tensor.requires_grad_() for name, tensor in tensors.items() if name.endswith((".bias", ".b"))]
        self._w = _HeldWeights(config, tensors, weights.unfused)
        self._feed = feed

        self.biases = [Source(bias, bias.detach()) for bias in biases]
        self.embeddings: dict[Stack, Source] = {}
        """Of tokens and positions, `[1, position, model]`."""
        self.neurons: dict[Site, Float[Tensor, "position neuron"]] = {}
        """Their activations."""
        self.experts: list[Source] = []
        """The sum of each layer's."""
        self.per_layer_embeddings: list[Source] = []
        stacks: list[Stack] = ["enc", "dec"] if config.has_encoder else [output_stack(config)]
        inputs = [Site("resid_pre", 0, stack) for stack in stacks]
        # Watching the patterns rules out the fused kernels, whose backward passes would compute them again.
        watched = {*inputs, *sites(config, "neurons"), *sites(config, "pattern")}
        watched |= {*sites(config, "ple_out"), *(site.at("expert") for site in sites(config, "router"))}
        self._hidden = forward.hidden(self._w, feed, self._visit, watched)
        self.mlps = {site: self._mlp_output(site) for site in self.neurons}
        """What all a layer's neurons write, before any norm that follows: `[1, position, model]`."""

    def _visit(self, site: Site, x: Tensor) -> Tensor:
        if site.kind == "neurons":
            self.neurons[site] = x[0]
        elif site.kind in ("expert", "ple_out"):
            x = x.detach().requires_grad_()
            sources = self.experts if site.kind == "expert" else self.per_layer_embeddings
            sources.append(Source(x, x.detach()))
        elif site.kind == "resid_pre":
            # A decoder's first embedding may hold a summary of the encoder's output too.
            own = forward.embed(self._w, site.stack, self._feed.side(site.on_source))
            self.embeddings[site.stack] = Source(x.requires_grad_(), own)
        return x

    def _mlp_output(self, site: Site) -> Source:
        name = f"{block_name(site)}.mlp.out"
        output = self._w.written[name]
        bias = self._w.tensors.get(f"{name}.bias")
        return Source(output, (output if bias is None else output - bias).detach())

    @torch.enable_grad()
    def centred_logits(self, tokens: Int[Tensor, " token"]) -> Float[Tensor, "answer token"]:
        """These tokens' logits before any soft cap, less the mean over the vocabulary, with a gradient."""
        w = self._w
        if w.config.architecture == "classifier":
            logits = forward.uncapped_logits(w, self._hidden, self._feed)[0]
            return logits[:, tokens] - logits.mean(1, keepdim=True)
        # From the mean of the weights: a backward pass through the whole vocabulary would lose three digits.
        weight, bias = w.tensors["unembed.weight"], w.tensors.get("unembed.bias")
        mean_weight = torch.stack([strip.sum(0) for _, strip in strips(weight)]).sum(0) / len(weight)
        mean = self._hidden[0] @ mean_weight + (0 if bias is None else bias.mean())
        return forward.uncapped_logits(w, self._hidden, self._feed, tokens[None])[0] - mean[:, None]

    def writes(
        self, site: Site, positions: Int[Tensor, " chosen"], neurons: Int[Tensor, " chosen"]
    ) -> Float[Tensor, "chosen model"]:
        """These neurons' parts of `mlps[site]`, each at its position."""
        directions = widened(self._w.tensors[f"{block_name(site)}.mlp.out.weight"].to(neurons.device)[:, neurons]).T
        return self.neurons[site][positions, neurons][:, None] * directions

    @torch.enable_grad()
    def inputs(
        self, site: Site, positions: Int[Tensor, " chosen"], neurons: Int[Tensor, " chosen"]
    ) -> Float[Tensor, " chosen"]:
        """These neurons' pre-activations, with a gradient.

        A gated neuron has two, and this is their product. Each gets half the gradient, so that the parts still add up.
        """
        name = f"{block_name(site)}.mlp"
        value = self._preactivations(f"{name}.in", positions, neurons)
        if not self._w.config.gated_mlp:
            return value
        gate = self._preactivations(f"{name}.gate", positions, neurons)
        return (gate * value.detach() + gate.detach() * value) / 2

    def _preactivations(self, name: str, positions: Tensor, neurons: Tensor) -> Tensor:
        directions = widened(self._w.tensors[f"{name}.weight"].to(neurons.device)[neurons])
        products = (self._w.read[name][0, positions] * directions).sum(1)
        bias = self._w.tensors.get(f"{name}.bias")
        return products if bias is None else products + bias[neurons]
