"""What a task is. Four methods are required; the rest have defaults."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, get_args

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from interp.data.batch import Batch, first_difference
from interp.data.ids import padded
from interp.errors import InputError, require_choice, shown, whole_number
from interp.models.config import Config
from interp.models.tokens import PAD, lengths, stacked, trimmed
from interp.models.weight_names import State
from tasks.lens_config import LensConfig, read_config
from tasks.recipe import Recipe

Rows = NDArray[np.int64]
"""Token ids, `[row, position]`, short rows filled on the right with -1."""

Split = Literal["train", "validation", "test"]
Place = int | slice | Rows
SPLITS: tuple[Split, ...] = get_args(Split)
START = "<start>"
END = "<end>"
"""Tokens with a meaning, if a task lists them: what a decoder begins with, and what ends an answer."""

MAX_EXAMPLES = 2_000_000


@dataclass(frozen=True)
class Task(ABC):
    """A task to train a small model on. Subclass it as a frozen dataclass, whose fields are its `--set` keys.

    Write `tokens`, `config`, `draw` and `solve`; the other methods have defaults. A report gives the first line of your
    class's docstring as the task.
    """

    separator: ClassVar[str] = " "
    """What is written between the tokens of an answer."""

    @abstractmethod
    def tokens(self) -> Sequence[str]:
        """The text of each token id."""

    @abstractmethod
    def config(self) -> Config | LensConfig:
        """The model's shape: a `Config`, or TransformerLens's own config.

        `n_ctx` must hold the input and all but the answer's last token.
        """

    @abstractmethod
    def draw(self, count: int, rng: Generator) -> Rows:
        """Random inputs, as validation and test should see them."""

    @abstractmethod
    def solve(self, inputs: Rows) -> Rows:
        """The answer to each input."""

    def recipe(self) -> Recipe:
        return Recipe()

    def prepared(self) -> Self:
        """The task with what it learns from its data before training, such as a vocabulary. It is saved with a run."""
        return self

    def draw_training(self, count: int, rng: Generator) -> Rows:
        """Random inputs to train on, where hard ones can be made common."""
        return self.draw(count, rng)

    def everything(self) -> Iterator[Rows]:
        """Every possible input, in blocks, if there are few enough."""
        raise InputError("this task has too many inputs, with these settings, to evaluate them all")

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        """A partner for each input. By default another input of its length."""
        order = np.lexsort((rng.random(len(inputs)), (inputs != PAD).sum(1)))
        return inputs[np.roll(order, 1)[order.argsort()]]

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        """Ways to split results, such as by carry class: a label for each input."""
        return {}

    def probe_labels(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        """More columns, for probes to read, such as each carry. Unlike `slices`, they do not split an evaluation."""
        return {}

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        """Names for places in the inputs: an index or a slice, or for each input an index, or a start and a stop."""
        return {}

    def classes(self) -> Mapping[str, Sequence[int]]:
        """Named classes of tokens, such as digits, for attention scores."""
        return {}

    def warnings(self) -> tuple[str, ...]:
        """What any result with these settings must say."""
        return ()

    def progress(self, row: Mapping[str, float]) -> str:
        """How well a model does, in a few words, from a row of its history."""
        return f"validation accuracy {row['validation_accuracy']:.4f}"

    def initialise(self, state: State, rng: Generator) -> State:
        """A chance to change the random initial weights."""
        return state

    def split_of(self, inputs: Rows) -> NDArray[np.int64]:
        """0 for training, 1 for validation, 2 for test: 80, 10 and 10% by a hash of the input, whatever the seed."""
        return np.maximum((row_hashes(inputs) % np.uint64(10)).astype(np.int64) - 7, 0)

    def inputs(self, split: Split, count: int, rng: Generator) -> Rows:
        """Up to `count` inputs of a split. Those for training may repeat; the others are distinct."""
        draw = self.draw_training if split == "train" else self.draw
        found = torch.empty(0, 1, dtype=torch.long)
        for _ in range(30):
            drawn = _rows("draw", draw(max(2 * count, 4096), rng))
            in_split = self.split_of(drawn.copy()) == SPLITS.index(split)
            found = stacked(found, torch.from_numpy(drawn[in_split]))
            if split != "train":
                _, first_occurrences = np.unique(row_hashes(found.numpy()), return_index=True)
                found = found[np.sort(first_occurrences)]
            if len(found) >= count:
                break
        return found[:count].numpy()

    def batch(self, inputs: Rows) -> Batch:
        """Inputs with their answers. A task's own methods are given copies, which they may change."""
        batch = self.questions(inputs)
        answers = _rows("solve", self.solve(_rows("inputs", inputs)), len(batch))
        return replace(batch, answers=trimmed(torch.from_numpy(answers)))

    def questions(self, inputs: Rows) -> Batch:
        """Inputs laid out for the model, with no answers."""
        batch = Batch.unanswered(trimmed(padded(inputs)).clone(), self, read_config(self.config))
        return replace(batch, metric="accuracy", classes=self.classes(), warnings=self.warnings())

    def data(self, split: Split = "test", examples: int = 1000, seed: int = 0) -> Batch:
        """Examples with their whole answers; fewer than asked if the split has no more."""
        return self.batch(self._sample(split, *check_sample(split, examples, seed)))

    def pairs(self, split: Split = "test", examples: int = 1000, seed: int = 0) -> Batch:
        """Clean and corrupt inputs, scored on the first token at which their answers differ."""
        examples, seed = check_sample(split, examples, seed)
        inputs = self._sample(split, 2 * examples, seed)
        partners = _rows("corrupt", self.corrupt(inputs.copy(), np.random.default_rng([seed, 3])), len(inputs))
        clean = self.batch(inputs)
        other = self.batch(partners)
        pairs, usable = first_difference(replace(clean, wrong=other.answers, corrupt=other.inputs, metric="logit_diff"))
        usable &= lengths(clean.inputs) == lengths(other.inputs)
        if not usable.any():
            raise InputError("this task gives no pairs of inputs of one length with different answers")
        return pairs[usable.nonzero()[:examples, 0]]

    def longest_answer(self) -> int:
        """How many tokens to generate, at most."""
        return self.batch(self.draw(256, np.random.default_rng(0))).answers.shape[1]

    def answer_limits(self, batch: Batch) -> torch.Tensor:
        """The same for each row, where it depends on the question."""
        return torch.full((len(batch),), self.longest_answer())

    def _sample(self, split: Split, examples: int, seed: int) -> Rows:
        inputs = self.inputs(split, examples, np.random.default_rng([seed, SPLITS.index(split)]))
        if not len(inputs):
            raise InputError(f"this task has no {split} examples with these settings")
        return inputs

    # A task is also its model's codec (interp.models.text.Codec).

    def _topic(self) -> str:
        """The first line of the class's docstring, which a report gives as the task."""
        name = type(self).__name__
        text = (type(self).__doc__ or "").partition("\n")[0].replace("`", "")
        return name if text.startswith(f"{name}(") else text  # a dataclass with no docstring is given its signature

    def encode(self, text: str) -> list[int]:
        """An input as a person would type it."""
        return self._lookup(text)

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        end = self.special("end")
        return self._lookup(answer) + ([] if end is None else [end])

    def decode(self, tokens: Sequence[int]) -> str:
        return self.separator.join(self.label(token) for token in tokens if token != self.special("end"))

    def show(self, tokens: Sequence[int]) -> str:
        """An input as a person would type it, where `decode` is for answers."""
        return self.decode(tokens)

    def label(self, token: int) -> str:
        return self.tokens()[token]

    def special(self, role: str) -> int | None:
        text = {"start": START, "end": END}.get(role, "")
        return self.tokens().index(text) if text in self.tokens() else None

    def _lookup(self, text: str) -> list[int]:
        ids = {token: index for index, token in enumerate(self.tokens())}
        if self.separator:
            words = (text if "," in ids else text.replace(",", " ")).split()
        else:
            words = re.findall("|".join([*map(re.escape, sorted(ids, key=len, reverse=True)), r"\S"]), text)
        for word in words:
            if word not in ids:
                known = list(ids) if len(ids) <= 16 else [*list(ids)[:3], "...", *list(ids)[-5:]]
                raise InputError(f"{word!r} in {text!r} is not one of this task's tokens: {' '.join(known)}")
        return [ids[word] for word in words]


def check_sample(split: Split, examples: int, seed: int) -> tuple[int, int]:
    """The examples and the seed, as Python's integers."""
    require_choice("split", split, SPLITS)
    if whole_number("examples", examples, 1) > MAX_EXAMPLES:
        raise InputError(f"examples must be 1 to {MAX_EXAMPLES:,}, not {examples}")
    return int(examples), whole_number("seed", seed, 0)


def require_flag(what: str, value: object) -> bool:
    """Text is refused, since `overwrite="no"` would be true."""
    if value is not None and (not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1)):
        raise InputError(f"{what} must be True or False, not {shown(value)}")
    return bool(value)


def _rows(method: str, given: object, count: int | None = None) -> Rows:
    """What one of a task's methods gave, as an array of our own."""
    if isinstance(given, np.ndarray):
        whole = given.dtype.kind in "bf" and (given % 1 == 0).all()
        given = np.array(given, dtype=np.int64 if whole else None)
    try:
        rows = padded(given).numpy().copy()
    except (InputError, TypeError, ValueError) as error:
        raise InputError(f"the task's {method} must give rows of token ids, not {shown(given)}") from error
    if count is not None and len(rows) != count:
        raise InputError(f"the task's {method} gave {len(rows):,} rows for {count:,} inputs")
    return rows


def row_hashes(inputs: Rows) -> NDArray[np.uint64]:
    """A hash of each row that ignores padding. Saved runs rely on it for their splits, so it must never change."""
    state = np.zeros(len(inputs), dtype=np.uint64)
    for column in inputs.T:
        mixed = state + column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        state = np.where(column == PAD, state, mixed ^ (mixed >> np.uint64(31)))
    return state


def digits(numbers: NDArray[np.int64], count: int, base: int = 10) -> Rows:
    """The last `count` digits of each number, most significant first."""
    return numbers[:, None] // base ** np.arange(count - 1, -1, -1) % base


def number(rows: Rows, base: int = 10) -> NDArray[np.int64]:
    """The inverse of `digits`."""
    return rows @ base ** np.arange(rows.shape[1] - 1, -1, -1)


def blocks(total: int, size: int = 250_000) -> Iterator[NDArray[np.int64]]:
    """The numbers below `total`, a block at a time."""
    return (np.arange(start, min(start + size, total)) for start in range(0, total, size))


def unbracketed(text: str) -> str:
    """Typed text without the spaces, brackets and final `=` around it."""
    text = text.strip().removesuffix("=").strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()") else text


def read_numbers(text: str, *, below: int, most: int) -> list[int]:
    """A list as a person would type it, such as `3 9 1` or `[3, 9, 1]`."""
    words = unbracketed(text).replace(",", " ").split()
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or int(word) >= below:
            raise InputError(f"{word!r} in {text!r} is not a whole number from 0 to {below - 1}")
    if not 1 <= len(words) <= most:
        raise InputError(f"this model takes 1 to {most} values, but {text!r} has {len(words)}")
    return [int(word) for word in words]
