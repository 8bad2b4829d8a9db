"""Three-digit addition on an encoder-decoder with 24 heads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError
from interp.models.config import Config
from tasks.recipe import Recipe
from tasks.task import START, Place, Rows, Task, blocks, digits, number

PLUS = 10
COLUMNS = ("hundreds", "tens", "units")
CARRY_CLASSES = ("none", "simple", "cascade 1", "cascade 2")


@dataclass(frozen=True)
class Addition(Task):
    """The sum of two numbers below 1000: `491+112` gives `0603`."""

    separator = ""

    def tokens(self) -> Sequence[str]:
        return [*"0123456789+", START]

    def config(self) -> Config:
        return Config(
            d_vocab=12,
            n_ctx=7,
            d_model=64,
            n_layers=2,
            n_heads=4,
            d_head=16,
            d_mlp=256,
            architecture="encoder-decoder",
            n_encoder_layers=2,
        )

    def recipe(self) -> Recipe:
        return Recipe(steps=1400, batch_size=64, optimizer="muon", lr=6e-3, decay_fraction=0.8, eval_every=150)

    def draw(self, count: int, rng: Generator) -> Rows:
        return _laid_out(*rng.integers(10, size=(2, count, 3)))

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """A carry passes through a column that sums to 9. That is rare, so it is made common."""
        a, b = rng.integers(10, size=(2, count, 3))
        return _laid_out(a, np.where(rng.random((count, 3)) < 0.25, 9 - a, b))

    def solve(self, inputs: Rows) -> Rows:
        return digits(number(inputs[:, :3]) + number(inputs[:, 4:]), 4)

    def everything(self) -> Iterator[Rows]:
        return (_laid_out(digits(block // 1000, 3), digits(block, 3)) for block in blocks(1_000_000))

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """Change one digit so that its column carries if it did not, and does not if it did."""
        rows = np.arange(len(inputs))
        column = rng.integers(3, size=len(inputs))
        side = rng.integers(2, size=len(inputs))
        changed = column + 4 * side
        other_digit = inputs[rows, column + 4 * (1 - side)]
        carried = carries(inputs)
        carried_in = np.pad(carried[:, 1:], [(0, 0), (0, 1)])
        least_that_carries = 10 - other_digit - carried_in[rows, column]
        low = np.where(carried[rows, column], 0, least_that_carries)
        high = np.where(carried[rows, column], least_that_carries, 10)
        drawn = rng.integers(low, np.maximum(high, low + 1))
        partners = inputs.copy()
        partners[rows, changed] = np.where(low < high, drawn, inputs[rows, changed])
        return partners

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        return {"a": slice(0, 3), "plus": 3, "b": slice(4, 7)}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        carried = carries(inputs)
        passed_on = (carried & (column_sums(inputs) == 9)).sum(1)
        return {"carry": np.array(CARRY_CLASSES)[np.where(carried.any(1), 1 + passed_on, 0)]}

    def probe_labels(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        return {f"{column}_carry": carried for column, carried in zip(COLUMNS, carries(inputs).T, strict=True)}

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"operator": [PLUS]}

    def encode(self, text: str) -> list[int]:
        match = re.fullmatch(r"\s*([0-9]{1,3})\s*\+\s*([0-9]{1,3})\s*=?\s*", text)
        if not match:
            raise InputError(f"expected a sum of two numbers below 1000, such as 491+112, not {text!r}")
        return super().encode(f"{match[1]:0>3}+{match[2]:0>3}")

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        """A spreadsheet drops leading zeros, so `603` is `0603`."""
        return super().encode_answer(prompt, answer.strip().zfill(4))


def column_sums(inputs: Rows) -> Rows:
    """Of the hundreds, tens and units."""
    return inputs[:, :3] + inputs[:, 4:]


def carries(inputs: Rows) -> NDArray[np.bool_]:
    """Whether the hundreds, tens and units columns each carry."""
    a = number(inputs[:, :3])[:, None]
    b = number(inputs[:, 4:])[:, None]
    moduli = np.array([1000, 100, 10])
    return a % moduli + b % moduli >= moduli


def _laid_out(a: Rows, b: Rows) -> Rows:
    return np.column_stack([a, np.full(len(a), PLUS), b])
