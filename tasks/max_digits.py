"""The larger of two five-digit numbers, written a digit at a time."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.data.batch import Batch
from interp.errors import InputError
from interp.models.config import Config
from tasks.recipe import Recipe
from tasks.task import START, Place, Rows, Task, number, unbracketed

DIGITS = 5
OPEN = 10
COMMA = 11
EQUALS = 12
FIRST = slice(1, 1 + DIGITS)
SECOND = slice(2 + DIGITS, 2 + 2 * DIGITS)
"""Where the two numbers stand in `<start>12345,12399=`."""
_ALIKE_BY_PLACE = np.array([0, 0.3, 0.35, 0.45, 0.05])
"""How often a training pair agrees in a place after the deciding one. The last place misleads no later one."""


@dataclass(frozen=True)
class MaxDigits(Task):
    """The larger of two numbers below 100,000: `12345 12399` gives `12399`."""

    layers: int = 2
    heads: int = 2
    shared: int | None = None
    """Exactly how many leading digits a validation or test pair has in common; if not given, both are uniform."""
    scored: Literal["after", "before"] = "after"
    """Whether the answer is due after the second number or, which cannot work, before it."""

    separator = ""

    def __post_init__(self) -> None:
        if self.shared is not None and not 0 <= self.shared <= DIGITS:
            raise InputError(f"shared must be 0 to {DIGITS}, not {self.shared}")
        if min(self.layers, self.heads) < 1:
            raise InputError(f"layers and heads must be at least 1, not {self.layers} and {self.heads}")

    def tokens(self) -> Sequence[str]:
        return [*"0123456789", START, ",", "="]

    def config(self) -> Config:
        return Config(d_vocab=13, n_ctx=17, d_model=48, n_layers=self.layers, n_heads=self.heads, d_head=24, d_mlp=96)

    def recipe(self) -> Recipe:
        recipe = Recipe(
            steps=7000, batch_size=64, pool=450_000, optimizer="muon", lr=8e-3, decay_fraction=0.8, eval_every=350
        )
        if self.scored == "before":
            return replace(recipe, steps=600)
        if self.layers == self.heads == 1:  # it long gives the larger digit of each place, and only then improves
            return replace(recipe, steps=20_000, pool=1_000_000, lr=6e-3, weight_decay=0.03, eval_every=1000)
        return recipe

    def draw(self, count: int, rng: Generator) -> Rows:
        if self.shared is None:
            return _laid_out(*rng.integers(10, size=(2, count, DIGITS)))
        return _sharing(np.full(count, self.shared), rng)

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """Nine uniform pairs in ten are decided by their first digits, so later digits are made to decide as often.

        Each shortcut is then made to fail often. The deciding digits are close, and later ones favour the loser, so
        that summing differences fails. Digits recur, in the same place and in others, so that the last digit written
        does not tell which number won.
        """
        shape = (count, DIGITS)
        place = np.arange(DIGITS)
        shared = rng.choice(DIGITS + 1, size=(count, 1), p=[0.30, 0.23, 0.2, 0.11, 0.15, 0.01])
        one, other = _unequal_digits(count, rng)
        high = np.maximum(one, other)
        low = np.minimum(one, other)
        close = (place == shared) & (rng.random((count, 1)) < 0.3)
        low = np.where(close, high - 1, low)

        later = place > shared
        favours_loser = later & (rng.random(shape) < 0.65)
        alike = (place < shared) | (later & (rng.random(shape) < _ALIKE_BY_PLACE))
        winner = np.select([alike, favours_loser], [one, low], high)
        loser = np.select([alike, favours_loser], [one, high], low)
        first_wins = rng.random((count, 1)) < 0.5
        return _laid_out(np.where(first_wins, winner, loser), np.where(first_wins, loser, winner))

    def solve(self, inputs: Rows) -> Rows:
        a = inputs[:, FIRST]
        b = inputs[:, SECOND]
        return np.where((number(a) >= number(b))[:, None], a, b)

    def questions(self, inputs: Rows) -> Batch:
        batch = super().questions(inputs)
        if self.scored == "after":
            return batch
        return replace(batch, prompts=batch.prompts[:, : SECOND.start])

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """Exchange the two digits that decide, so that the other number wins and its later digits must be copied.

        Where the later digits are alike that would leave the answer as it was, so the winning digit changes too.
        """
        a = inputs[:, FIRST].copy()
        b = inputs[:, SECOND].copy()
        rows = np.arange(len(inputs))
        place = np.minimum(shared_digits(inputs), DIGITS - 1)
        a_digit = a[rows, place]
        b_digit = b[rows, place]
        rest_alike = (a != b).sum(1) <= 1
        high = np.maximum(a_digit, b_digit)
        high = np.where(rest_alike, high % 9 + 1, high)
        low = np.where(rest_alike, rng.integers(high), np.minimum(a_digit, b_digit))
        a_won = a_digit >= b_digit
        a[rows, place] = np.where(a_won, low, high)
        b[rows, place] = np.where(a_won, high, low)
        return _laid_out(a, b)

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        return {"a": FIRST, "b": SECOND}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        """None for prompts that stop before the second number."""
        return {"shared": shared_digits(inputs)} if inputs.shape[1] >= SECOND.stop else {}

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"marker": [OPEN, COMMA, EQUALS]}

    def warnings(self) -> tuple[str, ...]:
        if self.scored == "after":
            return ()
        return ("The answer is scored before the second number is visible, so about half of the answers is the limit.",)

    def encode(self, text: str) -> list[int]:
        match = re.fullmatch(r"([0-9]{1,5})(?:\s*,\s*|\s+)([0-9]{1,5})", unbracketed(text))
        if not match:
            raise InputError(f"expected two whole numbers from 0 to 99999, such as 12345 12399, not {text!r}")
        return super().encode(f"{START}{match[1]:0>5},{match[2]:0>5}=")

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        """A spreadsheet drops leading zeros, so `603` is `00603`."""
        return super().encode_answer(prompt, answer.strip().zfill(DIGITS))

    def show(self, tokens: Sequence[int]) -> str:
        return f"{self.decode(tokens[FIRST])} {self.decode(tokens[SECOND]):?<{DIGITS}}"


def shared_digits(inputs: Rows) -> NDArray[np.int64]:
    """How many leading digits the two numbers have in common."""
    return (inputs[:, FIRST] == inputs[:, SECOND]).cumprod(1).sum(1)


def _unequal_digits(count: int, rng: Generator) -> tuple[Rows, Rows]:
    """Two different digits for each place. Most rows take all theirs from a set of two to four."""
    set_sizes = rng.choice([2, 3, 4, 10, 10], size=(count, 1))
    shuffled = rng.random((count, 10)).argsort(1)
    one = rng.integers(set_sizes, size=(count, DIGITS))
    other = (one + rng.integers(1, set_sizes, size=one.shape)) % set_sizes
    return np.take_along_axis(shuffled, one, 1), np.take_along_axis(shuffled, other, 1)


def _sharing(shared: NDArray[np.int64], rng: Generator) -> Rows:
    a, b = rng.integers(10, size=(2, len(shared), DIGITS))
    b = np.where(np.arange(DIGITS) == shared[:, None], (a + rng.integers(1, 10, size=a.shape)) % 10, b)
    return _laid_out(a, np.where(np.arange(DIGITS) < shared[:, None], a, b))


def _laid_out(a: Rows, b: Rows) -> Rows:
    return np.column_stack([np.full(len(a), OPEN), a, np.full(len(a), COMMA), b, np.full(len(a), EQUALS)])
