"""The largest value of a list, on one attention head."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError
from interp.models.config import Config
from tasks.recipe import Recipe
from tasks.task import Place, Rows, Task, blocks, digits, read_numbers

VALUES = 64
LONGEST = 10
GAPS = ("0", "1", "2", "3 to 4", "5 to 8", "9 or more")
"""Between the two largest values of a list."""


@dataclass(frozen=True)
class MaxList(Task):
    """The largest of up to ten values from 0 to 63: `3 9 1` gives `9`."""

    length: int | None = None
    """Of every list; if not given, lists have 1 to `width` values."""
    width: int = 0
    """Lists are padded with 0 to this many tokens: `length` if that is given at training, else 10."""
    values: Literal["uniform", "close"] = "uniform"
    """Whether the values of a validation or test list lie anywhere, or within 3 of each other."""
    norm: Literal["layer", "none"] = "layer"
    """`none` is the model of Gross et al. (2024), with no LayerNorm and no biases, whose accuracy can be proved."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self.width or self.length or LONGEST)
        if not 1 <= self.width <= LONGEST or not (self.length is None or 1 <= self.length <= self.width):
            raise InputError(f"length must be 1 to {min(max(self.width, 1), LONGEST)}, not {self.length}")

    def tokens(self) -> Sequence[str]:
        return [str(value) for value in range(VALUES)]

    def config(self) -> Config:
        shape = Config(d_vocab=VALUES, n_ctx=LONGEST, d_model=32, n_layers=1, n_heads=1, d_head=32)
        return replace(shape, normalization_type=None) if self.norm == "none" else shape

    def recipe(self) -> Recipe:
        recipe = Recipe(
            steps=3000, batch_size=256, pool=400_000, lr=1e-2, weight_decay=0, embed_std=0.3, eval_every=150
        )
        if self.width <= 2:  # few pairs can be learnt by heart; small embeddings and decay favour ordering them
            recipe = replace(recipe, steps=1200, batch_size=128, weight_decay=0.1, embed_std=0.02, eval_every=60)
        return replace(recipe, biases=self.norm != "none")

    def draw(self, count: int, rng: Generator) -> Rows:
        if self.values == "close":
            return self._below(rng.integers(VALUES, size=count), np.full(count, 3), rng)
        return self._below(np.full(count, VALUES - 1), np.full(count, VALUES), rng)

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """Uniform lists seldom have a low maximum, a close runner-up or many runners-up, so all are made common.

        Some values are then lowered again, so that a close contest is also seen beside a last token that is far below.
        """
        top = np.where(rng.random(count) < 0.1, VALUES - 1, rng.integers(VALUES, size=count))
        spread = rng.choice([0, 0, 1, 2, 4, 8, VALUES, VALUES], size=count)
        lists = self._below(top, spread, rng)
        lowered = (rng.random(lists.shape) < 0.25) & (lists > 0)
        lists = np.where(lowered, rng.integers(lists + 1), lists)
        rows = np.flatnonzero(rng.random(count) < 0.8)
        place = rng.integers(self.length or np.maximum((lists[rows] > 0).sum(1), 1), size=len(rows))
        lead = rng.choice([1, 1, 1, 2, 2, 3], size=len(rows))
        lists[rows, place] = np.minimum(lists[rows].max(1) + lead, VALUES - 1)
        return lists

    def solve(self, inputs: Rows) -> Rows:
        return inputs.max(1, keepdims=True)

    def everything(self) -> Iterator[Rows]:
        length = self.length or self.width
        if length > 4:
            raise InputError("max-list can be evaluated on all inputs only up to length 4; set length")
        return (
            np.pad(digits(block, length, VALUES), [(0, 0), (0, self.width - length)])
            for block in blocks(VALUES**length)
        )

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """Lower the largest value, so that another wins."""
        partners = inputs.copy()
        rows = np.arange(len(inputs))
        partners[rows, inputs.argmax(1)] = rng.integers(np.maximum(inputs.max(1), 1))
        return partners

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        return {"max": inputs.argmax(1)}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        ranked = np.sort(np.pad(inputs, [(0, 0), (1, 0)]))
        gap = ranked[:, -1] - ranked[:, -2]
        return {"gap": np.array(GAPS)[np.searchsorted([0, 1, 2, 4, 8], gap)]}

    def encode(self, text: str) -> list[int]:
        values = read_numbers(text, below=VALUES, most=self.width)
        return values + [0] * (self.width - len(values))

    def _below(self, top: Rows, spread: Rows, rng: Generator) -> Rows:
        """Lists whose values are uniform from `top - spread` to `top`."""
        values = rng.integers(np.maximum(top - spread, 0)[:, None], top[:, None] + 1, size=(len(top), self.width))
        length = self.length or rng.integers(1, self.width + 1, size=(len(top), 1))
        return np.where(np.arange(self.width) < length, values, 0)
