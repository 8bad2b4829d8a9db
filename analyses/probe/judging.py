"""What the examples show of probes: where a label is readable, where it is used, and how well the best place reads."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from analyses.common.classes import Damage
from interp.data.splits import Fold, Groups
from interp.measure.metrics import Metric
from interp.results import verdicts
from interp.results.effects import Effects

USED = 0.05
"""The least share of its performance that the model must lose with a direction, for it to count as used."""
_FEWEST_GROUPS = 5
"""Fewer groups, such as two templates, are the conditions of the experiment and no sample of anything."""


@dataclass(frozen=True, eq=False)
class ProbeVerdicts:
    """A probe tends to be right or wrong for a whole group, so a claim must hold by example and by group alike."""

    accuracy: Effects
    majority: float
    drops: Effects
    shuffled_drops: Effects
    metric: Metric
    groups: Groups

    def readable(self) -> verdicts.Rows:
        """A guess that ignores the activations can do no better than the commonest class."""
        tests = [self._beats_majority(verdicts.judge(each), each) for each in self._samples(self.accuracy)]
        return np.all(tests, axis=0)

    def used(self) -> verdicts.Rows:
        beyond_control = self.drops.less(self.shuffled_drops).times(self.metric.sign)
        tests = [Damage(each, self.metric).shown().above(USED) for each in self._samples(self.drops)]
        tests += [verdicts.judge(each).above() for each in self._samples(beyond_control)]
        return self.readable() & np.all(tests, axis=0)

    def unused(self) -> verdicts.Rows:
        """Readable, and shown to cost less than `USED`."""
        tests = [Damage(each, self.metric).shown().below(USED) for each in self._samples(self.drops)]
        return self.readable() & np.all(tests, axis=0)

    def needed_to_read(self, place: int) -> int | None:
        own = self.accuracy.take([place])
        return verdicts.examples_needed(own, lambda shown: self._beats_majority(shown, own), len(self.accuracy.rows))

    def needed_to_tell_use(self, places: verdicts.Rows) -> int | None:
        damage = Damage(self.drops.take(places), self.metric)
        return verdicts.examples_needed(
            damage.drops, lambda shown: damage.as_shares(shown).apart_from(USED), len(self.drops.rows)
        )

    def table(self, effects: Effects) -> pd.DataFrame:
        """With the wider of the intervals by example and by group."""
        intervals = [each.bounds() for each in self._samples(effects)]
        lowest = np.min([low for low, _ in intervals], axis=0)
        highest = np.max([high for _, high in intervals], axis=0)
        bounds = verdicts.Shown(lowest, highest)
        if effects.of_share:
            bounds = for_cross_validation(bounds, effects.mean, self.majority)
        return effects.table.assign(low=bounds.low, high=bounds.high)

    def _beats_majority(self, shown: verdicts.Shown, accuracy: Effects) -> verdicts.Rows:
        return for_cross_validation(shown, accuracy.mean, self.majority).above(self.majority)

    def _samples(self, effects: Effects) -> list[Effects]:
        if self.groups.count < _FEWEST_GROUPS or self.groups.count == len(np.unique(effects.numbers)):
            return [effects]
        return [effects, replace(effects, numbers=self.groups.numbers, of_share=False, of_accuracy=False)]


def for_cross_validation(bounds: verdicts.Shown, accuracy: np.ndarray, majority: float) -> verdicts.Shown:
    """Widened, because each example also trains the probes that read the others, so that their errors go together.

    At chance, that makes the variance of a linear probe's accuracy 1 + 2/pi times the binomial one. We let the excess
    fall in line with the error rate, which keeps the coverage near 95% in simulations.
    """
    nearness_to_chance = np.minimum((1 - accuracy) / (1 - majority), 1)
    factor = np.sqrt(1 + 2 / np.pi * nearness_to_chance)
    low = accuracy - factor * (accuracy - bounds.low)
    high = accuracy + factor * (bounds.high - accuracy)
    return verdicts.Shown(low.clip(0, 1), high.clip(0, 1))


def at_chosen_places(
    right: Bool[np.ndarray, "place example"], inner_scores: Int[np.ndarray, "place fold"], folds: list[Fold]
) -> tuple[int, Bool[np.ndarray, " example"]]:
    """The place that is chosen most often, and whether each example is read rightly at the one chosen for its fold."""
    chosen = inner_scores.argmax(0)
    read = np.zeros(right.shape[1], dtype=bool)
    for place, fold in zip(chosen, folds, strict=True):
        read[fold] = right[place, fold]
    return int(np.bincount(chosen).argmax()), read
