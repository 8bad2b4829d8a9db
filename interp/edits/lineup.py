"""Which tokens of rows of other lengths correspond to a token, for a mean over the rows or a source run.

Rows are lined up at the ends of their prompts, where the answer is read. Two things are lined up from the start
instead: the first token, on which attention rests, and an opening that the prompts share, such as a system prompt. In a
mean, an opening that only some of them share counts in proportion, so that no single row changes the rule for the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.edits.positions import prompt_ends
from interp.models.feed import Feed
from interp.models.tokens import PAD, lengths


@dataclass(frozen=True, eq=False)
class Slots:
    """Where each token of a pass stands in a table of means."""

    start: Int[Tensor, "row position"]
    """Its slot if counted from the start."""
    end: Int[Tensor, "row position"]
    """Its slot if counted from the prompt's end."""
    start_weight: Float[Tensor, "row position"]
    """The weight of the first of these in its mean. The second has the rest."""


@dataclass(frozen=True, eq=False)
class Lineup:
    """The slots of a table of means, for the encoder's rows or the decoder's.

    First come the positions of the opening, then each distance from the prompt's end, and last a spare slot for any
    token that has neither.
    """

    on_source: bool
    opening: Float[Tensor, " position"]
    """The share of the prompts that begin alike up to each position."""
    before: int
    """The most tokens that a prompt has after its first."""
    after: int
    """The most tokens that follow a prompt."""
    prompt_within: Int[Tensor, " length"]
    """For a text of each length whose prompt's end is not known, how many of its tokens are taken for the prompt."""

    @classmethod
    def of(
        cls, reference: Feed, analysed: Feed | None, on_source: bool, least_opening: int, device: torch.device
    ) -> "Lineup":
        """At least `least_opening` positions get a slot counted from the start."""
        ends = prompt_ends(reference, on_source)
        sizes = lengths(reference.side(on_source))
        opening = _shared_opening(reference, on_source)
        opening += [0.0] * (least_opening - len(opening))
        known = [prompt_ends(feed, on_source) for feed in (reference, analysed) if feed is not None]
        return cls(
            on_source,
            opening=torch.tensor(opening, dtype=torch.float32).to(device),
            before=int(ends.max()) - 1,
            after=int((sizes - ends).max()),
            prompt_within=_prompt_within(ends, sizes, known).to(device),
        )

    @property
    def spare(self) -> int:
        """The last slot."""
        return len(self.opening) + self.before + self.after

    def slots(self, feed: Feed) -> Slots:
        real = feed.mask(self.on_source)
        position = torch.arange(real.shape[1], device=real.device).expand_as(real)
        distance = position - self._ends(feed)[:, None]

        in_opening = real & (position < len(self.opening))
        in_reach = real & (position > 0) & (-self.before <= distance) & (distance < self.after)
        start = torch.where(in_opening, position, self.spare)
        end = torch.where(in_reach, len(self.opening) + self.before + distance, self.spare)

        # The tokens that predict the answer always stand with their like, whatever the opening.
        from_start = in_opening & ((distance < -1) | (position == 0))
        weight = self.opening[position.clamp(max=len(self.opening) - 1)]
        return Slots(start, end, weight * from_start)

    def total(self, pattern: Float[Tensor, "token slot"]) -> Float[Tensor, "token 1"]:
        """The sum of a pattern whose keys are in slots, where a key of the opening has two."""
        return pattern[:, :1] + pattern[:, len(self.opening) :].sum(1, keepdim=True)

    def _ends(self, feed: Feed) -> Int[Tensor, " row"]:
        ends = prompt_ends(feed, self.on_source)
        if not feed.may_hold_answers:
            return ends
        longest = len(self.prompt_within) - 1
        return torch.where(ends <= longest, self.prompt_within[ends.clamp(max=longest)], ends)


def opening_length(feed: Feed, on_source: bool) -> int:
    """How many tokens most of these prompts begin with alike; at least the first."""
    return sum(share > 0.5 for share in _shared_opening(feed, on_source))


def matched(own: Feed, other: Feed, on_source: bool, opening: int) -> Int[Tensor, "row position"]:
    """For each token, its place in the same row of `other`, or -1 if that prompt is too short to have one."""
    own_end = prompt_ends(own, on_source)[:, None]
    other_end = prompt_ends(other, on_source)[:, None]
    if own.may_hold_answers:
        with_answer = (other_end <= own_end) & (own_end <= lengths(other.side(on_source))[:, None])
        own_end = torch.where(with_answer, other_end, own_end)
    position = torch.arange(own.side(on_source).shape[1], device=own_end.device)
    shared = (own_end.minimum(other_end) - 1).clamp(min=1, max=opening)
    by_end = position + other_end - own_end
    lacking = (by_end < shared) & (position < own_end - 1)
    return torch.where(position < shared, position, by_end.masked_fill(lacking, -1))


def _shared_opening(feed: Feed, on_source: bool) -> list[float]:
    """For each position, the share of the other prompts that agree up to there with one that begins in the commonest
    way. It is 1 at the first token, and stops where no two agree."""
    tokens = feed.side(on_source)
    in_answer = torch.arange(tokens.shape[1]) >= prompt_ends(feed, on_source)[:, None]
    prompts = tokens.masked_fill(in_answer, PAD).unique(dim=0)
    groups = prompts[:, 0].unique(return_inverse=True)[1]
    id_count = int(prompts.max()) + 2  # padding is one of them
    shares = [1.0]
    for column in prompts.T[1:]:
        group_and_token = groups * id_count + column + 1
        _, groups, counts = group_and_token.unique(return_inverse=True, return_counts=True)
        alike = int(counts.max())
        if alike == 1:
            break
        shares.append((alike - 1) / (len(prompts) - 1))
    return shares


def _prompt_within(ends: Tensor, sizes: Tensor, known: Sequence[Tensor]) -> Int[Tensor, " length"]:
    """A text is all prompt, unless no known prompt has its length and a row of the reference has it with its answer."""
    found = torch.arange(int(sizes.max()) + 1)
    for end, size in torch.stack([ends, sizes], 1).unique(dim=0).tolist():
        found[end : size + 1] = end
    prompt_lengths = torch.cat(list(known)).unique()
    prompt_lengths = prompt_lengths[prompt_lengths < len(found)]
    found[prompt_lengths] = prompt_lengths
    return found
