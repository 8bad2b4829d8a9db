"""Interchange accuracy: when a swap counts as having worked, and the controls that stand beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
from torch import Tensor

from analyses.evaluator import Evaluator
from analyses.places import rows_of
from interp.errors import InputError, option
from interp.measure.alignment import learn_subspaces
from interp.measure.interchange import Basis, Pairs, random_basis
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, PAIR_ACCURACY, PROB_DIFF, Metric
from interp.measure.places import Place
from interp.measure.sweep import sweep
from interp.report.words import percent
from interp.results.effects import Effects

STEPS = 100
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
        if (share := float(clean.mean())) >= 0.5:
            return []
        looser = f"count a swap when it beats the wrong answer, with {option('metric', 'pair_accuracy')}, or "
        return [
            f"A swap counts when {self.meaning}, but that holds for only {percent(share)} of the clean prompts "
            f"themselves. You can {looser * self.has_wrong}keep only the examples that the model gets right."
        ]


def learnt_bases(
    evaluator: Evaluator, pairs: Pairs, places: Sequence[Place], criterion: Criterion, rank: int, steps: int
) -> list[Basis]:
    narrowest = min(places, key=lambda place: place.width(evaluator.config))
    if rank > (width := narrowest.width(evaluator.config)):
        raise InputError(f"a rank of {rank} is more than the {width} features of {narrowest.component}")
    objective, seed = criterion.objective, evaluator.seed
    return learn_subspaces(evaluator.backend, pairs, places, objective, rank=rank, steps=steps, seed=seed)


def interchange_table(
    evaluator: Evaluator, pairs: Pairs, places: Sequence[Place], bases: Sequence[Basis], criterion: Criterion
) -> tuple[Effects, pd.DataFrame]:
    """The evaluator's examples stand for the pairs, one for one.

    Beating the wrong answer is easier than being the first choice, so with that criterion the table has both.
    """
    trials = []
    for number, (place, basis) in enumerate(zip(places, bases, strict=True), 1):
        random = random_basis(len(basis), basis.shape[1], evaluator.seed + number)
        trials += [pairs.swap(place, basis), pairs.swap(place, random), pairs.whole_swap(place)]
    metrics = [criterion.met, *[ACCURACY] * (criterion.met is PAIR_ACCURACY)]
    measured = sweep(evaluator.backend, pairs.base, trials, metrics, title="Swapping")
    strict = {"first_choice": measured.edited[1, ::3].mean(1).numpy()} if len(metrics) > 1 else {}
    learnt, random, whole = measured.edited[0].unflatten(0, (-1, 3)).unbind(1)
    effects = replace(evaluator.effects(rows_of(places), learnt), of_share=True)
    return effects, effects.table.assign(random=random.mean(1).numpy(), whole=whole.mean(1).numpy(), **strict)


def site_warnings(table: pd.DataFrame, places: Sequence[Place], best: int) -> list[str]:
    """The illusion of Makelov et al. (2023). In the residual stream, where every path meets, a modest lead is usual."""
    row, in_stream = table.iloc[best], places[best].component.site.kind.startswith("resid")
    lead = 2 * row.whole if in_stream else row.whole
    if row.low <= max(lead, row.random) + 0.1:
        return []
    return [
        f"At {row.component}, swapping one subspace works far more often ({percent(row.effect)}) than swapping the "
        f"whole activation ({percent(row.whole)}). A subspace can change the answer through a pathway that the model "
        "does not normally use, so do not take it for the model's own variable on this evidence alone."
    ]
