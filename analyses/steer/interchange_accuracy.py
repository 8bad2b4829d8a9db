"""Interchange accuracy: when a swap counts as having worked, and the controls that stand beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.place_choice import rows_of
from interp.errors import InputError, option
from interp.measure.das import learn_subspaces
from interp.measure.interchange import Basis, Pairs, random_basis
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, PAIR_ACCURACY, PROB_DIFF, Metric
from interp.measure.places import Place
from interp.measure.sweep import sweep
from interp.report.words import percent
from interp.results import verdicts
from interp.results.effects import Effects

STEPS = 100
_FAR = 0.1
"""A lead in interchange accuracy that is worth a warning."""
_ON_A_SCALE = Metric("prob_diff > 0", lambda *given: (PROB_DIFF.function(*given) > 0).float(), is_share_right=True)


@dataclass(frozen=True)
class Criterion:
    met: Metric
    objective: Metric
    """What training raises in its place."""
    meaning: str
    has_wrong: bool = False

    @classmethod
    def of(cls, evaluator: Evaluator) -> "Criterion":
        if evaluator.metric in (LOGIT_DIFF, PAIR_ACCURACY):
            return cls(PAIR_ACCURACY, LOGIT_DIFF, "the clean answer is likelier than the wrong one")
        if evaluator.batch.scale:
            return cls(_ON_A_SCALE, PROB_DIFF, "the clean prompt's right answers are likelier than its wrong ones")
        return cls(ACCURACY, LOGPROB, "the clean answer is the model's first choice", evaluator.batch.wrong is not None)

    @property
    def name(self) -> str:
        return f"interchange accuracy, by {self.met.name}"

    def warnings(self, clean: Tensor) -> list[str]:
        share = float(clean.mean())
        if share >= 0.5:
            return []
        remedy = "keep only the examples that the model gets right"
        if self.has_wrong:
            looser = f"count a swap when it beats the wrong answer, with {option('metric', 'pair_accuracy')}"
            remedy = f"{looser}, or {remedy}"
        return [
            f"A swap counts when {self.meaning}, but that holds for only {percent(share)} of the clean prompts "
            f"themselves. You can {remedy}."
        ]


def learnt_bases(
    evaluator: Evaluator, pairs: Pairs, places: Sequence[Place], criterion: Criterion, rank: int, steps: int
) -> list[Basis]:
    narrowest = min(places, key=lambda place: place.width(evaluator.config))
    width = narrowest.width(evaluator.config)
    if rank > width:
        raise InputError(f"a rank of {rank} is more than the {width} features of {narrowest.component}")
    return learn_subspaces(
        evaluator.backend, pairs, places, criterion.objective, rank=rank, steps=steps, seed=evaluator.seed
    )


def ranked_places(
    evaluator: Evaluator, places: Sequence[Place], bases: Sequence[Basis], criterion: Criterion
) -> list[int]:
    """The numbers of the places that have a direction, by how often its swap works here, and then by how strongly."""
    varied = [number for number, basis in enumerate(bases) if basis.any()]
    if len(varied) < 2:
        return varied
    pairs = Pairs.of(evaluator.batch)
    trials = [pairs.swap(places[number], bases[number]) for number in varied]
    metrics = [criterion.met, criterion.objective]
    often, strongly = sweep(evaluator.backend, pairs.base, trials, metrics, title="Choosing a place").edited.mean(2)
    return [varied[index] for index in np.lexsort([-strongly.numpy(), -often.numpy()])]


@dataclass(frozen=True, eq=False)
class Swaps:
    """Whether each pair's swap works at each place: of the direction that was found, and of its two controls."""

    found: Effects
    random: Effects
    whole: Effects
    first_choice: np.ndarray | None
    """Beating the wrong answer is easier than being the first choice, so with that criterion we measure both."""

    @classmethod
    def of(cls, evaluator: Evaluator, places: Sequence[Place], bases: Sequence[Basis], criterion: Criterion) -> "Swaps":
        pairs = Pairs.of(evaluator.batch)
        trials = []
        for number, (place, basis) in enumerate(zip(places, bases, strict=True), 1):
            random_swap = pairs.swap(place, random_basis(len(basis), basis.shape[1], evaluator.seed + number))
            trials += [pairs.swap(place, basis), random_swap, pairs.whole_swap(place)]
        is_loose = criterion.met is PAIR_ACCURACY
        metrics = [criterion.met, ACCURACY] if is_loose else [criterion.met]
        measured = sweep(evaluator.backend, pairs.base, trials, metrics, title="Swapping").edited

        def works(first_trial: int) -> Effects:
            """Each place has three trials in a row."""
            return replace(evaluator.effects(rows_of(places), measured[0, first_trial::3]), of_share=True)

        first_choice = measured[1, ::3].mean(1).numpy() if is_loose else None
        return cls(found=works(0), random=works(1), whole=works(2), first_choice=first_choice)

    def table(self) -> pd.DataFrame:
        table = self.found.table.assign(random=self.random.mean, whole=self.whole.mean)
        return table if self.first_choice is None else table.assign(first_choice=self.first_choice)

    def lead_over_random(self, row: int) -> Effects:
        return self.found.less(self.random).take([row])

    def site_warnings(self, row: int, place: Place) -> list[str]:
        """The illusion of Makelov et al. (2023). In the residual stream, where all paths meet, some lead is usual."""
        lead = self.found.less(self.whole)
        if place.component.site.kind.startswith("resid"):
            lead = lead.less(self.whole)
        if not all(verdicts.judge(each).above(_FAR)[0] for each in (lead.take([row]), self.lead_over_random(row))):
            return []
        return [
            f"At {place.component}, swapping one subspace works far more often ({percent(self.found.mean[row])}) than "
            f"swapping the whole activation ({percent(self.whole.mean[row])}). A subspace can change the answer "
            "through a pathway that the model does not normally use, so do not take it for the model's own variable "
            "on this evidence alone."
        ]
