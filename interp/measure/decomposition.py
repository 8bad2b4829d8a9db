"""The output as a sum: what each part of the residual stream adds to a logit difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.weights import Weights
from interp.edits.writes import Activations
from interp.errors import InputError
from interp.models.config import Config
from interp.models.describe import describe, soft_caps
from interp.models.feed import Feed
from interp.models.lens import Model
from interp.models.sites import Component, Site, components, output_stack, sites
from interp.models.state import read_state
from interp.models.support import obstacle
from interp.models.tokens import at_positions
from interp.models.weight_names import State, attention_name, block_name, final_norm_name


@dataclass(frozen=True, eq=False)
class Readout:
    """A model's final norm and unembedding, and the weights that write to what they read."""

    config: Config
    state: State
    weights: Weights
    cap: float | None

    @classmethod
    def of(cls, model: Model) -> "Readout":
        config = describe(model)
        if reason := obstacle(model, "attribution"):
            raise InputError(f"attribution does not apply to this model: {reason}; use ablation or patching")
        state = {
            name: tensor if tensor.dtype == torch.float64 else tensor.float()
            for name, tensor in read_state(model).items()
        }
        needed = ["unembed.W_U", *(f"{attention_name(site)}.W_O" for site in sites(config, "z") if site.stack != "enc")]
        if missing := [name for name in needed if name not in state]:
            raise InputError(f"attribution cannot read this model: it has no weight {missing[0]}")
        tensors = state | {"unembed.weight": state["unembed.W_U"].T}
        tensors |= {"unembed.bias": state["unembed.b_U"]} if "unembed.b_U" in state else {}
        return cls(config, state, Weights(config, tensors), soft_caps(model).get("output_logits"))

    @property
    def writers(self) -> list[Component]:
        """The heads and MLPs of the stack that gives the output."""
        return [part for kind in ("z", "mlp_out") for part in components(self.config, kind) if part.site.stack != "enc"]

    @property
    def stream(self) -> list[Site]:
        """The residual stream before the first layer and after each."""
        stack = output_stack(self.config)
        return [
            Site("resid_pre", 0, stack),
            *(Site("resid_post", layer, stack) for layer in range(self.config.n_layers)),
        ]

    @property
    def neuron_sites(self) -> list[Site]:
        """Where an MLP is one layer of neurons and one matrix after it."""
        found = [site for site in sites(self.config, "neurons") if site.stack != "enc"]
        return [site for site in found if f"{block_name(site)}.mlp.W_out" in self.state]

    def logits(self, stream: Float[Tensor, "row position model"], feed: Feed) -> Float[Tensor, "row token"]:
        """The logit lens: any state of the stream, normalised afresh and unembedded. Before any soft-capping."""
        return forward.unembed(self.weights, self.weights.final_norm(self._scored(stream, feed)), feed)[:, 0]

    def neuron_logits(self, neurons: Sequence[Component]) -> Float[Tensor, "neuron token"]:
        """What an activation of 1 adds to each logit, less the mean logit, were the final norm's scale 1."""
        written = torch.stack([self.state[f"{block_name(part.site)}.mlp.W_out"][part.neuron] for part in neurons])
        if (self.config.normalization_type or "").startswith("LN"):
            written = written - written.mean(1, keepdim=True)
        gain = self.state.get(f"{final_norm_name(output_stack(self.config))}.w", 1)
        logits = (written * gain) @ self.state["unembed.W_U"]
        return logits - logits.mean(1, keepdim=True)

    def direction(self, final: Tensor, feed: Feed, answer: Int[Tensor, " row"], wrong: Tensor | None) -> "Direction":
        """Hold the final norm's scale at what it was, and the logit difference is linear in the stream."""
        c, x, norm = self.config, self._scored(final, feed), final_norm_name(output_stack(self.config))

        def difference(table: Tensor) -> Tensor:
            return (table[answer] - (table.mean(0) if wrong is None else table[wrong])).double()

        along = difference(self.state["unembed.W_U"].T)
        offset = difference(self.state["unembed.b_U"]) if "unembed.b_U" in self.state else along.new_zeros(len(along))
        if f"{norm}.b" in self.state:
            offset = offset + along @ self.state[f"{norm}.b"].double()
        vector, wide = (along * self.state.get(f"{norm}.w", 1))[:, None].expand_as(x), x.double()
        if (c.normalization_type or "").startswith("LN"):
            vector, wide = vector - vector.mean(2, keepdim=True), wide - wide.mean(2, keepdim=True)
        if c.normalization_type:
            vector = vector / (wide.square().mean(2, keepdim=True) + c.eps).sqrt()
        if c.architecture == "classifier":
            vector = (
                vector
                * forward.pooling(c, self.weights.linear("unembed", self.weights.final_norm(x)), feed.tokens)[..., None]
            )
        return Direction(self, feed, vector, offset)

    def _scored(self, stream: Tensor, feed: Feed) -> Tensor:
        return at_positions(stream, feed.scored).to(self.state["unembed.W_U"].dtype)


@dataclass(frozen=True, eq=False)
class Direction:
    readout: Readout
    feed: Feed
    vector: Float[Tensor, "row scored model"]
    offset: Float[Tensor, " row"]

    def of_stream(self, activation: Tensor) -> Float[Tensor, " row"]:
        return (at_positions(activation, self.feed.scored) * self.vector).sum((1, 2))

    def of_writers(self, activations: Activations) -> Float[Tensor, "writer row"]:
        """In the order of `Readout.writers`."""
        shares = []
        for site in dict.fromkeys(part.site for part in self.readout.writers):
            if site.kind == "z":
                shares.append(self._through(activations[site], f"{attention_name(site)}.W_O").sum(2).T)
            else:
                shares.append(self.of_stream(activations[site])[None])
        return torch.cat(shares)

    def of_neurons(self, site: Site, activation: Tensor) -> Float[Tensor, "row neuron"]:
        return self._through(activation, f"{block_name(site)}.mlp.W_out")

    def of_biases(self) -> Float[Tensor, " row"]:
        """Of attention's output, the final norm and the unembedding. An MLP's bias counts with the MLP."""
        names = {f"{attention_name(part.site)}.b_O" for part in self.readout.writers if part.head is not None}
        biases = [self.readout.state[name].double() for name in sorted(names) if name in self.readout.state]
        return self.offset + (self.vector.sum(1) @ torch.stack(biases).sum(0) if biases else 0)

    def _through(self, activation: Tensor, matrix: str) -> Tensor:
        weight = self.readout.state[matrix]
        pulled_back = torch.einsum("rsm,...m->rs...", self.vector.to(weight.dtype), weight)
        return (at_positions(activation, self.feed.scored).double() * pulled_back).sum(1)
