"""Translation of real sentences, word by word, on the encoder-decoder."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self
from warnings import warn

import numpy as np
from numpy.random import Generator
from torch import Tensor

from interp.data.batch import Batch
from interp.data.ids import padded
from interp.errors import InputError
from interp.measure.generation import check_beam
from interp.models.config import Config
from interp.models.tokens import lengths
from interp.textfiles import MAX_ROWS
from tasks import corpus
from tasks.bleu import tokeniser_for
from tasks.recipe import Recipe
from tasks.task import END, SPLITS, START, Rows, Split, Task, check_sample

UNKNOWN = "<unk>"
CONTEXT = 100
MOST_WORDS = 30_000
"""The most tokens in a sentence, and the most words that are kept of each language."""

_SAMPLE = 1000
_WORD = re.compile(r"\w+(?:(?:[-']|(?<=\d)[.,](?=\d))\w+)*|\S")


@dataclass(frozen=True)
class Translation(Task):
    """German to English: `Eine Frau putzt ein Fenster.` gives `a woman is cleaning a window.`"""

    data_: str | None = None
    """Set as `data`: a folder of parallel text. If not given, Multi30k is downloaded."""
    source: str = "de"
    target: str = "en"
    test: str = "test"
    """How the names of the test files begin, if the folder has several."""
    attention: Literal["dot", "mean", "dummy"] = "dot"
    beam: int = 1
    source_words: tuple[str, ...] = field(default=(), repr=False)
    """Those that the target language lacks."""
    target_words: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_beam(self.beam)
        if self.source.lower() == self.target.lower():
            raise InputError(f"source and target must differ, but both are {self.source!r}")

    def prepared(self) -> Self:
        """With the words that the training text has twice or more."""
        task = self
        if self.data_:
            task = replace(self, data_=str(Path(self.data_).resolve()))
        if task.target_words:
            return task
        pairs, notes = task.sentences("train")
        for language, side in zip((self.source, self.target), zip(*pairs, strict=True), strict=True):
            if tokeniser_for(side[:_SAMPLE]) != "13a" and np.median([len(text.split()) for text in side]) == 1:
                notes.append(f"The {language} text has no spaces, so whole clauses are tokens; split it into words.")
        for note in notes:
            warn(note, stacklevel=2)
        source, target = (_common_words(side) for side in zip(*pairs, strict=True))
        if not source or not target:
            raise InputError("no word occurs twice in the training text, so there is nothing to learn from")
        return replace(task, source_words=tuple(sorted({*source} - {*target})), target_words=tuple(sorted(target)))

    def tokens(self) -> Sequence[str]:
        return self._tokens

    def config(self) -> Config:
        return Config(
            d_vocab=len(self._tokens),
            d_vocab_out=len(self._tokens) - len(self.source_words),
            n_ctx=CONTEXT,
            d_model=128,
            n_layers=2,
            n_heads=4,
            d_head=32,
            d_mlp=256,
            positional_embedding_type="sinusoidal",
            architecture="encoder-decoder",
            n_encoder_layers=3,
            cross_attention=self.attention,
            summary=True,
        )

    def recipe(self) -> Recipe:
        return Recipe(
            steps=1400,
            batch_size=128,
            pool=MAX_ROWS,
            optimizer="muon",
            lr=4e-3,
            dropout=0.15,
            label_smoothing=0.1,
            tied=True,
            bucket=True,
            embed_std=0.7,
            eval_every=200,
            checkpoint_every=200,
        )

    def sentences(self, split: Split, examples: int | None = None, seed: int = 0) -> tuple[corpus.Pairs, list[str]]:
        """A split's pairs, or a sample of them, as the files have them; and a note if some had to be left out."""
        folder = Path(self.data_) if self.data_ else corpus.multi30k()
        every = corpus.read_split(folder, (self.source.lower(), self.target.lower()), split, self.test)
        pairs = [pair for pair in every if all(0 < len(words(text)) < CONTEXT for text in pair)]
        fault = f"a side that is empty or has {CONTEXT} or more tokens"
        if not every:
            raise InputError(f"{folder} has no {split} pairs")
        if not pairs:
            raise InputError(f"{folder} has no {split} pairs but those with {fault}")
        notes = []
        if len(pairs) < len(every):
            notes.append(f"{len(every) - len(pairs):,} of {len(every):,} {split} pairs are left out, for {fault}.")
        rows = np.random.default_rng([seed, SPLITS.index(split)]).permutation(len(pairs))[:examples]
        return [pairs[row] for row in sorted(rows)], notes

    def data(self, split: Split = "test", examples: int = 1000, seed: int = 0) -> Batch:
        pairs, notes = self.sentences(split, *check_sample(split, examples, seed))
        batch = self.questions(padded([self.encode(source) for source, _ in pairs]).numpy())
        answers = padded([self.encode_answer(*pair) for pair in pairs])
        return replace(batch, answers=answers, metric="logprob", warnings=tuple(notes))

    def pairs(self, split: Split = "test", examples: int = 1000, seed: int = 0) -> Batch:
        raise InputError("translation has no clean and corrupt pairs of its own; give a prompt file that has some")

    def draw(self, count: int, rng: Generator) -> Rows:
        sources = self.data("train", MAX_ROWS).inputs.numpy()
        return sources[rng.integers(len(sources), size=count)]

    def solve(self, inputs: Rows) -> Rows:
        raise InputError("a sentence has no one right translation; data() has the corpus's")

    def answer_limits(self, batch: Batch) -> Tensor:
        return 2 * lengths(batch.inputs) + 5

    def progress(self, row: Mapping[str, float]) -> str:
        return f"validation loss {row['validation_loss']:.3f}"

    def classes(self) -> Mapping[str, Sequence[int]]:
        return {"unknown": [self._ids[UNKNOWN]]}

    def encode(self, text: str) -> list[int]:
        longest = 100 * CONTEXT
        found = words(text[:longest])
        if len(text) > longest or len(found) > CONTEXT:
            raise InputError(f"a sentence can have {CONTEXT} words and marks, but {text[:40]!r}... has more")
        return [self._ids.get(word, self._ids[UNKNOWN]) for word in found]

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        outputs = len(self._tokens) - len(self.source_words)
        tokens = [token if token < outputs else self._ids[UNKNOWN] for token in self.encode(answer)]
        return [*tokens, self._ids[END]]

    def decode(self, tokens: Sequence[int]) -> str:
        """An unknown word is one mark, since BLEU's tokeniser would count `<unk>` as three words."""
        return re.sub(r" (?=[.,;:!?)])|(?<=\() ", "", super().decode(tokens)).replace(UNKNOWN, "\u2047")

    def special(self, role: str) -> int | None:
        return self._ids.get({"start": START, "end": END}.get(role, ""))

    @cached_property
    def _tokens(self) -> tuple[str, ...]:
        """The target's words come first, so that they alone are outputs."""
        return (START, END, UNKNOWN, *self.target_words, *self.source_words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self._tokens)}


def words(text: str) -> list[str]:
    """Lower-cased words and punctuation. `t-shirt`, `man's` and `1.5` are one each, as they are to BLEU's tokeniser."""
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())


def _common_words(sentences: Iterable[str]) -> list[str]:
    counts = Counter(word for sentence in sentences for word in words(sentence))
    return [word for word, count in counts.most_common(MOST_WORDS) if count > 1]
