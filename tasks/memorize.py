"""One sentence, learnt by heart a character at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from interp.data.ids import padded
from interp.errors import InputError
from interp.models.config import Config
from interp.models.tokens import PAD
from tasks.recipe import Recipe
from tasks.task import END, START, Rows, Split, Task

MASKED = 3
LONGEST = 1000


@dataclass(frozen=True)
class Memorize(Task):
    """The rest of one sentence: an empty prompt gives all of it."""

    sentence: str = "Small models keep no secrets from a patient reader."
    masked: bool = False
    """Whether the loss leaves out the first three characters. The model still reads them, as its prompt."""

    separator = ""

    def __post_init__(self) -> None:
        if not MASKED < len(self.sentence) <= LONGEST:
            raise InputError(f"sentence must have {MASKED + 1} to {LONGEST} characters, not {len(self.sentence)}")

    def tokens(self) -> Sequence[str]:
        return [START, END, *sorted(set(self.sentence))]

    def config(self) -> Config:
        n_ctx = len(self.sentence) + 1
        return Config(d_vocab=len(self.tokens()), n_ctx=n_ctx, d_model=128, n_layers=1, n_heads=4, d_head=32, d_mlp=512)

    def recipe(self) -> Recipe:
        return Recipe(steps=300, batch_size=1, pool=1, lr=1e-2, weight_decay=0, warmup=20, beta2=0.95, eval_every=10)

    def draw(self, count: int, rng: Generator) -> Rows:
        return np.tile(self._example(), (count, 1))

    def inputs(self, split: Split, count: int, rng: Generator) -> Rows:
        return self._example()

    def everything(self) -> Iterator[Rows]:
        yield self._example()

    def split_of(self, inputs: Rows) -> NDArray[np.int64]:
        return np.zeros(len(inputs), dtype=np.int64)

    def solve(self, inputs: Rows) -> Rows:
        whole = self.encode_answer("", self.sentence)
        return padded([whole[given - 1 :] for given in (inputs != PAD).sum(1)]).numpy()

    def corrupt(self, inputs: Rows, rng: Generator) -> Rows:
        raise InputError("memorize has one example, so it has no clean and corrupt pairs")

    def warnings(self) -> tuple[str, ...]:
        return ("Every split is the one training sentence, so this measures recall and not generalisation.",)

    def longest_answer(self) -> int:
        return len(self.sentence) + 1

    def encode(self, text: str) -> list[int]:
        """Spaces are characters like any other, so the text is taken as it is."""
        if len(text) > len(self.sentence):
            raise InputError(f"a prompt can have {len(self.sentence)} characters, but {text!r} has {len(text)}")
        return [self.tokens().index(START), *self._lookup(text)]

    def show(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens).removeprefix(START)

    def _lookup(self, text: str) -> list[int]:
        known = self.tokens()
        if unknown := [character for character in text if character not in known]:
            raise InputError(
                f"{unknown[0]!r} in {text!r} is not one of this model's characters: {''.join(known[2:])!r}"
            )
        return [known.index(character) for character in text]

    def _example(self) -> Rows:
        return np.array([self.encode(self.sentence[:MASKED] if self.masked else "")])
