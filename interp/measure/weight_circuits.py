"""What heads do to tokens and to each other, by the weights alone.

A token's embedding is put through the head's own norm, without its position and without any earlier layer's work.
That is the whole truth only for the first layer; deeper, it is the path that skips everything between.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.backends.engine.nonlinearities import soft_capped
from interp.backends.engine.weights import Weights
from interp.backends.hooked_run import HookedRun
from interp.edits.writes import Write
from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model
from interp.models.precision import strips
from interp.models.sites import HEAD_KINDS, Component, Site, output_stack, sites
from interp.models.tokens import lengths
from interp.models.weight_names import State, attention_name, final_norm_name, norm_name, post_norm_name

Factors = tuple[Float[Tensor, "token d"], Float[Tensor, "d token"]]
"""A matrix over the vocabulary, as two thin ones."""


@dataclass(frozen=True, eq=False)
class Circuits:
    config: Config
    state: State
    divisors: Sequence[float]
    """Of each layer's attention scores."""

    @classmethod
    def of(cls, given: AnyModel) -> "Circuits":
        model = open_model(given)
        config = model.config
        if not (reason := model.obstacle("weights")):
            layers = range(max(config.n_layers, config.n_encoder_layers))
            state = {name: x if ".W_" in name else x.float() for name, x in model.tensors().items()}
            circuits = cls(config, state, [model.score_divisor(layer) for layer in layers])
            if model.is_defined_by_config or not (reason := circuits._mismatch(model)):
                return circuits
        raise InputError(f"weight analysis does not apply to this model: {reason}; use ablation or patching")

    def qk(self, head: Component) -> Factors:
        """The attention score that a query token gives a key token. Before any soft cap, and at distance zero."""
        site = head.site
        queries, keys = (self._normed(site, letter, self._read(site, letter), head.head) for letter in "QK")
        if site.stack == "cross" and self.config.cross_attention != "dot":  # it never compares them
            queries = torch.zeros_like(queries)
        return queries / self.divisors[site.layer], keys.T

    def ov(self, head: Component) -> Factors:
        """How attending to a token moves each logit from the mean logit, but for the scale of any later norm."""
        if head.site.stack == "enc":
            raise InputError(f"{head} is in the encoder, so it writes to no logit and has no OV circuit over tokens")
        values = self._folded(head.site, "V")[head.head]
        output = self._output(head.site)[head.head]
        return self._embedded @ values, output @ self._unembedding

    def copying(self, site: Site) -> Float[Tensor, " head"]:
        """The OV circuit's eigenvalues, summed, over the sum of their sizes: 1 copies, -1 suppresses."""
        eigenvalues = torch.linalg.eigvals((self._output(site) @ self._round_trip @ self._folded(site, "V")).cpu())
        return eigenvalues.sum(1).real / eigenvalues.abs().sum(1).clamp(min=1e-30)

    def composition(
        self, senders: list[Site], receiver: Site, kind: Literal["q", "k", "v"]
    ) -> Float[Tensor, "sender head"]:
        """|AB| / (|A| |B|) in the Frobenius norm, for a sender's OV matrix A and a receiver's QK or OV matrix B."""
        reads = self._folded(receiver, kind.upper())
        other_side = "K" if kind == "q" else "Q"
        partner = self._output(receiver).mT if kind == "v" else self._folded(receiver, other_side)
        reads = reads @ torch.linalg.qr(partner, mode="r").R.mT  # the same norms as the full matrices, d_head wide
        writes = torch.cat([self._writes[site] for site in senders])
        products = torch.einsum("adm,bme->abde", writes, reads).norm(dim=(2, 3))
        return (products / (writes.norm(dim=(1, 2))[:, None] * reads.norm(dim=(1, 2))).clamp(min=1e-30)).cpu()

    @cached_property
    def _writes(self) -> dict[Site, Tensor]:
        return {
            site: torch.linalg.qr(self._folded(site, "V"), mode="r").R @ self._centred(self._output(site), -1)
            for site in sites(self.config, "z")
        }

    def position_similarity(self, first: int = 256) -> dict[str, tuple[Float[Tensor, "position position"], int]]:
        """By stack: the cosines among the first position embeddings, and how many there are in all."""
        found = {}
        for stack, name in (("enc", "encoder_pos_embed.W_pos"), ("", "pos_embed.W_pos")):
            if name in self.state:
                unit = torch.nn.functional.normalize(self.state[name][:first].float(), dim=1).cpu()
                found[stack] = unit @ unit.T, len(self.state[name])
        return found

    @cached_property
    def _embedded(self) -> Float[Tensor, "token model"]:
        """Normalised, before any gain."""
        c = self.config
        x = self._centred(self._embedding(), -1)
        if c.normalization_type and c.extras.pre_norms:
            return functional.rms_norm(x, x.shape[-1:], eps=c.eps)
        return x

    @cached_property
    def _unembedding(self) -> Float[Tensor, "model token"]:
        gain = self.state.get(f"{final_norm_name(output_stack(self.config))}.w")
        weight = self._centred(self.state["unembed.W_U"].float() * (1 if gain is None else gain[:, None]), 0)
        return weight - weight.mean(1, keepdim=True)

    @cached_property
    def _round_trip(self) -> Float[Tensor, "model model"]:
        return self._unembedding @ self._embedded

    def _centred(self, x: Tensor, dim: int) -> Tensor:
        return x - x.mean(dim, keepdim=True) if (self.config.normalization_type or "").startswith("LN") else x

    def _weight(self, site: Site, letter: str, kind: str = "W") -> Tensor:
        """One for each query head, where heads share keys and values."""
        weight = self.state[f"{attention_name(site)}.{kind}_{letter}"].to(self.state["embed.W_E"].device).float()
        return weight.repeat_interleave(self.config.n_heads // len(weight), 0)

    def _output(self, site: Site) -> Float[Tensor, "head d model"]:
        """With the gain of any norm that follows."""
        return self._weight(site, "O") * self.state.get(f"{post_norm_name(site)}.w", 1)

    def _embedding(self, tokens: Tensor | slice = slice(None)) -> Tensor:
        rows = self.state["embed.W_E"][tokens].float()
        scale = self.config.extras.embed_scale
        return rows if scale == 1 else rows * scale

    def _norm_before(self, site: Site, letter: str) -> str:
        return final_norm_name("enc") if site.stack == "cross" and letter != "Q" else norm_name(site)

    def _head_gain(self, site: Site, letter: str) -> Tensor:
        """Of the norm on queries or keys, as `[head, d]`; ones if there is none."""
        ones = torch.ones(self.config.d_head, device=self.state["embed.W_E"].device)
        gain = self.state.get(f"{attention_name(site)}.{letter.lower()}_norm.w", ones).view(-1, len(ones))
        return gain.repeat_interleave(self.config.n_heads // len(gain), 0)

    def _folded(self, site: Site, letter: str) -> Float[Tensor, "head model d"]:
        gain = self.state.get(f"{self._norm_before(site, letter)}.w")
        weight = self._weight(site, letter) * self._head_gain(site, letter)[:, None]
        return self._centred(weight * (1 if gain is None else gain[:, None]), 1)

    def _read(self, site: Site, letter: str, stream: Tensor | None = None) -> Tensor:
        x = self._embedding() if stream is None else stream.float()
        normed = self.config.extras.pre_norms
        return Weights(self.config, self.state).norm(self._norm_before(site, letter), x) if normed else x

    def _project(self, site: Site, letter: str, x: Tensor, head: int | None) -> Tensor:
        """What the site `q`, `k` or `v` holds, which is after a norm that spans all heads."""
        biased = f"{attention_name(site)}.b_{letter}" in self.state

        def plain(head: int | None) -> Tensor:
            return x @ weight[head] + (self._weight(site, letter, "b")[head] if biased else 0)

        weight = self._weight(site, letter)
        c = self.config
        if c.extras.qk_norm != "all" or letter == "V":
            return plain(head)
        square = sum(plain(each).square().mean(-1, keepdim=True) for each in range(c.n_heads)) / c.n_heads
        return plain(head) * self._head_gain(site, letter)[head] / torch.sqrt(square + torch.tensor(c.eps))

    def _normed(self, site: Site, letter: str, x: Tensor, head: int | None) -> Tensor:
        """A query or key as it is scored."""
        projected = self._project(site, letter, x, head)
        if self.config.extras.qk_norm != "head":
            return projected
        return functional.rms_norm(
            projected, projected.shape[-1:], self._head_gain(site, letter)[head], self.config.eps
        )

    def _mismatch(self, model: Model) -> str | None:
        """The second defence: what, if anything, the model computes otherwise than these weights say."""
        share = 0.1 if model.computes_in_half else 2e-3
        try:
            for what, ours, theirs in self._comparisons(model):
                known = theirs.isfinite()  # float16 can overflow, which says nothing of the weights
                if not (ours - theirs).where(known, 0).abs().max() <= share * theirs.where(known, 0).abs().max() + 1e-6:
                    return what
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError):
            return "a weight is missing, or has another shape than in a plain transformer"
        return None

    def _comparisons(self, model: Model) -> Iterator[tuple[str, Tensor, Tensor]]:
        """From one forward pass. Its first two rows are left alone, and the other two measure the scale of scores."""
        c = self.config
        tokens = torch.arange(12, device=model.device).view(4, 3)[:, : c.n_ctx] % c.d_vocab
        feed = Feed(tokens, tokens[:, :1] * 0, lengths(tokens), tokens if c.has_encoder else None)
        layers = [site for site in sites(c, "z") if site.stack != "cross"]
        plain = Weights(c, self.state)
        last = Site("resid_post", c.n_layers - 1, output_stack(c))
        record = [site.at(kind) for site in layers for kind in ("resid_pre", *HEAD_KINDS, "attn_out")]
        probes = [write for site in layers for write in self._scoring_one(site, tokens)]
        outcome = HookedRun(model, feed, probes, {*record, last}, None, 1.0).outcome
        seen = {site: value[:2].float() for site, value in outcome.activations.items()}
        for site in layers:
            stream = seen[site.at("resid_pre")]
            name = f"layer {site.layer}"
            if not site.layer:  # the difference between two rows is free of their positions
                embedded = self._embedding(tokens[:2])
                yield "the first layer is not given the plain embedding", embedded.diff(dim=0), stream.diff(dim=0)
            for kind in ("q", "k", "v"):
                ours = self._project(site, kind.upper(), self._read(site, kind.upper(), stream), 0)
                theirs = seen[site.at(kind)][:, :, 0]
                if c.positional_embedding_type == "shortformer":  # positions are added to what queries and keys read
                    ours = ours.diff(dim=0)
                    theirs = theirs.diff(dim=0)
                yield f"the {kind} of {name} is not a plain product with the normalised stream", ours, theirs
            output = torch.einsum("rphd,hdm->rpm", seen[site], self._weight(site, "O"))
            output = plain.post_norm(site, output + self.state.get(f"{attention_name(site)}.b_O", 0))
            yield f"the heads of {name} do not write their plain output", output, seen[site.at("attn_out")]
            if tokens.shape[1] > 1:
                keyed, unkeyed = outcome.activations[site.at("pattern")][2:, 1, :, :2].float().log().diff()
                expected = soft_capped(self._probe_score(site), c.extras.score_cap).expand_as(keyed)
                yield f"{name} scales its attention scores in another way", expected, keyed - unkeyed
        stream = plain.final_norm(seen[last][:, :1])
        logits = torch.cat([stream @ strip.float().T for _, strip in strips(self.state["unembed.W_U"].T)], -1)
        logits = soft_capped(logits + self.state.get("unembed.b_U", 0), c.extras.logit_cap)
        yield "the logits are not a plain product with the normalised stream", logits, outcome.logits[:2]

    def _probe_score(self, site: Site) -> Tensor:
        """The score that `_scoring_one` leads to: 1, unless each head's query and key are normalised after it."""
        c = self.config
        divisor = self.divisors[site.layer]
        if c.extras.qk_norm != "head":
            return self._head_gain(site, "Q").new_ones(())
        sizes = [size / (size**2 + c.eps) ** 0.5 for size in (divisor / (2 * c.d_head), 2.0)]
        return (
            (self._head_gain(site, "Q") * self._head_gain(site, "K")).sum(1, keepdim=True)
            * sizes[0]
            * sizes[1]
            / divisor
        )

    def _scoring_one(self, site: Site, tokens: Tensor) -> list[Write]:
        """In row 2, token 1 should score its own key 1 and any other 0; at distance zero nothing is rotated.

        Row 3 has no keys at all, and so shows any bias by distance.
        """
        where = torch.zeros_like(tokens, dtype=torch.bool)
        keys = torch.zeros(*tokens.shape, 1, 1, device=tokens.device)
        where[2:] = True
        keys[2, 1:2] = 2.0
        queries = keys.new_full((1, 1), self.divisors[site.layer] / (2 * self.config.d_head))
        return [
            Write.of_values(site.at(kind), None, values.expand(*where.shape, *values.shape[-2:]), where, where)
            for kind, values in zip(HEAD_KINDS[:2], (queries, keys), strict=True)
        ]
