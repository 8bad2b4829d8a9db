"""Arithmetic modulo `p`, written as characters or as one token a number."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.errors import InputError, require_choice
from interp.models.config import Config
from interp.models.tokens import PAD
from tasks.recipe import Recipe
from tasks.task import END, SPLITS, Place, Rows, Split, Task, blocks, digits, number

Numbers = NDArray[np.int64]
Operation = Literal["add", "sub", "mul", "div", "pow", "poly"]

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "^", "poly": "#"}
BLANK = "<blank>"
"""Stands for an operand's leading zeros, so that each digit has a fixed position."""
MAX_MODULUS = 2000
"""The splits are a shuffle of the whole table, which has `p * p` cells."""


@dataclass(frozen=True)
class Modular(Task):
    """Arithmetic modulo p: with op=sub and p=97, `5-7=` gives `95`.

    `poly`, written `a#b`, is a² + ab + b². The table is split 50/25/25, the same way for every seed.
    """

    op: Operation = "add"
    p: int = 97
    layers: int = 1
    form: Literal["characters", "numbers"] = "characters"
    """`numbers` is one token a number, on a model without norms: the form that groks."""

    separator = ""

    def __post_init__(self) -> None:
        require_choice("op", self.op, SYMBOLS)
        require_choice("form", self.form, ("characters", "numbers"))
        if not 3 <= self.p <= MAX_MODULUS:
            raise InputError(f"p must be 3 to {MAX_MODULUS}, not {self.p}")
        if self.layers < 1:
            raise InputError(f"layers must be at least 1, not {self.layers}")
        factor = least_factor(self.p)
        if self.op == "div" and factor < self.p:
            raise InputError(f"division needs a prime modulus, but p={self.p} is {factor} times {self.p // factor}")

    def tokens(self) -> Sequence[str]:
        signs = [SYMBOLS[self.op], "="]
        if self.form == "numbers":
            return [*map(str, range(self.p)), *signs]
        return [*"0123456789", *signs, BLANK, END]

    def config(self) -> Config:
        return Config(
            d_vocab=len(self.tokens()),
            n_ctx=4 if self.form == "numbers" else 3 * self._width + 2,
            d_model=128,
            n_layers=self.layers,
            n_heads=4,
            d_head=32,
            d_mlp=512,
            normalization_type=None if self.form == "numbers" else "LN",
        )

    def recipe(self) -> Recipe:
        pool = self._size // 2
        if self.form == "numbers":
            return Recipe(
                steps=1600,
                batch_size=1024,
                pool=pool,
                lr=5e-3,
                weight_decay=0.5,
                warmup=10,
                decay_fraction=0.25,
                clip=None,
                embed_std=0.07,
                init_std=0.07,
                eval_every=25,
                checkpoint_every=50,
            )
        steps = 1000
        if self.layers == 1:
            steps = 2500 if self._width <= 2 else 3500
        return Recipe(
            steps=steps,
            pool=pool,
            optimizer="muon",
            lr=1e-2,
            weight_decay=0.3,
            other_decay=0.1,
            eval_every=steps // 10,
        )

    def draw(self, count: int, rng: Generator) -> Rows:
        return self._problems(rng.integers(self._size, size=count))

    def everything(self) -> Iterator[Rows]:
        return map(self._problems, blocks(self._size))

    def split_of(self, inputs: Rows) -> Numbers:
        a, b = self.operands(inputs)
        return _splits(self._size)[(b - self._least_b) * self.p + a]

    def inputs(self, split: Split, count: int, rng: Generator) -> Rows:
        """Each example at most once, in training too."""
        cells = np.flatnonzero(_splits(self._size) == SPLITS.index(split))
        return self._problems(rng.permutation(cells)[:count])

    def solve(self, inputs: Rows) -> Rows:
        results = self.apply(*self.operands(inputs))
        if self.form == "numbers":
            return results[:, None]
        length = self._lengths(results)[:, None]
        place = np.arange(self._width + 1)
        written = digits(results * 10 ** (self._width + 1 - length[:, 0]), self._width + 1)
        return np.select([place < length, place == length], [written, self.tokens().index(END)], PAD)

    def named_positions(self, inputs: Rows) -> Mapping[str, Place]:
        operator, equals = ((inputs == token).argmax(1) for (token,) in self.classes().values())
        return {"a": np.c_[0 * operator, operator], "operator": operator, "b": np.c_[operator + 1, equals]}

    def slices(self, inputs: Rows) -> Mapping[str, NDArray[np.generic]]:
        a, b = self.operands(inputs)
        kinds = np.select([(a == 0) | (b == 0), a == b], ["one is zero", "equal"], "other")
        return {"operands": kinds, "answer digits": self._lengths(self.apply(a, b)).astype(str)}

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"operator": [self.tokens().index(SYMBOLS[self.op])], "equals": [self.tokens().index("=")]}

    def apply(self, a: Numbers, b: Numbers) -> Numbers:
        """The operation on numbers below `p`."""
        if self.op == "pow":
            return _power(a, b, self.p)
        if self.op == "div":
            return a * _power(b, np.full_like(b, self.p - 2), self.p) % self.p  # Fermat's little theorem
        return {"add": a + b, "sub": a - b, "mul": a * b, "poly": a * a + a * b + b * b}[self.op] % self.p

    def laid_out(self, a: Numbers, b: Numbers) -> Rows:
        """The input `a op b =` for each pair."""
        symbol, equals = (np.full(len(a), self.tokens().index(sign)) for sign in (SYMBOLS[self.op], "="))
        return np.column_stack([self._written(a), symbol, self._written(b), equals])

    def operands(self, inputs: Rows) -> tuple[Numbers, Numbers]:
        """The inverse of `laid_out`."""
        if self.form == "numbers":
            return inputs[:, 0], inputs[:, 2]
        values = np.where(inputs < 10, inputs, 0)
        return number(values[:, : self._width]), number(values[:, self._width + 1 : 2 * self._width + 1])

    def encode(self, text: str) -> list[int]:
        symbol = SYMBOLS[self.op]
        match = re.fullmatch(rf"\s*([0-9]{{1,9}})\s*{re.escape(symbol)}\s*([0-9]{{1,9}})\s*=?\s*", text)
        if not match or max(map(int, match.groups())) >= self.p:
            raise InputError(f"expected two numbers below {self.p}, as in 1{symbol}2=, not {text!r}")
        a, b = map(int, match.groups())
        if b < self._least_b:
            raise InputError(f"{text!r} divides by zero")
        return self.laid_out(np.array([a]), np.array([b]))[0].tolist()

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", answer) or int(answer) >= self.p:
            raise InputError(f"expected an answer below {self.p}, not {answer!r}")
        return super().encode_answer(prompt, str(int(answer)))

    def decode(self, tokens: Sequence[int]) -> str:
        return super().decode(tokens).replace(BLANK, "")

    def longest_answer(self) -> int:
        return 1 if self.form == "numbers" else self._width + 1

    @property
    def _width(self) -> int:
        return len(str(self.p - 1))

    @property
    def _least_b(self) -> int:
        return int(self.op == "div")

    @property
    def _size(self) -> int:
        return self.p * (self.p - self._least_b)

    def _problems(self, cells: Numbers) -> Rows:
        return self.laid_out(cells % self.p, cells // self.p + self._least_b)

    def _lengths(self, numbers: Numbers) -> Numbers:
        return 1 + (numbers[:, None] >= 10 ** np.arange(1, self._width)).sum(1)

    def _written(self, numbers: Numbers) -> Rows:
        if self.form == "numbers":
            return numbers[:, None]
        leading = np.arange(self._width) < self._width - self._lengths(numbers)[:, None]
        return np.where(leading, self.tokens().index(BLANK), digits(numbers, self._width))


def least_factor(n: int) -> int:
    """`n` itself if it is prime."""
    return next((factor for factor in range(2, math.isqrt(n) + 1) if n % factor == 0), n)


def _power(base: Numbers, exponent: Numbers, p: int) -> Numbers:
    result = np.ones_like(base)
    for bit in range(p.bit_length()):
        result = np.where(exponent >> bit & 1, result * base % p, result)
        base = base * base % p
    return result


@lru_cache(maxsize=4)
def _splits(size: int) -> Numbers:
    """The split of each cell of the table. Saved runs rely on it, and NumPy never changes `RandomState`'s stream."""
    splits = np.empty(size, dtype=np.int64)
    shuffled_cells = np.random.RandomState(42).permutation(size)
    splits[shuffled_cells] = np.digitize(np.arange(size), [size // 2, size // 2 + size // 4])
    return splits
