"""Joint pruning. Heads that are each dispensable need not be dispensable together."""

from dataclasses import replace

import numpy as np
import pandas as pd

from analyses.ablation import REDUNDANT, Ablation, Method, damage
from analyses.evaluator import Evaluator
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits.positions import Positions, as_indices
from interp.measure.metrics import ACCURACY, LOGPROB, Metric, MetricSpec
from interp.models.lens import Model
from interp.models.sites import Component, Names, group_name
from interp.progress import progress_bar
from interp.report import figures
from interp.report.scores import Scores
from interp.report.views import Figure, Table
from interp.report.words import counted, number

_SINGLY, _STEPS = 32, 16
"""Up to 32 heads go one at a time; more go in 16 steps."""


def prune_heads(
    model: Model,
    data: Batch,
    *,
    validation: Batch | None = None,
    heads: Names | None = None,
    method: Method = "mean",
    metric: MetricSpec = None,
    positions: Positions = None,
    reference: Batch | None = None,
    seed: int = 0,
    executor: Choice = "auto",
) -> Scores:
    """Remove heads until none is left, each time the one least needed by the model as it then stands.

    `validation` chooses the order and `data` measures it; without `validation`, a random half of `data` does the
    choosing. A row's effect is that of its heads and all before them. `summary["removable"]` names the most heads
    that go together at a cost under 1% on validation data.
    """
    evaluator, places = Evaluator.of(model, data, metric, executor, seed), as_indices(positions)
    evaluator, validation = evaluator.held_out(validation)
    parts = evaluator.select(heads, "z")
    parts = evaluator.reaching(parts, places) if heads is None else parts
    if method == "mean" and reference is None:
        reference = validation  # the means are part of the pruned model, so they too must not see the test data
    chooser = Ablation.prepare(replace(evaluator, batch=validation), parts, method, places, reference)
    tester = Ablation.prepare(evaluator, parts, method, places, reference)
    steps = _greedy_order(chooser, parts, evaluator.metric)
    removed = [[head for step in steps[: count + 1] for head in step] for count in range(len(steps))]
    chosen = chooser.measure(removed, [evaluator.metric])
    measured = tester.measure([*removed, *([head] for head in removed[-1])], [evaluator.metric, ACCURACY])
    clean = measured.clean[0]
    drops, counts = clean - measured.edited[0], np.array([len(gone) for gone in removed])
    table = evaluator.effects(
        list(map(group_name, steps)), drops[: len(steps)], drops_in_accuracy=evaluator.metric is ACCURACY
    )
    predicted = float(clean.mean()) - drops[len(steps) :].mean(1).cumsum(0).numpy()[counts - 1]
    table = table.assign(
        removed=counts,
        measured=float(clean.mean()) - table.effect,
        predicted=predicted.clip(0, 1) if evaluator.metric is ACCURACY else predicted,
        validation=chosen.edited[0].mean(1).numpy(),
        accuracy=measured.edited[1, : len(steps)].mean(1).numpy(),
    )
    start = float(chosen.clean.mean())
    cheap = np.flatnonzero(damage(evaluator.metric, start, start - table.validation) < REDUNDANT)
    removable = [str(head) for head in removed[cheap[-1]]] if len(cheap) else []
    summary = evaluator.summary(clean, **tester.summary(), validation_examples=len(validation), removable=removable)
    views = [_curve(table, summary["baseline"], evaluator.metric), Table("Order of removal", table, _CAPTION)]
    finding = _finding(table, summary["baseline"], evaluator.metric, len(removable))
    ranked = [str(head) for head in reversed(removed[-1])]
    return Scores(
        "Pruning", finding, views, [*evaluator.warnings(clean), *tester.edit.warnings], summary, {}, table, ranked
    )


_CAPTION = (
    "Each row removes its heads along with all above it. The order was chosen on the validation examples; "
    "the other columns are from examples that had no part in the choice."
)


def _greedy_order(ablation: Ablation, heads: list[Component], metric: Metric) -> list[list[Component]]:
    size, left, steps = 1 if len(heads) <= _SINGLY else -(-len(heads) // _STEPS), list(heads), []
    metrics = [metric, LOGPROB] if metric is ACCURACY else [metric]  # accuracy ties often
    with progress_bar("Pruning", len(heads)) as advance:
        while left:
            gone = [head for head in heads if head not in left]
            values = ablation.measure([[head] for head in left], metrics, removed=gone).edited.mean(2).numpy()
            steps.append([left[index] for index in np.lexsort(-metric.sign * values[::-1])[:size]])
            left = [head for head in left if head not in steps[-1]]
            advance(size)
    return steps


def _curve(table: pd.DataFrame, baseline: float, metric: Metric) -> Figure:
    def curve(name: str, values: pd.Series, **bounds: np.ndarray) -> pd.DataFrame:
        columns = {"heads removed": np.r_[0, table.removed], metric.name: np.r_[baseline, values]}
        return pd.DataFrame(columns | bounds).assign(curve=name)

    low, high = (np.r_[baseline, baseline - bound] for bound in (table.high, table.low))
    if metric is ACCURACY:
        low, high = low.clip(0, 1), high.clip(0, 1)
    curves = [
        curve("removed jointly", table.measured, low=low, high=high),
        curve("predicted from single ablations", table.predicted),
    ]
    caption = "The prediction subtracts the same heads' single effects from the baseline. The band is a 95% interval."
    return figures.lines(
        "Pruning curve", pd.concat(curves), x="heads removed", y=metric.name, by="curve", caption=caption
    )


def _finding(table: pd.DataFrame, baseline: float, metric: Metric, removable: int) -> str:
    total = counted(int(table.removed.iloc[-1]), "head")
    if removable:
        kept = number(table.measured[table.removed == removable].iloc[0])
        lead = (
            f"{removable} of {total} can go together at a cost under 1% on validation data; on held-out examples "
            f"{metric.name} then goes from {number(baseline)} to {kept}."
        )
    else:
        lead = f"Even the first step of pruning the {total} costs 1% or more on validation data."
    gap = table.loc[(table.predicted - table.measured).abs().idxmax()]
    if abs(gap.predicted - gap.measured) < 1e-9:
        return lead
    return (
        f"{lead} Single ablations mislead most with {gap.removed} removed: they predict {number(gap.predicted, 3)}, "
        f"and the model gives {number(gap.measured, 3)}."
    )
