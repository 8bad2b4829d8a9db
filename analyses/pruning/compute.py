"""Joint pruning. Heads that are each dispensable need not be dispensable together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.common import options
from analyses.common.ablation import Ablation
from analyses.common.classes import REDUNDANT, damage
from analyses.common.evaluator import Evaluator
from analyses.common.holdout import Holdout
from analyses.common.neurons import layers_to_rank, rank_neurons
from analyses.pruning.view import PruningView
from interp.data.batch import Batch
from interp.edits.positions import Indices, as_indices
from interp.errors import InputError
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, Metric
from interp.models.model import AnyModel
from interp.models.sites import (
    SETS,
    Component,
    Kind,
    Names,
    group_name,
    neuron_count,
    parse,
    split_names,
    why_none,
)
from interp.progress import progress_bar
from interp.report.scores import Scores
from interp.results.effects import Effects

_NOUNS: dict[Kind, str] = {"z": "head", "mlp_out": "MLP", "neurons": "neuron", "expert": "expert"}
_SINGLY = 32
_STEPS = 16
"""Up to 32 heads go one at a time; more go in 16 steps."""


@options.exact_and_documented
def prune_heads(
    model: AnyModel,
    data: Batch,
    *,
    validation: Batch | None = None,
    group: str | None = None,
    heads: Names | None = None,
    method: options.Method = "mean",
    metric: options.Metric = None,
    positions: options.Positions = None,
    reference: options.Reference = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Remove heads until none is left, each time the one that the remaining model needs least.

    Args:
        validation: Examples that choose the order, while `data` measures it. By default, a random half of `data`.
        group: A column whose rows are held out together when they share its value. By default, related rows are found.
        heads: What to remove: `"heads"`, `"mlps"`, `"all"`, `"experts"`, `"routers"`, or names.
            `"neurons"` takes the 100 that rank highest on the validation examples.

    Returns:
        `Scores` in the order of removal. A row's effect is that of its heads and all before them.
        `summary["removable"]` names the most heads that can go together at a cost under 1% on validation data.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    places = as_indices(positions)
    holdout = Holdout.of(evaluator, validation, group)
    choosing = holdout.choosing
    reporting = holdout.reporting
    names = split_names("heads" if heads is None else heads)
    parts, are_layers = _named(reporting, names, places)
    if method == "mean" and reference is None:
        reference = choosing.batch  # the means are part of the pruned model, so they too must not see the test data
    chooser = Ablation.prepare(choosing, parts, method, places, reference)
    candidates = len(parts)
    if are_layers:
        candidates = sum(neuron_count(evaluator.config, part.site) for part in parts)
        parts = rank_neurons(choosing, choosing.batch, chooser.edit)[1]
    steps = _greedy_order(chooser, parts, evaluator.metric)
    chosen = _Curve.of(choosing, chooser, steps)
    tester = Ablation.prepare(reporting, parts, method, places, reference)
    curve = _Curve.of(reporting, tester, steps)

    order = [str(part) for step in steps for part in step]
    table = _table(steps, curve, chosen)
    cheap = np.flatnonzero(damage(evaluator.metric, chosen.baseline, chosen.drops.mean) < REDUNDANT)
    summary = reporting.summary(
        curve.clean,
        **tester.summary(),
        validation_examples=len(choosing.batch),
        **holdout.split.summary(),
        candidates=candidates,
        removable=order[: table.removed[cheap[-1]]] if len(cheap) else [],
    )
    view = PruningView(
        noun=_noun(parts),
        label=f"drop in {evaluator.metric.name}",
        extremes_title="Examples that pruning as far as {} costs most and least on",
        metric=evaluator.metric,
        surprise=curve.surprise,
        surprising_step=int(np.abs(chosen.surprise.mean).argmax()),
    )
    warnings = [*holdout.split.warnings, *reporting.warnings(curve.clean), *tester.edit.warnings]
    return Scores("Pruning", table, curve.drops, view, summary, warnings, {}, order[::-1])


def _table(steps: Sequence[Sequence[Component]], reported: "_Curve", chosen: "_Curve") -> pd.DataFrame:
    table = reported.drops.means().assign(
        removed=np.cumsum([len(step) for step in steps]),
        measured=reported.measured,
        predicted=reported.predicted,
        validation=chosen.measured,
    )
    if reported.accuracy is not None:
        table["accuracy"] = reported.accuracy
    return table


def _noun(parts: Sequence[Component]) -> str:
    kinds = {part.site.kind for part in parts}
    return _NOUNS.get(kinds.pop(), "component") if len(kinds) == 1 else "component"


def _named(evaluator: Evaluator, names: tuple[str, ...], places: Indices) -> tuple[list[Component], bool]:
    """The components, and whether they are layers whose neurons are still to be ranked."""
    if kinds := SETS.get(",".join(names).lower()):
        parts = evaluator.reaching(evaluator.select(None, *kinds), places)
        if not parts:
            raise InputError(why_none(evaluator.config, kinds[0]))
        return parts, False
    if layers := layers_to_rank(evaluator, names, places):
        return layers, True
    return list(parse(names, evaluator.config)), False


@dataclass(frozen=True, eq=False)
class _Curve:
    """Each step of an order of removal, on some examples."""

    clean: Tensor
    drops: Effects
    surprise: Effects
    """The drop, less what the single ablations of the same components add up to."""
    accuracy: np.ndarray | None

    @classmethod
    def of(cls, evaluator: Evaluator, ablation: Ablation, steps: list[list[Component]]) -> "_Curve":
        order = [part for step in steps for part in step]
        counts = np.cumsum([len(step) for step in steps])
        joint = [order[:count] for count in counts]
        has_one_answer = not evaluator.batch.scale
        metrics = [evaluator.metric, ACCURACY] if has_one_answer else [evaluator.metric]
        measured = ablation.measure([*joint, *([part] for part in order)], metrics)
        clean = measured.clean[0]
        jointly, singly = measured.edited[0].split([len(joint), len(order)])
        names = list(map(group_name, steps))
        counted = evaluator.reached([ablation.of(parts) for parts in joint])
        drops = evaluator.drops(names, clean, jointly, counted=counted)
        predicted = clean - (clean - singly).cumsum(0)[counts - 1]
        if evaluator.metric.is_share_right:  # nobody would predict a share outside 0 to 1
            for row, mean in zip(predicted, drops.mean_of(predicted), strict=True):
                if not 0 <= mean <= 1:
                    row.fill_(mean.clip(0, 1))
        surprise = evaluator.effects(names, predicted - jointly, counted=counted)
        accuracy = drops.mean_of(measured.edited[1, : len(joint)]) if has_one_answer else None
        return cls(clean, drops, surprise, accuracy)

    @property
    def baseline(self) -> np.ndarray:
        return self.drops.mean_of(self.clean)

    @property
    def measured(self) -> np.ndarray:
        return self.baseline - self.drops.mean

    @property
    def predicted(self) -> np.ndarray:
        return self.measured + self.surprise.mean


def _greedy_order(ablation: Ablation, heads: list[Component], metric: Metric) -> list[list[Component]]:
    size = 1 if len(heads) <= _SINGLY else -(-len(heads) // _STEPS)
    left = list(heads)
    steps = []
    tie_break = LOGPROB if metric is ACCURACY else LOGIT_DIFF
    metrics = [metric, tie_break] if metric.is_share_right else [metric]
    with progress_bar("Pruning", len(heads)) as advance:
        while left:
            gone = [head for head in heads if head not in left]
            values = ablation.measure([[head] for head in left], metrics, removed=gone).edited.mean(2).numpy()
            steps.append([left[index] for index in np.lexsort(-metric.sign * values[::-1])[:size]])
            left = [head for head in left if head not in steps[-1]]
            advance(size)
    return steps
