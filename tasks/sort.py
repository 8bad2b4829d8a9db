"""A list of numbers, written again in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError
from interp.models.config import Config
from interp.models.tokens import PAD
from tasks.recipe import Recipe
from tasks.task import END, Place, Rows, Task, blocks, digits, read_numbers

VALUES = 64
LONGEST = 10
EQUALS = VALUES
STOP = VALUES + 1


@dataclass(frozen=True)
class Sort(Task):
    """Up to ten values from 0 to 63 in rising order, repeats kept: `3 9 1` gives `1 3 9`."""

    length: int | None = None
    """Of every validation or test list; if not given, and always in training, lists have 1 to 10 values."""

    def __post_init__(self) -> None:
        if self.length is not None and not 1 <= self.length <= LONGEST:
            raise InputError(f"length must be 1 to {LONGEST}, not {self.length}")

    def tokens(self) -> Sequence[str]:
        return [*map(str, range(VALUES)), "=", END]

    def config(self) -> Config:
        return Config(d_vocab=VALUES + 2, n_ctx=2 * LONGEST + 1, d_model=48, n_layers=2, n_heads=3, d_head=16, d_mlp=96)

    def recipe(self) -> Recipe:
        return Recipe(
            steps=3500, batch_size=64, pool=224_000, optimizer="muon", lr=1e-2, decay_fraction=0.8, eval_every=250
        )

    def draw(self, count: int, rng: Generator) -> Rows:
        lengths = self._draw_lengths(count, rng)
        return _ended(rng.integers(VALUES, size=(count, LONGEST)), lengths, EQUALS)

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """Long lists, and values that repeat or nearly do, are the hard ones, so they are made common."""
        span = rng.choice([8, 16, 32, VALUES, VALUES, VALUES], size=(count, 1))
        lowest = rng.integers(VALUES, size=(count, 1))
        values = (lowest + rng.integers(span, size=(count, LONGEST))) % VALUES
        is_repeat = rng.random(values.shape) < rng.choice([0, 0, 0.25], size=(count, 1))
        values = np.where(is_repeat, values[:, -1:], values)
        lengths = rng.integers(1, LONGEST + 1, size=(2, count)).max(0)
        return _ended(values, lengths, EQUALS)

    def solve(self, inputs: Rows) -> Rows:
        return _ended(np.sort(np.where(inputs == PAD, EQUALS, inputs))[:, :-1], _lengths(inputs), STOP)

    def everything(self) -> Iterator[Rows]:
        length = self.length or LONGEST
        if length > 3:
            raise InputError("sort can be evaluated on all inputs only up to length 3; set length")
        return (np.insert(digits(block, length, VALUES), length, EQUALS, axis=1) for block in blocks(VALUES**length))

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """Change one value, so that the answers part anywhere along the list."""
        partners = inputs.copy()
        rows = np.arange(len(inputs))
        place = rng.integers(_lengths(inputs))
        partners[rows, place] = (inputs[rows, place] + rng.integers(1, VALUES, size=len(inputs))) % VALUES
        return partners

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        return {"min": np.where(inputs == PAD, EQUALS, inputs).argmin(1), "max": (inputs * (inputs < VALUES)).argmax(1)}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        ranked = np.sort(inputs)
        repeats = ((ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] != PAD)).any(1)
        return {"length": _lengths(inputs), "repeats": np.where(repeats, "some", "none")}

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"marker": [EQUALS]}

    def longest_answer(self) -> int:
        return LONGEST + 1

    def encode(self, text: str) -> list[int]:
        return [*read_numbers(text, below=VALUES, most=LONGEST), EQUALS]

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        return [*read_numbers(answer, below=VALUES, most=LONGEST), STOP]

    def show(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens).removesuffix(" =")

    def _draw_lengths(self, count: int, rng: Generator) -> NDArray[np.int64]:
        if self.length:
            return np.full(count, self.length)
        return rng.integers(1, LONGEST + 1, size=count)


def _lengths(inputs: Rows) -> NDArray[np.int64]:
    return (inputs == EQUALS).argmax(1)


def _ended(values: Rows, lengths: NDArray[np.int64], last: int) -> Rows:
    """The first `lengths` values of each row, and then one more token."""
    past = np.arange(values.shape[1] + 1) - lengths[:, None]
    return np.select([past < 0, past == 0], [np.pad(values, [(0, 0), (0, 1)]), last], PAD)
