"""The output as a sum: what each part of the residual stream adds to a logit difference."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward, kernels
from interp.backends.engine.weights import Weights
from interp.edits.writes import Activations
from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.layers import Dense
from interp.models.model import Model
from interp.models.precision import strips, widened
from interp.models.sites import WRITER_KINDS, Component, Site, components, output_stack, sites
from interp.models.tokens import at_positions
from interp.models.weight_names import State, attention_name, block_name, final_norm_name, post_norm_name, stream_scale


@dataclass(frozen=True, eq=False)
class Readout:
    """A model's final norm and unembedding, and the weights that write to what they read."""

    config: Config
    state: State
    weights: Weights

    @classmethod
    def of(cls, model: Model) -> "Readout":
        config = model.config
        if reason := model.obstacle("attribution"):
            raise InputError(f"attribution does not apply to this model: {reason}; use ablation or patching")
        state = {name: tensor if ".W_" in name else widened(tensor) for name, tensor in model.tensors().items()}
        needed = ["unembed.W_U", *(f"{attention_name(site)}.W_O" for site in sites(config, "z") if site.stack != "enc")]
        if missing := [name for name in needed if name not in state]:
            raise InputError(f"attribution cannot read this model: it has no weight {missing[0]}")
        tensors = state | {"unembed.weight": state["unembed.W_U"].T}
        tensors |= {"unembed.bias": state["unembed.b_U"]} if "unembed.b_U" in state else {}
        return cls(config, state, Weights(config, tensors))

    @property
    def cap(self) -> float | None:
        return self.config.extras.logit_cap

    @property
    def writers(self) -> list[Component]:
        """The heads, other mixers and MLPs of the stack that gives the output."""
        return [part for kind in WRITER_KINDS for part in components(self.config, kind) if part.site.stack != "enc"]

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
        dense = [site for site in found if isinstance(self.config.layer(site.layer).mlp, Dense)]
        return [site for site in dense if _matrix(site) in self.state]

    def logits(self, stream: Float[Tensor, "row position model"], feed: Feed) -> Float[Tensor, "row token"]:
        """The logit lens: any state of the stream, normalised afresh and unembedded. Before any soft-capping."""
        return forward.uncapped_logits(self.weights, self.weights.final_norm(self._scored(stream, feed)), feed)[:, 0]

    def reads(self, site: Site) -> bool:
        """Whether what is written at this site reaches the logits by a direct path."""
        return site in self.neuron_sites if site.kind == "neurons" else site.stack != "enc"

    def matrix(self, site: Site) -> Tensor:
        """What takes the site's activations to the stream, on their device."""
        return self.state[_matrix(site)].to(self.state["unembed.W_U"].device)

    def written(self, site: Site, inputs: list[int] | slice) -> Float[Tensor, "input model"]:
        """What some neurons, or some features of the heads side by side, add to the stream for an activation of 1.

        The scale of a norm that follows them is taken to be 1.
        """
        return widened(self.matrix(site).flatten(0, -2)[inputs]) * self._post_gain(site)

    def head_results(
        self, site: Site, z: Float[Tensor, "row position head d"], heads: int | slice
    ) -> Float[Tensor, "row position *chosen model"]:
        """What some of a layer's heads add to the stream, without attention's bias.

        A norm that follows attention scales each head's share as it scaled their sum.
        """
        matrix = widened(self.matrix(site))
        z = z.to(matrix.dtype)
        results = torch.einsum("rp...d,...dm->rp...m", z[:, :, heads], matrix[heads])
        if not self.config.extras.post_norms:
            return results
        summed = kernels.linear(z.flatten(2), matrix.flatten(0, 1).T, self.state.get(f"{attention_name(site)}.b_O"))
        slope = self._post_gain(site) / (summed.square().mean(2, keepdim=True) + self.config.eps).sqrt()
        return results * (slope if isinstance(heads, int) else slope[:, :, None])

    def promoted(self, written: Float[Tensor, "vector model"]) -> Float[Tensor, "vector token"]:
        """What vectors in the stream add to each logit, less the mean logit, were the final norm's scale 1."""
        if (self.config.normalization_type or "").startswith("LN"):
            written = written - written.mean(1, keepdim=True)
        gain = self.state.get(f"{final_norm_name(output_stack(self.config))}.w", 1)
        logits = kernels.linear(written * gain, self.state["unembed.W_U"].T, None)
        return logits - logits.mean(1, keepdim=True)

    def direction(
        self, seen: Activations, feed: Feed, answer: Int[Tensor, " row"], wrong: Tensor | None
    ) -> "Direction":
        """Hold every norm's scale at what it was in the run `seen`, and the logit difference is a sum of parts."""
        c = self.config
        x = self._scored(seen[self.stream[-1]], feed)
        norm = final_norm_name(output_stack(self.config))
        table = self.state["unembed.W_U"].T
        bias = self.state.get("unembed.b_U")
        along = table[answer].double() - (self._mean_unembedding if wrong is None else table[wrong].double())
        offset = along.new_zeros(len(along))
        if bias is not None:
            offset = (bias[answer] - (bias.mean() if wrong is None else bias[wrong])).double()
        if f"{norm}.b" in self.state:
            offset = offset + along @ self.state[f"{norm}.b"].double()
        vector = (along * self.state.get(f"{norm}.w", 1))[:, None].expand_as(x)
        wide = x.double()
        if (c.normalization_type or "").startswith("LN"):
            vector = vector - vector.mean(2, keepdim=True)
            wide = wide - wide.mean(2, keepdim=True)
        if c.normalization_type:
            vector = vector / (wide.square().mean(2, keepdim=True) + c.eps).sqrt()
        if c.architecture == "classifier":
            vector = (
                vector
                * forward.pooling(c, self.weights.linear("unembed", self.weights.final_norm(x)), feed.tokens)[..., None]
            )
        normed = [*sites(c, "z"), *self.neuron_sites] if c.extras.post_norms else []
        slopes = {site: self._slope(site, seen, feed) * self.later_scale(site) for site in normed}
        return Direction(self, feed, vector, offset, {site: vector * slope for site, slope in slopes.items()})

    def later_scale(self, site: Site) -> Tensor | float:
        """What the stream is multiplied by between this site and the final norm."""
        return stream_scale(self.state, range(site.layer, self.config.n_layers))

    @cached_property
    def _mean_unembedding(self) -> Tensor:
        table = self.state["unembed.W_U"].T
        return torch.stack([strip.sum(0, dtype=torch.float64) for _, strip in strips(table)]).sum(0) / len(table)

    def _post_gain(self, site: Site) -> Tensor | float:
        return self.state.get(f"{post_norm_name(site)}.w", 1.0)

    def _slope(self, site: Site, seen: Activations, feed: Feed) -> Float[Tensor, "row scored model"]:
        """What the norm after this attention or MLP multiplied its output by."""
        x = self._scored(seen[site], feed).flatten(2)
        matrix = self.state[_matrix(site)].flatten(0, -2)
        bias = self.state.get(_matrix(site).replace(".W_", ".b_"))
        output = kernels.linear(x, matrix.T, bias).double()
        return self._post_gain(site) / (output.square().mean(2, keepdim=True) + self.config.eps).sqrt()

    def _scored(self, stream: Tensor, feed: Feed) -> Tensor:
        return at_positions(stream, feed.scored).to(self.weights.like.dtype)


def _matrix(site: Site) -> str:
    """The weight that takes heads' outputs, or neurons, to the stream."""
    return f"{attention_name(site)}.W_O" if site.kind == "z" else f"{block_name(site)}.mlp.W_out"


@dataclass(frozen=True, eq=False)
class Direction:
    readout: Readout
    feed: Feed
    vector: Float[Tensor, "row scored model"]
    offset: Float[Tensor, " row"]
    before_norms: Mapping[Site, Tensor]
    """At `z` and `neurons`, the vector as it reads an output that is yet to be normalised."""

    def of_stream(self, site: Site, activation: Tensor) -> Float[Tensor, " row"]:
        """Of the embeddings, or of something that is added to the stream."""
        return (at_positions(activation, self.feed.scored) * self.vector).sum((1, 2)) * self.readout.later_scale(site)

    def of_writers(self, activations: Activations) -> Float[Tensor, "writer row"]:
        """In the order of `Readout.writers`."""
        shares = []
        for site in dict.fromkeys(part.site for part in self.readout.writers):
            if site.kind == "z":
                shares.append(self._through(site, activations[site]).sum(2).T)
            else:
                shares.append(self.of_stream(site, activations[site])[None])
        return torch.cat(shares)

    def of_neurons(self, site: Site, activation: Tensor) -> Float[Tensor, "row neuron"]:
        return self._through(site, activation)

    def of_biases(self) -> Float[Tensor, " row"]:
        """Of attention's output, the final norm and the unembedding. An MLP's bias counts with the MLP."""
        total = self.offset
        for site in dict.fromkeys(part.site for part in self.readout.writers if part.head is not None):
            if (bias := self.readout.state.get(f"{attention_name(site)}.b_O")) is not None:
                total = total + self.before_norms.get(site, self.vector).sum(1) @ bias.double()
        return total

    def _through(self, site: Site, activation: Tensor) -> Tensor:
        weight = widened(self.readout.matrix(site))
        vector = self.before_norms.get(site, self.vector)
        pulled_back = torch.einsum("rsm,...m->rs...", vector.to(weight.dtype), weight)
        return (at_positions(activation, self.feed.scored).double() * pulled_back).sum(1)
