"""A lower bound on the accuracy of one attention head at max-list, from its weights. docs/tasks.md has the argument."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InputError
from interp.models.config import Config
from interp.models.weight_names import State

NONE = -2
"""A bound that covers no list. One of -1 covers lists with no value below their maximum."""
_UNIT = 2.0**-24
"""The largest relative error of one operation in float32."""
_HIGHEST = 600.0
"""An exponent that float64 can still take."""


@dataclass(frozen=True, eq=False)
class Certificate:
    """A list is proved right if its values, the last and its maxima aside, are at most its bound."""

    bounds: Int[Tensor, "last maximum first"]
    """By the list's last value, its maximum, and the first position that holds the maximum."""

    @property
    def lists(self) -> int:
        return int(len(self.bounds) ** self.bounds.shape[2])

    def counts(self) -> list[int]:
        """How many lists are proved, for each maximum."""
        length = self.bounds.shape[2]
        counts = [0] * len(self.bounds)
        proved = self.bounds > NONE
        for (_, maximum, first), bound in zip(proved.nonzero().tolist(), self.bounds[proved].tolist(), strict=True):
            counts[maximum] += (bound + 1) ** first * (bound + 2) ** max(length - 2 - first, 0)
        return counts

    def covers(self, lists: Int[Tensor, "row position"]) -> Bool[Tensor, " row"]:
        maximum = lists.amax(1)
        first = lists.argmax(1)
        others = lists.masked_fill(lists == maximum[:, None], -1)
        others[:, -1] = -1
        return others.amax(1) <= self.bounds[lists[:, -1], maximum, first]


def certify(config: Config, state: State, length: int) -> Certificate:
    """For all lists of `length` tokens, whose right answer is the largest."""
    if (config.n_layers, config.n_heads, config.d_mlp, config.normalization_type) != (1, 1, 0, None):
        raise InputError("the proof is for one attention head with no MLP and no LayerNorm; set norm=none")
    weights = {name: tensor.double().cpu() for name, tensor in state.items()}
    tables = _Tables.of(config, weights, length)
    sizes = _Tables.of(config, {name: weight.abs() for name, weight in weights.items()}, length)
    rounding = (2 * config.d_model + config.d_head + 2 * length + 32) * _UNIT
    bounds = torch.full((config.d_vocab, config.d_vocab, length), NONE)
    for maximum in range(config.d_vocab):
        if sizes.is_moderate:
            bounds[: maximum + 1, maximum] = _bounds(_terms(tables, sizes, rounding, maximum))
    return Certificate(bounds)


@dataclass(frozen=True, eq=False)
class _Tables:
    """The whole model: logits are `direct[last]` plus the attention-weighted sum of `moved[position, value]`."""

    scores: Float[Tensor, "position value last"]
    moved: Float[Tensor, "position value answer"]
    direct: Float[Tensor, "last answer"]
    is_moderate: bool
    """Whether all that the model computes is far inside the range of float32."""

    @classmethod
    def of(cls, config: Config, w: State, length: int) -> "_Tables":
        stream = w["embed.W_E"] + w["pos_embed.W_pos"][:length, None]
        q, k, v = (stream @ w[f"blocks.0.attn.W_{x}"][0] + w[f"blocks.0.attn.b_{x}"][0] for x in "QKV")
        scores = k @ q[-1].T / (config.attn_scale or config.d_head**0.5)
        written = v @ w["blocks.0.attn.W_O"][0]
        unembed = w["unembed.W_U"]
        moved = written @ unembed
        direct = (stream[-1] + w["blocks.0.attn.b_O"]) @ unembed
        every = (*w.values(), q, k, v, scores, written, moved, direct)
        return cls(scores, moved, direct, all(bool((x.abs() < 1e9).all()) for x in every))


def _terms(
    tables: _Tables, sizes: _Tables, rounding: float, maximum: int
) -> Float[Tensor, "position value last wrong"]:
    """Summed over a list's positions, these have the sign of a lower bound on the right logit less a wrong one.

    `sizes` are the tables of the weights' absolute values, which times `rounding` bound the error of float32.
    """
    seen = slice(maximum + 1)

    def margin(logits: Tensor, size: Tensor) -> Tensor:
        return logits[..., [maximum]] - logits - rounding * (size[..., [maximum]] + size) - 1e-9

    wrong = torch.arange(tables.direct.shape[1]) != maximum
    moved = margin(tables.moved[:, seen], sizes.moved[:, seen])[..., wrong]
    margins = moved[:, :, None] + margin(tables.direct[seen], sizes.direct[seen])[:, wrong]
    scores = tables.scores[:, seen, seen] - tables.scores[:, maximum, seen].amax(0)
    error = rounding * (sizes.scores[:, seen, seen] + sizes.scores[:, seen, seen].amax((0, 1)) / 8 + 1)
    least = (scores - error).clamp(max=_HIGHEST).exp()
    most = (scores + error).exp()
    margins.mul_(torch.where(margins > 0, least[..., None], most[..., None]))
    return margins.nan_to_num_(nan=-torch.inf, posinf=0, neginf=-torch.inf)


def _bounds(terms: Float[Tensor, "position value last wrong"]) -> Int[Tensor, "last first"]:
    """The worst list of a family takes each position's least term, so one sum vouches for the whole family."""
    length, count = terms.shape[:2]
    own = terms[-1, torch.arange(count), torch.arange(count)]
    top = terms[:-1, -1:]
    below = terms[:-1].roll(1, 1)
    below[:, 0] = torch.inf  # no value is at most -1
    for bound in range(1, count):
        torch.minimum(below[:, bound], below[:, bound - 1], out=below[:, bound])
    after = [own.expand(count, -1, -1)]
    totals = torch.empty(length, count, count, dtype=terms.dtype)
    for position in range(length - 2, 0, -1):
        after.append(after[-1] + torch.minimum(below[position], top[position]))
    before = torch.zeros_like(after[0])
    for first in range(length - 1):
        totals[first] = (before + top[first] + after.pop()).amin(2)
        before += below[first]
    totals[-1] = (before + own).amin(2)
    bounds = (totals > 1e-200).cumprod(1).sum(1).T + NONE
    bounds[:-1, -1] = NONE  # the maximum is first at the last position only if it is the last value
    return bounds
