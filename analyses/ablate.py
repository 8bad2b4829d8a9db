"""Ablation: remove heads, MLPs or neurons, and measure what the model loses."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import pandas as pd
import torch

from analyses import options
from analyses.ablation import Ablation
from analyses.classes import Damage
from analyses.context import ablated
from analyses.estimates import Screening
from analyses.evaluator import Evaluator
from analyses.evidence import head_panels, questions, token_table
from analyses.neuron_evidence import neuron_tables
from analyses.neurons import layers_to_rank, rank_neurons
from analyses.pruning import prune_heads
from analyses.views.ablate import AblationView
from interp.data.batch import Batch
from interp.edits.positions import as_indices
from interp.errors import InputError, option
from interp.flags import Flag
from interp.measure.screening import screened_sweep
from interp.measure.sweep import Measured
from interp.models.lens import Model
from interp.models.sites import Component, Kind, Names, group_name, parse, split_names
from interp.models.tokens import unpadded
from interp.report.panels import PAGE_WEIGHTS, leading_panels
from interp.report.presenter import by_size, measured_rows
from interp.report.scores import Scores

__all__ = ["ablate", "ablate_heads", "ablated", "main", "prune_heads"]

_SETS: dict[str, tuple[Kind, ...]] = {"heads": ("z",), "mlps": ("mlp_out",), "all": ("z", "mlp_out")}


@options.documented
def ablate_heads(
    model: Model,
    data: Batch,
    *,
    heads: Names | None = None,
    method: options.Method = "mean",
    metric: options.Metric = None,
    positions: options.Positions = None,
    reference: options.Reference = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Ablate each head by itself, and measure what the metric loses.

    Args:
        heads: Names such as `"L9H6,L9H9"`. By default, every head.

    Returns:
        `Scores` with a row for each head. The effect is the baseline less the ablated value.
    """
    chosen = "heads" if heads is None else heads
    return ablate(
        model,
        data,
        components=chosen,
        method=method,
        metric=metric,
        positions=positions,
        reference=reference,
        seed=seed,
        executor=executor,
        screen=screen,
    )


@options.documented
def ablate(
    model: Model,
    data: Batch,
    *,
    components: Annotated[
        Names, Flag("heads, mlps, all, neurons, or names such as L9H6,L3.mlp,L11N2187", metavar="NAMES")
    ] = "heads",
    groups: Annotated[
        Sequence[Names] | str | None,
        Flag("ablate these together, such as L9H6,L9H9; may be repeated", "--group", metavar="NAMES", action="append"),
    ] = None,
    method: options.Method = "mean",
    metric: options.Metric = None,
    positions: options.Positions = None,
    reference: options.Reference = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Ablate heads, MLPs or neurons, one at a time or in groups, and measure what the metric loses.

    Args:
        components: `"heads"`, `"mlps"`, `"all"`, or names. `"neurons"`, or `"L11.neurons"` for one layer, ranks neurons
            by gradient and measures the top 100, or `screen`.
        groups: Sets of components that are each ablated as a whole, such as `["L9H6,L9H9"]`.
        method: `"mean"` takes the average over `data` or `reference`, and `"zero"` zero. `"resample"` takes the corrupt
            prompt's activation or, without one, another example's.

    Returns:
        `Scores` with a row for each component or group. The effect is the baseline less the ablated value.
        `tables["estimates"]` has the estimates of whatever was ranked by gradient.
    """
    evaluator, places = Evaluator.of(model, data, metric, executor, seed), as_indices(positions)
    listed_groups = [] if groups is None else groups if isinstance(groups, Iterable) else [groups]
    joint = [list(parse(group, evaluator.config)) for group in ([groups] if isinstance(groups, str) else listed_groups)]
    kinds = _SETS.get(components.lower()) if isinstance(components, str) else None
    if joint and kinds != _SETS["heads"]:
        raise InputError(
            f"give {option('components', 'NAMES')} to ablate each alone, or groups to ablate several together, but not "
            "both; a group's members are always measured alone too"
        )
    layers, ranking = [], None
    if joint:
        parts = list(dict.fromkeys(part for group in joint for part in group))
    elif kinds is None:
        names = split_names(components)
        parts = (layers := layers_to_rank(evaluator, names, places)) or list(parse(names, evaluator.config))
    elif not (parts := evaluator.reaching(evaluator.select(None, *kinds), places)):
        raise InputError("this model is attention-only: it has no MLPs")
    ablation = Ablation.prepare(evaluator, parts, method, places, reference)
    if layers:
        ranking, parts = rank_neurons(evaluator, evaluator.batch, ablation.edit, screen)
    edited, metrics = [*joint, *([part] for part in parts)], ranking.metrics if ranking else [evaluator.metric]
    trials, count = [ablation.of(group) for group in edited], None if ranking else screen
    measured = screened_sweep(evaluator.backend, evaluator.batch, trials, metrics, count, title="Ablating")
    clean = measured.clean[0]
    rows = pd.DataFrame({"component": [group_name(group) for group in edited]})
    averaged = None if reference is None else len(reference)
    screening = Screening.of(rows, measured, clean, -1)
    settings = ablation.summary() | {"reference_examples": averaged, "screen": screen}
    summary, estimates = evaluator.summary(clean, **settings, **screening.summary), screening.tables
    warnings = [*screening.warnings, *evaluator.warnings(clean), *ablation.edit.warnings]
    if ranking:
        estimates = {"estimates": ranking.table((measured.edited[-1] - measured.clean[-1]).mean(1), -1)}
        summary |= ranking.summary(estimates["estimates"])
        warnings += ranking.warnings(estimates["estimates"])

    effects = evaluator.drops(rows, clean, measured.edited[0])
    table = effects.table.copy() if joint else effects.means()
    table["ablated"] = summary["baseline"] - table.effect
    table["class"] = Damage(effects, evaluator.metric).classes()
    main_rows, singles = (table[: len(joint)], table[len(joint) :]) if joint else (table, table)
    worst = int((evaluator.metric.sign * measured_rows(main_rows).effect).idxmax())
    heads = [part for row in by_size(singles).index if (part := edited[row][0]).site.kind == "z"][:6]
    view = AblationView(
        label=f"drop in {evaluator.metric.name}",
        tokens=token_table(evaluator),
        panels=head_panels(evaluator, table),
        metric=evaluator.metric,
        top_heads=leading_panels(evaluator.backend, evaluator.batch, heads, PAGE_WEIGHTS // 4),
        predictions=_predictions(evaluator, ablation, measured, worst, edited[worst]),
    )
    tables = {"classes": main_rows[["component", "ablated", "class"]]} | ({"members": singles} if joint else {})
    tables |= estimates | neuron_tables(evaluator, singles, places)
    return Scores("Ablation", main_rows, effects, view, summary, warnings, tables)


def _predictions(
    evaluator: Evaluator, ablation: Ablation, measured: Measured, edit: int, parts: list[Component]
) -> pd.DataFrame:
    before, after = measured.clean[0], measured.edited[0, edit]
    order = (evaluator.metric.sign * (after - before)).argsort(stable=True)
    rows = order[torch.linspace(0, len(order) - 1, min(8, len(order))).round().long()]
    batch, name = evaluator.batch[rows], evaluator.metric.name

    def texts(tokens: torch.Tensor) -> list[str]:
        return [batch.codec.decode(unpadded(row)) for row in tokens]

    frame = {
        "row": evaluator.batch.described.row_numbers[rows],
        "input": questions(batch),
        "answer": texts(batch.answers),
    }
    frame |= dict(zip(("before", "after"), map(texts, ablation.predictions(parts, rows)), strict=True))
    return pd.DataFrame(frame | {f"{name} before": before[rows], f"{name} after": after[rows]})


def main(argv: Sequence[str] | None = None) -> int:
    from analyses.cli.command import run  # which imports every technique

    return run("ablate", argv)


if __name__ == "__main__":
    sys.exit(main())
