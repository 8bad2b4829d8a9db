"""Joint pruning. Heads that are each dispensable need not be dispensable together."""

from dataclasses import replace

import numpy as np

from analyses import options
from analyses.ablation import Ablation
from analyses.classes import REDUNDANT, damage
from analyses.evaluator import Evaluator
from analyses.neurons import layers_to_rank, rank_neurons
from analyses.views.pruning import PruningView
from interp.data.batch import Batch
from interp.edits.positions import as_indices
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, Metric
from interp.models.lens import Model
from interp.models.sites import Component, Names, group_name, split_names
from interp.progress import progress_bar
from interp.report.scores import Scores

_SINGLY, _STEPS = 32, 16
"""Up to 32 heads go one at a time; more go in 16 steps."""


@options.documented
def prune_heads(
    model: Model,
    data: Batch,
    *,
    validation: Batch | None = None,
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
        heads: The heads or neurons to remove. `"neurons"` takes the 100 with the largest estimated effects.

    Returns:
        `Scores` in the order of removal. A row's effect is that of its heads and all before them.
        `summary["removable"]` names the most heads that can go together at a cost under 1% on validation data.
    """
    evaluator, places = Evaluator.of(model, data, metric, executor, seed), as_indices(positions)
    evaluator, validation = evaluator.held_out(validation)
    if heads is None:
        layers, parts = [], evaluator.reaching(evaluator.select(None, "z"), places)
    else:
        layers = layers_to_rank(evaluator, heads := split_names(heads), places)
        parts = layers or evaluator.select(heads, "z", "neurons")
    if method == "mean" and reference is None:
        reference = validation  # the means are part of the pruned model, so they too must not see the test data
    chooser = Ablation.prepare(replace(evaluator, batch=validation), parts, method, places, reference)
    parts = rank_neurons(evaluator, validation, chooser.edit)[1] if layers else parts
    tester = Ablation.prepare(evaluator, parts, method, places, reference)
    steps = _greedy_order(chooser, parts, evaluator.metric)
    removed = [[head for step in steps[: count + 1] for head in step] for count in range(len(steps))]
    chosen = chooser.measure(removed, [evaluator.metric])
    measured = tester.measure([*removed, *([head] for head in removed[-1])], [evaluator.metric, ACCURACY])
    clean = measured.clean[0]
    drops, counts = clean - measured.edited[0], np.array([len(gone) for gone in removed])
    effects = evaluator.drops(list(map(group_name, steps)), clean, measured.edited[0, : len(steps)])
    table = effects.means()
    predicted = float(clean.mean()) - drops[len(steps) :].mean(1).cumsum(0).numpy()[counts - 1]
    table = table.assign(
        removed=counts,
        measured=float(clean.mean()) - table.effect,
        predicted=predicted.clip(0, 1) if evaluator.metric.is_share_right else predicted,
        validation=chosen.edited[0].mean(1).numpy(),
        accuracy=measured.edited[1, : len(steps)].mean(1).numpy(),
    )
    start = float(chosen.clean.mean())
    cheap = np.flatnonzero(damage(evaluator.metric, start, start - table.validation) < REDUNDANT)
    removable = [str(head) for head in removed[cheap[-1]]] if len(cheap) else []
    summary = evaluator.summary(clean, **tester.summary(), validation_examples=len(validation), removable=removable)
    kinds = {part.site.kind for part in parts}
    view = PruningView(
        noun="component" if len(kinds) > 1 else "head" if kinds == {"z"} else "neuron",
        label=f"drop in {evaluator.metric.name}",
        extremes_title="Examples that pruning as far as {} costs most and least on",
        bounded=evaluator.metric.is_share_right,
    )
    warnings, ranked = (
        [*evaluator.warnings(clean), *tester.edit.warnings],
        [str(head) for head in reversed(removed[-1])],
    )
    if layers and (others := len(layers) * evaluator.config.d_mlp - len(parts)):
        warnings.append(
            f"Only the {len(parts)} neurons with the largest estimated effects on validation data are pruned; the "
            f"other {others:,} stay in place. To prune others, name them."
        )
    return Scores("Pruning", table, effects, view, summary, warnings, {}, ranked)


def _greedy_order(ablation: Ablation, heads: list[Component], metric: Metric) -> list[list[Component]]:
    size, left, steps = 1 if len(heads) <= _SINGLY else -(-len(heads) // _STEPS), list(heads), []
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
