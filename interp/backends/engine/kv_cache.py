"""The keys and values of the tokens that generation has passed."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.models.sites import Site

_SPARE = 32
"""Positions. The cache grows by so many at a time, so that most steps copy nothing."""


class KVCache:
    """Keys are kept normalised and rotated. What lies past a row's newest token is arbitrary."""

    newest: Int[Tensor, "row 1"]
    """The position of the token that is being computed in each row."""

    def __init__(self) -> None:
        self._held: dict[Site, Float[Tensor, "row head position feature"]] = {}
        self._width = 0

    def fill(self, site: Site, prompts: Float[Tensor, "row position head feature"]) -> None:
        self._held[site] = _lengthened(prompts.transpose(1, 2))

    def keep_rows(self, rows: Int[Tensor, " row"]) -> None:
        for site, held in self._held.items():
            self._held[site] = held.index_select(0, rows)

    def move_to(self, newest: Int[Tensor, "row 1"], width: int) -> None:
        """Begin a step, whose rows are padded to `width`."""
        self.newest = newest
        self._width = width
        for site, held in self._held.items():
            if held.shape[2] < width:
                self._held[site] = _lengthened(held)

    def extended(
        self, site: Site, value: Float[Tensor, "row 1 head feature"]
    ) -> Float[Tensor, "row position head feature"]:
        """Put in the newest tokens' keys or values, and give those of all."""
        held = self._held[site]
        held.scatter_(2, self.newest[:, :, None, None].expand_as(value.transpose(1, 2)), value.transpose(1, 2))
        return held[:, :, : self._width].transpose(1, 2)


def _lengthened(held: Tensor) -> Tensor:
    return functional.pad(held, (0, 0, 0, _SPARE)).contiguous(memory_format=torch.contiguous_format)
