"""What `steer` contrasts when there are no corrupt prompts: two answers to each prompt, or two classes of text."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from analyses.common.evaluator import Evaluator
from analyses.common.place_choice import choose_places, rows_of
from interp.data.batch import Batch
from interp.data.labels import Labels
from interp.edits.positions import Positions, as_indices
from interp.errors import InputError, option, shown
from interp.measure.contrasts import Vector, answer_differences, class_differences, differing_tokens
from interp.measure.metrics import MetricSpec
from interp.measure.own_answers import with_own_answers
from interp.measure.places import Place
from interp.models.feed import GENERATED
from interp.models.sites import Names
from interp.models.tokens import PAD, lengths
from interp.report.words import percent

_MOST_OPTIONS = 5
_LOPSIDED = 0.2
"""By this share of the examples, an option may be right more often than wrong before that is worth a warning."""
_REPLY = 16
"""How many tokens the model writes for a row with no answer."""


class Contrast(ABC):
    """How a direction is found, and what shows whether it works."""

    @abstractmethod
    def places(self, evaluator: Evaluator, components: Names | None, positions: Positions) -> list[Place]:
        """Where the activations are read."""

    @abstractmethod
    def vectors(self, evaluator: Evaluator, places: Sequence[Place]) -> list[Vector]: ...

    @abstractmethod
    def classes(self, batch: Batch) -> Labels | None:
        """The kinds of example that both sides of a split should have alike, and that each get their own figure."""

    @abstractmethod
    def summary(self) -> dict[str, Any]: ...

    def rows(self, places: Sequence[Place]) -> pd.DataFrame:
        """What the result calls the places."""
        return rows_of(places)

    def scored(self, evaluator: Evaluator) -> Batch:
        """The examples with the answers that the metric reads."""
        return evaluator.batch

    def signs(self, batch: Batch) -> np.ndarray | None:
        """-1 for an example that is favoured by subtracting the direction. None if adding it should favour all."""
        return None

    def warnings(self, batch: Batch) -> list[str]:
        """Of the examples that the directions are found on."""
        return []

    @property
    def has_a_better_side(self) -> bool:
        """If not, a direction that lowers the metric works as well as one that raises it."""
        return True


def choose_contrast(evaluator: Evaluator, label: str | None, metric: MetricSpec) -> Contrast:
    batch = evaluator.batch
    if label is not None:
        return BetweenClasses.of(evaluator, label, metric)
    if batch.wrong is None:
        raise InputError(
            "steering needs something to contrast: corrupt prompts in a column `corrupt`, a wrong answer to each "
            f"prompt in a column `wrong`, or a column of two classes, named with {option('label', 'COLUMN')}"
        )
    if not evaluator.config.generates:
        raise InputError(
            "this model never reads its answer, so two answers give it the same activations; give corrupt prompts, or "
            f"{option('label', 'COLUMN')}"
        )
    options = {text for pair in _differing_texts(batch) for text in pair}
    return BetweenAnswers(len(options) <= min(_MOST_OPTIONS, len(batch) // 2))


@dataclass(frozen=True)
class BetweenAnswers(Contrast):
    """Contrastive activation addition (Panickssery et al. 2024)."""

    multiple_choice: bool
    """Whether the answers are a few options, such as A and B, that come again and again."""

    def places(self, evaluator: Evaluator, components: Names | None, positions: Positions) -> list[Place]:
        if as_indices(positions) != (-1,):
            raise InputError(
                f"two answers are compared at the tokens in which they differ, so leave out "
                f"{option('positions', 'POSITION')}"
            )
        stream = [part for part in evaluator.select(None, "resid_post") if not part.site.on_source]
        parts = [place.component for place in choose_places(evaluator, components, -1, stream)]
        if all(part.site.on_source for part in parts):
            raise InputError(f"{parts[0]} never reads the answer; name components of the decoder")
        return [Place(part, GENERATED) for part in parts if not part.site.on_source]

    def vectors(self, evaluator: Evaluator, places: Sequence[Place]) -> list[Vector]:
        if evaluator.batch.wrong is None:
            raise InputError("the validation data need wrong answers too")
        return answer_differences(evaluator.backend, evaluator.batch, [place.component for place in places])

    def classes(self, batch: Batch) -> Labels | None:
        if not self.multiple_choice:
            return None
        numbers, options = pd.factorize(np.array([right for right, _ in _differing_texts(batch)]), sort=True)
        return Labels("right answer", [str(text) for text in options], numbers, [])

    def summary(self) -> dict[str, Any]:
        return {"contrast": "answers", "direction": "the wrong answer to the right one"}

    def rows(self, places: Sequence[Place]) -> pd.DataFrame:
        return rows_of(places).drop(columns="position")

    def warnings(self, batch: Batch) -> list[str]:
        if not self.multiple_choice:
            return []
        rights, wrongs = map(Counter, zip(*_differing_texts(batch), strict=True))
        favoured = max(rights, key=lambda text: rights[text] - wrongs[text])
        if rights[favoured] - wrongs[favoured] <= _LOPSIDED * len(batch):
            return []
        return [
            f"In the examples that the direction is found on, {shown(favoured)} is the right answer in "
            f"{percent(rights[favoured] / len(batch))} and the wrong one in {percent(wrongs[favoured] / len(batch))}. "
            "So the direction partly stands for that answer itself, whatever it means. If the options can change "
            "places, add each question with them in the other order."
        ]


def _differing_texts(batch: Batch) -> list[tuple[str, str]]:
    assert batch.wrong is not None
    decode = batch.codec.decode
    return [
        (decode(right[of_right].tolist()).strip(), decode(wrong[of_wrong].tolist()).strip())
        for right, wrong, (of_right, of_wrong) in zip(batch.answers, batch.wrong, differing_tokens(batch), strict=True)
    ]


@dataclass(frozen=True)
class BetweenClasses(Contrast):
    """The difference of the means of two classes."""

    column: str
    names: list[str]
    scores: str
    """What the metric reads of each example: its own `answer`, `text` or `reply`, or else one `behaviour` in all."""

    @classmethod
    def of(cls, evaluator: Evaluator, label: str, metric: MetricSpec) -> "BetweenClasses":
        labels = Labels.of(evaluator.batch, label)
        if len(labels.classes) != 2:
            raise InputError(
                f"a difference of means is between two classes, but the column {labels.column} has "
                f"{len(labels.classes):,}; add a column that says whether each row is of the class that you want"
            )
        return cls(labels.column, labels.classes, _what_is_scored(evaluator, metric))

    def places(self, evaluator: Evaluator, components: Names | None, positions: Positions) -> list[Place]:
        return choose_places(evaluator, components, positions, evaluator.select(None, "resid_post"))

    def vectors(self, evaluator: Evaluator, places: Sequence[Place]) -> list[Vector]:
        in_second = torch.from_numpy(self.classes(evaluator.batch).numbers == 1)
        return class_differences(evaluator.backend, evaluator.batch, places, in_second)

    def classes(self, batch: Batch) -> Labels:
        labels = Labels.of(batch, self.column)
        if [name.strip().casefold() for name in labels.classes] != [name.strip().casefold() for name in self.names]:
            raise InputError(
                f"the rows that the direction is found on and the held-out ones must each have both classes of "
                f"{self.column}, {shown(self.names[0])} and {shown(self.names[1])}, and no other; give at least two "
                "unrelated examples of each"
            )
        return labels

    def summary(self) -> dict[str, Any]:
        return {
            "contrast": "classes",
            "label": self.column,
            "direction": " to ".join(self.names),
            "scored": self.scores,
        }

    def scored(self, evaluator: Evaluator) -> Batch:
        batch = evaluator.batch
        if self.scores == "reply":
            return with_own_answers(evaluator.backend.model, batch, _REPLY)
        if self.scores != "text":
            return batch
        if (short := lengths(batch.prompts) < 2).any():
            raise InputError(f"the text in {batch.described.named(short)} is one token, which the model cannot score")
        return replace(batch, prompts=batch.prompts[:, :1], answers=batch.prompts[:, 1:], extras=batch.described)

    def signs(self, batch: Batch) -> np.ndarray | None:
        return None if self.scores == "behaviour" else 2 * self.classes(batch).numbers - 1

    def warnings(self, batch: Batch) -> list[str]:
        return self.classes(batch).warnings

    @property
    def has_a_better_side(self) -> bool:
        return self.scores != "behaviour"


def _what_is_scored(evaluator: Evaluator, metric: MetricSpec) -> str:
    batch = evaluator.batch
    if not isinstance(metric, str | None):
        return "behaviour"
    if (batch.answers != PAD).any():
        batch.check_answered("steering")
        return "behaviour" if len({*batch.to_frame().answer}) == 1 else "answer"
    continues_text = evaluator.config.generates and not evaluator.config.has_encoder
    return "text" if continues_text and batch.described.source.rendered is None else "reply"
