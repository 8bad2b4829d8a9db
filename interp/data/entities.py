"""What each prompt is about, as a column names it or as the text shows it.

In "The city of Lyon is in France" and "The city of Lyon is in Peru", most words are those of every prompt. What is left
are the slots, "Lyon" and "France". A slot, or a column, is an entity if several prompts share each of its values.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd

from interp.data.labels import Numbers, as_text
from interp.errors import shown

Phrase = tuple[str, ...]

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s.'\u2019-]")
"""Chinese and Japanese have no spaces, so each character is a word. Punctuation inside names is passed over."""
_FEWEST_ENTITIES = 5
_LEAST_SHARED = 1 / 3
"""Of the prompts, the share whose entity another prompt must have too."""
_LEAST_INFORMATION = 0.3
"""Of what tells a prompt from the others, the share that its entity must hold. One of six random slots is none."""


@dataclass(frozen=True, eq=False)
class Entities:
    numbers: Numbers
    description: str
    column: str | None = None


def possible_entities(table: pd.DataFrame) -> Iterator[Entities]:
    """From the columns whose values stand in the prompts of `table.clean`, and then from the prompts alone."""
    prompts = table.clean.map(str)
    yield from _in_columns(table.drop(columns=["clean", "answer"]), prompts)
    yield from _in_text(prompts)


def numbered(values: Sequence[str]) -> Numbers:
    """Equal values share a number, and each empty one has its own."""
    keys = [value or row for row, value in enumerate(values)]
    return pd.factorize(pd.Series(keys, dtype=object))[0]


def _in_columns(columns: pd.DataFrame, prompts: pd.Series) -> list[Entities]:
    """In the order in which they stand in the prompts."""
    found = []
    is_first_copy = ~prompts.duplicated().to_numpy()
    for name, column in columns.items():
        values = [as_text(value).strip().casefold() for value in column]
        starts = np.array([prompt.casefold().find(value) for prompt, value in zip(prompts, values, strict=True)])
        numbers = numbered(values)
        if (starts >= 0).mean() >= 0.9 and _recur(numbers[is_first_copy]):
            found.append((starts.mean(), Entities(numbers, f"the column {name}", str(name))))
    return [entities for _, entities in sorted(found, key=lambda each: each[0])]


def _in_text(prompts: pd.Series) -> Iterator[Entities]:
    prompt_numbers, distinct = pd.factorize(prompts)
    corpus = _Corpus.of(distinct)
    for choose in (_first, _second, _last, _rarest):
        names = corpus.entity_names(choose)
        if names is not None:
            example = next(name for name, count in Counter(names).items() if name and count > 1)
            yield Entities(numbered(names)[prompt_numbers], f"the entity in the prompt, such as {shown(example)}")


Choice = Callable[[list[Phrase], Counter[Phrase]], Phrase]
"""One of a prompt's slots, given how many prompts have each phrase."""


@dataclass(frozen=True, eq=False)
class _Corpus:
    prompts: list[list[str]]
    frequency: Counter[str]
    """How many prompts have each word."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "_Corpus":
        prompts = [_WORD.findall(text) for text in texts]
        return cls(prompts, Counter(word for words in prompts for word in set(words)))

    def entity_names(self, choose: Choice) -> list[str] | None:
        """Each prompt's, if this slot holds entities.

        With many templates, their words are rare too, and cling to the entity. So a second try takes rarer words alone.
        """
        best = None
        for commonest in (max(2, len(self.prompts) // 10), max(8, len(self.prompts) // 40)):
            slots = [self._slots(words, commonest) for words in self.prompts]
            counts = Counter(phrase for own in slots for phrase in set(own))
            phrases = [choose(own, counts) if own else () for own in slots]
            names = [" ".join(phrase) for phrase in phrases]
            numbers = numbered(names)
            if not _recur(numbers) or self._share_of_information(phrases) < _LEAST_INFORMATION:
                continue
            if best is None or numbers.max() < 0.75 * numbered(best).max():
                best = names
        return best

    def _slots(self, words: list[str], commonest: int) -> list[Phrase]:
        runs = groupby(words, key=lambda word: self.frequency[word] <= commonest)
        return [tuple(run) for is_rare, run in runs if is_rare]

    def _share_of_information(self, phrases: list[Phrase]) -> float:
        return sum(map(self._information, phrases)) / sum(map(self._information, self.prompts))

    def _information(self, words: Sequence[str]) -> float:
        return sum(math.log(len(self.prompts) / self.frequency[word]) for word in set(words))


def _first(slots: list[Phrase], counts: Counter[Phrase]) -> Phrase:
    return slots[0]


def _second(slots: list[Phrase], counts: Counter[Phrase]) -> Phrase:
    return slots[1] if len(slots) > 1 else ()


def _last(slots: list[Phrase], counts: Counter[Phrase]) -> Phrase:
    return slots[-1]


def _rarest(slots: list[Phrase], counts: Counter[Phrase]) -> Phrase:
    """For templates that put the entity in different places."""
    return min((phrase for phrase in slots if counts[phrase] > 1), key=counts.__getitem__, default=())


def _recur(numbers: Numbers) -> bool:
    """Whether many values each belong to several of these distinct prompts."""
    sizes = np.bincount(numbers)
    shared = sizes[sizes > 1]
    return len(shared) >= _FEWEST_ENTITIES and shared.sum() >= _LEAST_SHARED * len(numbers)
