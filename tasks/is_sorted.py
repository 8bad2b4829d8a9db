"""Whether a list is in order: trained on short lists, and tested on long ones under six kinds of position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from warnings import warn

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError, require_choice
from interp.models.config import Config
from interp.models.tokens import PAD
from tasks.recipe import Recipe
from tasks.task import Rows, Split, Task, read_numbers

VALUES = 100
LONGEST = 256
TRAINED = range(8, 17)
"""The lengths of training lists."""
VERDICTS = ("unsorted", "sorted")
"""The text of each class id. Min pooling takes the position that is least sure of the last."""

Positions = Literal["sinusoidal", "learned", "none", "alibi", "rotary", "local"]


@dataclass(frozen=True)
class IsSorted(Task):
    """Whether values from 0 to 99 never fall: `3 9 1` gives `unsorted`, and `1 3 3` gives `sorted`."""

    positions: Positions = "local"
    """`local` has no position embedding: a token sees only itself and the one before."""
    length: int | None = None
    """Of every validation or test list; if not given, and always in training, lists have 8 to 16 values."""
    negatives: Literal["shuffled", "one-swap"] = "shuffled"
    """How an unsorted validation or test list is made from a sorted one. Training has both kinds."""
    attention: Literal["causal", "bidirectional"] = "causal"
    """A causal mask is itself a sign of order. Without it and without positions, a model cannot see order at all."""

    def __post_init__(self) -> None:
        if self.length is not None and not 2 <= self.length <= LONGEST:
            raise InputError(f"length must be 2 to {LONGEST}, not {self.length}")

    def tokens(self) -> Sequence[str]:
        return [str(value) for value in range(VALUES)]

    def config(self) -> Config:
        """One layer in which each token gives a verdict, of which the least sure of `sorted` counts."""
        shape = Config(d_vocab=VALUES, n_ctx=LONGEST, d_model=32, n_layers=1, n_heads=4, d_head=8, d_mlp=64)
        return replace(
            shape,
            architecture="classifier",
            d_vocab_out=2,
            pooling="min",
            attention_dir=self.attention,
            positional_embedding_type={"learned": "standard", "local": "none"}.get(self.positions, self.positions),
            window_size=2 if self.positions == "local" else None,
        )

    def recipe(self) -> Recipe:
        return Recipe(steps=3000, batch_size=64, optimizer="muon", lr=5e-3, embed_std=0.01, eval_every=300)

    def draw(self, count: int, rng: Generator) -> Rows:
        lengths = self._draw_lengths(count, rng)
        lists = _in_order(rng.integers(VALUES, size=(count, lengths.max())), lengths)
        lists[1::2] = self._spoilt(lists[1::2], rng)
        return lists

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """Neighbours in a long list are equal or differ by 1, so short lists from narrow ranges are made common."""
        span = rng.choice([3, 6, 12, 25, 50, VALUES, VALUES], size=(count, 1))
        low = np.clip(rng.integers(-span // 2, VALUES - span // 2), 0, VALUES - span)
        values = low + rng.integers(span, size=(count, TRAINED[-1]))
        lists = _in_order(values, rng.choice(TRAINED, size=count))
        is_shuffled = rng.random((count // 2, 1)) < 0.5
        shuffled = _shuffled(lists[1::2], rng)
        swapped = _swapped(lists[1::2], rng)
        lists[1::2] = np.where(is_shuffled, shuffled, swapped)
        return lists

    def inputs(self, split: Split, count: int, rng: Generator) -> Rows:
        """Sorted and unsorted lists by turns, so that any constant verdict scores one half."""
        spare = 10 * int(count**0.5) + count // 50 + 40
        found = super().inputs(split, count + spare, rng)
        verdicts = self.solve(found)[:, 0]
        turns = zip(np.flatnonzero(verdicts), np.flatnonzero(1 - verdicts), strict=False)
        return found[np.array(list(turns)).ravel()[:count]]

    def solve(self, inputs: Rows) -> Rows:
        return ((np.diff(inputs) >= 0) | (inputs[:, 1:] == PAD)).all(1, keepdims=True).astype(np.int64)

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """The same values, out of order if they were in order, and in order if they were not."""
        return np.where(self.solve(inputs), self._spoilt(inputs, rng), _in_order(inputs, (inputs != PAD).sum(1)))

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        return {"answer": np.array(VERDICTS)[self.solve(inputs)[:, 0]], "length": (inputs != PAD).sum(1)}

    def warnings(self) -> tuple[str, ...]:
        if self.positions != "learned" or (self.length or 0) <= TRAINED[-1]:
            return ()
        return (
            f"Learned positions were trained on lists of up to {TRAINED[-1]} values. In a list of {self.length}, "
            "the later positions have embeddings that training never used.",
        )

    def encode(self, text: str) -> list[int]:
        values = read_numbers(text, below=VALUES, most=LONGEST)
        for message in replace(self, length=max(len(values), 2)).warnings():
            warn(message, stacklevel=2)
        return values

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        verdict = answer.strip().lower()
        require_choice("answer", verdict, VERDICTS)
        return [VERDICTS.index(verdict)]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(VERDICTS[token] for token in tokens)

    def show(self, tokens: Sequence[int]) -> str:
        return " ".join(map(self.label, tokens))

    def _draw_lengths(self, count: int, rng: Generator) -> NDArray[np.int64]:
        if self.length:
            return np.full(count, self.length)
        return rng.choice(TRAINED, size=count)

    def _spoilt(self, lists: Rows, rng: Generator) -> Rows:
        if self.negatives == "shuffled":
            return _shuffled(lists, rng)
        return _swapped(lists, rng)


def _in_order(values: Rows, lengths: NDArray[np.int64]) -> Rows:
    """The first `lengths` values of each row, sorted."""
    real = np.arange(values.shape[1]) < lengths[:, None]
    return np.where(real, np.sort(np.where(real, values, VALUES)), PAD)


def _shuffled(lists: Rows, rng: Generator) -> Rows:
    return np.take_along_axis(lists, (rng.random(lists.shape) + (lists == PAD)).argsort(), 1)


def _swapped(lists: Rows, rng: Generator) -> Rows:
    """One pair of rising neighbours exchanged, if there is one."""
    rising = np.diff(lists) > 0
    swapped = lists.copy()
    rows = np.flatnonzero(rising.any(1))
    place = (rng.random(rising.shape) + rising).argmax(1)[rows]
    swapped[rows, place] = lists[rows, place + 1]
    swapped[rows, place + 1] = lists[rows, place]
    return swapped
