"""What heads do to tokens and to each other, by the weights alone.

A token's embedding is put through the head's own norm, without its position and without any earlier layer's work.
That is the whole truth only for the first layer; deeper, it is the path that skips everything between.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.config import Config
from interp.data import Feed, lengths
from interp.engine.weights import State, Weights, attention_name, final_norm_name, norm_name
from interp.errors import InputError
from interp.executor import Executor
from interp.lens import Model
from interp.lens.describe import describe, sample_weight
from interp.lens.state import read_state
from interp.sites import Component, Site, output_stack, sites

Factors = tuple[Float[Tensor, "token d"], Float[Tensor, "d token"]]
"""A matrix over the vocabulary, as two thin ones."""


@dataclass(frozen=True, eq=False)
class Circuits:
    config: Config
    state: State

    @classmethod
    def of(cls, model: Model) -> "Circuits":
        circuits = cls(describe(model), {name: tensor.float() for name, tensor in read_state(model).items()})
        try:
            faithful = circuits._reproduces(model)
        except (KeyError, RuntimeError):
            faithful = False
        if not faithful or any(name.endswith("q_norm") for name, _ in model.named_modules()):
            raise InputError(
                "weight analysis does not apply to this model: its heads are not plain products of their weights "
                "with the normalised residual stream"
            )
        return circuits

    def qk(self, head: Component) -> Factors:
        """The attention score that a query token gives a key token. With rotary positions, at distance zero."""
        site = head.site
        queries, keys = (self._project(site, letter, self._read(site, letter), head.head) for letter in "QK")
        return queries / (self.config.attn_scale or self.config.d_head**0.5), keys.T

    def ov(self, head: Component) -> Factors:
        """How attending to a token moves each logit from the mean logit, but for the final norm's scale."""
        if head.site.stack == "enc":
            raise InputError(f"{head} is in the encoder, so it writes to no logit and has no OV circuit over tokens")
        values, output = self._folded(head.site, "V")[head.head], self._weight(head.site, "O")[head.head]
        return self._embedded @ values, output @ self._unembedding

    def copying(self, site: Site) -> Float[Tensor, " head"]:
        """The OV circuit's eigenvalues, summed, over the sum of their sizes: 1 copies, -1 suppresses."""
        eigenvalues = torch.linalg.eigvals((self._weight(site, "O") @ self._round_trip @ self._folded(site, "V")).cpu())
        return eigenvalues.sum(1).real / eigenvalues.abs().sum(1).clamp(min=1e-30)

    def composition(
        self, senders: list[Site], receiver: Site, kind: Literal["q", "k", "v"]
    ) -> Float[Tensor, "sender head"]:
        """|AB| / (|A| |B|) in the Frobenius norm, for a sender's OV matrix A and a receiver's QK or OV matrix B."""
        reads = self._folded(receiver, kind.upper())
        partner = self._weight(receiver, "O").mT if kind == "v" else self._folded(receiver, "K" if kind == "q" else "Q")
        reads = reads @ torch.linalg.qr(partner, mode="r").R.mT  # the same norms as the full matrices, d_head wide
        writes = torch.cat([self._writes[site] for site in senders])
        products = torch.einsum("adm,bme->abde", writes, reads).norm(dim=(2, 3))
        return (products / (writes.norm(dim=(1, 2))[:, None] * reads.norm(dim=(1, 2))).clamp(min=1e-30)).cpu()

    @cached_property
    def _writes(self) -> dict[Site, Tensor]:
        return {
            site: torch.linalg.qr(self._folded(site, "V"), mode="r").R @ self._centred(self._weight(site, "O"), -1)
            for site in sites(self.config, "z")
        }

    @cached_property
    def _embedded(self) -> Float[Tensor, "token model"]:
        """Normalised, before any gain."""
        x = self._centred(self.state["embed.W_E"], -1)
        return functional.rms_norm(x, x.shape[-1:], eps=self.config.eps) if self.config.normalization_type else x

    @cached_property
    def _unembedding(self) -> Float[Tensor, "model token"]:
        gain = self.state.get(f"{final_norm_name(output_stack(self.config))}.w")
        weight = self._centred(self.state["unembed.W_U"] * (1 if gain is None else gain[:, None]), 0)
        return weight - weight.mean(1, keepdim=True)

    @cached_property
    def _round_trip(self) -> Float[Tensor, "model model"]:
        return self._unembedding @ self._embedded

    def _centred(self, x: Tensor, dim: int) -> Tensor:
        return x - x.mean(dim, keepdim=True) if (self.config.normalization_type or "").startswith("LN") else x

    def _weight(self, site: Site, letter: str, kind: str = "W") -> Tensor:
        """One for each query head, where heads share keys and values."""
        weight = self.state[f"{attention_name(site)}.{kind}_{letter}"]
        return weight.repeat_interleave(self.config.n_heads // len(weight), 0)

    def _norm_before(self, site: Site, letter: str) -> str:
        return final_norm_name("enc") if site.stack == "cross" and letter != "Q" else norm_name(site)

    def _folded(self, site: Site, letter: str) -> Float[Tensor, "head model d"]:
        gain = self.state.get(f"{self._norm_before(site, letter)}.w")
        return self._centred(self._weight(site, letter) * (1 if gain is None else gain[:, None]), 1)

    def _read(self, site: Site, letter: str, stream: Tensor | None = None) -> Tensor:
        x = self.state["embed.W_E"] if stream is None else stream.float()
        return Weights(self.config, self.state).norm(self._norm_before(site, letter), x)

    def _project(self, site: Site, letter: str, x: Tensor, head: int | None) -> Tensor:
        biased = f"{attention_name(site)}.b_{letter}" in self.state
        return x @ self._weight(site, letter)[head] + (self._weight(site, letter, "b")[head] if biased else 0)

    def _reproduces(self, model: Model) -> bool:
        """Whether the first layer's values and output are what these weights make of its input."""
        c, executor = self.config, Executor(self.config, sample_weight(model).device, model)
        site, tokens = (
            Site("z", 0, output_stack(c)),
            (torch.arange(min(3, c.n_ctx), device=executor.device) % c.d_vocab)[None],
        )
        feed = Feed(tokens, tokens * 0, lengths(tokens), tokens if c.has_encoder else None)
        seen = {
            s.kind: x.float()
            for s, x in executor.activations(feed, [site.at(k) for k in ("resid_pre", "v", "z", "attn_out")]).items()
        }
        output = torch.einsum("rphd,hdm->rpm", seen["z"], self._weight(site, "O")) + self.state.get(
            f"{attention_name(site)}.b_O", 0
        )
        pairs = [
            (self._project(site, "V", self._read(site, "V", seen["resid_pre"]), 0), seen["v"][:, :, 0]),
            (output, seen["attn_out"]),
        ]
        return all((ours - theirs).abs().max() <= 0.02 * theirs.abs().max() for ours, theirs in pairs)
