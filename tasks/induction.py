"""Going on with a repeat, on the smallest model in which induction heads form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError
from interp.models.config import Config
from interp.models.tokens import PAD
from tasks.recipe import Recipe
from tasks.task import START, Place, Rows, Task, read_numbers

VALUES = 64
ANSWER = 6
SHORTEST = 2
LONGEST = 20
"""How many distinct values come before the one that repeats."""


@dataclass(frozen=True)
class Induction(Task):
    """The next six values once a list begins to repeat: `7 3 9 1 4 3` gives `9 1 4 3 9 1`."""

    def tokens(self) -> Sequence[str]:
        return [*map(str, range(VALUES)), START]

    def config(self) -> Config:
        return Config(d_vocab=VALUES + 1, n_ctx=LONGEST + ANSWER + 1, d_model=64, n_layers=2, n_heads=2, d_head=32)

    def recipe(self) -> Recipe:
        return Recipe(
            steps=800, batch_size=64, pool=51_200, optimizer="muon", lr=5e-3, eval_every=25, checkpoint_every=25
        )

    def draw(self, count: int, rng: Generator) -> Rows:
        """Both where the repeat begins and how far back it reaches vary, so no fixed position holds the answer."""
        values = rng.random((count, VALUES)).argsort()[:, : LONGEST + 1]
        distinct = rng.integers(SHORTEST, LONGEST + 1, size=(2, count, 1)).max(0)
        again = np.take_along_axis(values, rng.integers(distinct - 1), 1)
        past = np.arange(LONGEST + 1) - distinct
        lists = np.select([past < 0, past == 0], [values, again], PAD)
        return np.insert(lists, 0, VALUES, axis=1)

    def solve(self, inputs: Rows) -> Rows:
        first, last = _repeat(inputs)
        return np.take_along_axis(inputs, first + 1 + np.arange(ANSWER) % (last - first), 1)

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """Replace the value to be copied, which follows the first occurrence, by one that the list lacks."""
        present = (inputs[:, :, None] == np.arange(VALUES)).any(1)
        partners = inputs.copy()
        fresh = (rng.random(present.shape) - present).argmax(1, keepdims=True)
        np.put_along_axis(partners, _repeat(inputs)[0] + 1, fresh, 1)
        return partners

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        earlier = _repeat(inputs)[0][:, 0]
        return {"earlier": earlier, "copied": earlier + 1}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        first, last = _repeat(inputs)
        return {"offset": (last - first)[:, 0]}

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"start": [VALUES]}

    def encode(self, text: str) -> list[int]:
        """Any list is taken, so that attention can be seen on it, though only a repeat has a right answer."""
        return [VALUES, *read_numbers(text, below=VALUES, most=LONGEST + 1)]

    def show(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens).removeprefix(f"{START} ")


def _repeat(inputs: Rows) -> tuple[Rows, Rows]:
    """Where each row's last value first occurs, and where the row ends; a column each."""
    last = (inputs != PAD).sum(1, keepdims=True) - 1
    first = (inputs == np.take_along_axis(inputs, last, 1)).argmax(1, keepdims=True)
    if (first == last).any():
        raise InputError("the last value of a list must repeat an earlier one, as in 7 3 9 1 4 3")
    return first, last
