"""Ablation: remove heads or MLPs, and measure what the model loses."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from analyses.cli import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.ablate().parse_args()

import pandas as pd
import torch

from analyses.ablation import CLASSES, Ablation, Method, classify, damage
from analyses.cli import command
from analyses.cli.opened import OpenedModel
from analyses.context import ablated
from analyses.evaluator import Evaluator, mark_screened
from analyses.pruning import prune_heads
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits.positions import Positions, as_indices
from interp.errors import InputError, option
from interp.measure.metrics import ACCURACY, MetricSpec
from interp.measure.sweep import Measured
from interp.models.lens import Model
from interp.models.sites import Component, Kind, Names, group_name, parse
from interp.models.tokens import unpadded
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.panels import PAGE_WEIGHTS, leading_panels
from interp.report.scores import Scores, by_size
from interp.report.views import Attention, Table, View
from interp.report.words import counted, listed, number, with_interval

__all__ = ["ablate", "ablate_heads", "ablated", "main", "prune_heads"]

_SETS: dict[str, tuple[Kind, ...]] = {"heads": ("z",), "mlps": ("mlp_out",), "all": ("z", "mlp_out")}


def ablate_heads(
    model: Model,
    data: Batch,
    *,
    heads: Names | None = None,
    method: Method = "mean",
    metric: MetricSpec = None,
    positions: Positions = None,
    reference: Batch | None = None,
    seed: int = 0,
    executor: Choice = "auto",
    screen: int | None = None,
) -> Scores:
    """Ablate each head alone, or each of `heads`. The other options are those of `ablate`."""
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


def ablate(
    model: Model,
    data: Batch,
    *,
    components: Names = "heads",
    groups: Sequence[Names] | str | None = None,
    method: Method = "mean",
    metric: MetricSpec = None,
    positions: Positions = None,
    reference: Batch | None = None,
    seed: int = 0,
    executor: Choice = "auto",
    screen: int | None = None,
) -> Scores:
    """The effect, baseline less ablated, of each of `components` alone or of each of `groups` as a whole.

    `components` is `heads`, `mlps`, `all`, or names. A group is names, such as `"L9H6,L9H9"`. The activation is
    replaced at every position unless `positions` names some; -1 is the prompt's last. `mean` averages over `data`, or
    over `reference`; `resample` takes the corrupt prompt's activation or, without one, another example's. With
    `screen`, all is first run in bfloat16, and only that many of the largest effects are then measured exactly.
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
    if joint:
        parts = list(dict.fromkeys(part for group in joint for part in group))
    elif kinds is None:
        parts = list(parse(components, evaluator.config))
    elif not (parts := evaluator.reaching(evaluator.select(None, *kinds), places)):
        raise InputError("this model is attention-only: it has no MLPs")
    ablation = Ablation.prepare(evaluator, parts, method, places, reference)
    edited = [*joint, *([part] for part in parts)]
    measured = ablation.measure(edited, [evaluator.metric], title="Ablating", screen=screen)
    clean = measured.clean[0]
    names = [group_name(group) for group in edited]
    table = evaluator.effects(names, clean - measured.edited[0], drops_in_accuracy=evaluator.metric is ACCURACY)
    averaged = None if reference is None else len(reference)
    summary = evaluator.summary(clean, **ablation.summary(), reference_examples=averaged, screen=screen)
    warnings = [*mark_screened(table, measured), *evaluator.warnings(clean), *ablation.edit.warnings]

    table["ablated"] = summary["baseline"] - table.effect
    table["class"] = classify(damage(evaluator.metric, summary["baseline"], table.effect))
    main_rows, singles = (table[: len(joint)], table[len(joint) :]) if joint else (table, table)
    worst = int((evaluator.metric.sign * main_rows.effect).argmax())
    label = f"drop in {evaluator.metric.name}"
    views = [
        *(
            [_group_figure(joint, main_rows, singles, label)]
            if joint
            else component_maps("Effect of ablation", table, label)
        ),
        Table("Effects", by_size(table), _CAPTION),
        *_attention(evaluator, [edited[row][0] for row in by_size(singles).index]),
        _examples(evaluator, ablation, measured, worst, edited[worst]),
        evaluator.token_table(),
    ]
    tables = {"classes": main_rows[["component", "ablated", "class"]]} | ({"members": singles} if joint else {})
    finding = _finding(
        evaluator, method, summary["baseline"], main_rows.iloc[worst], singles, edited[worst], bool(joint)
    )
    profile = evaluator.profile(table, label, clean - measured.edited[0])
    return Scores("Ablation", finding, views, warnings, summary, tables, main_rows, profile=profile)


_CAPTION = (
    "The effect is the baseline less the ablated value; low and high bound its 95% interval. "
    "Ablating a critical component costs over 30% of the performance, a moderate one 1% to 30%, and a redundant one "
    "changes it by under 1%. An opposing one works against the answer: the model does 1% better or more without it."
)


def _finding(
    evaluator: Evaluator,
    method: str,
    baseline: float,
    worst: pd.Series,
    singles: pd.DataFrame,
    members: list[Component],
    joint: bool,
) -> str:
    change = (
        f"{method} ablation takes {evaluator.metric.name} from {number(baseline)} to {number(worst.ablated)}, "
        f"an effect of {with_interval(worst.effect, worst.low, worst.high)}"
    )
    if joint:
        alone = singles.effect[singles.component.isin(map(str, members))].sum()
        return f"For {worst.component} together, {change}; their single effects add up to {number(alone, 3)}."
    if len(singles) == 1:
        verdict = "works against the answer" if worst["class"] == "opposing" else f"is {worst['class']}"
        return f"{worst.component} {verdict}: {change}."
    tally = singles["class"].value_counts()
    classes = listed(f"{tally.get(name, 0)} {name}" for name in CLASSES if name in tally or name != "opposing")
    lead = (
        f"{worst.component} matters most: {change}"
        if evaluator.metric.sign * worst.effect > 0
        else "No single ablation does harm"
    )
    against = by_size(singles[singles["class"] == "opposing"])
    opposing = "".join(
        f" {row.component} works against the answer most: without it, {evaluator.metric.name} is {number(row.ablated)}."
        for row in against.head(1).itertuples()
    )
    return f"{lead}. Each judged alone, the {counted(len(singles), 'component')} are {classes}.{opposing}"


def _group_figure(joint: list[list[Component]], together: pd.DataFrame, singles: pd.DataFrame, label: str) -> View:
    alone = singles.set_index("component").effect
    sums = together.assign(effect=[alone[list(map(str, group))].sum() for group in joint], low=None, high=None)
    table = pd.concat([together.assign(how="together"), sums.assign(how="sum of single effects")])
    return figures.bars("Groups", table, x="component", y="effect", by="how", y_title=label)


def _attention(evaluator: Evaluator, ranked: list[Component]) -> list[View]:
    heads = [part for part in ranked if part.site.kind == "z"][:6]
    panels = leading_panels(evaluator.backend, evaluator.batch, heads, PAGE_WEIGHTS // 4)
    caption = "The heads with the largest effects, unablated, on the first examples."
    return [Attention("Attention of the top heads", panels, caption)] if panels else []


def _examples(evaluator: Evaluator, ablation: Ablation, measured: Measured, edit: int, parts: list[Component]) -> Table:
    before, after = measured.clean[0], measured.edited[0, edit]
    order = (evaluator.metric.sign * (after - before)).argsort(stable=True)
    rows = order[torch.linspace(0, len(order) - 1, min(8, len(order))).round().long()]
    batch, name = evaluator.batch[rows], evaluator.metric.name

    def texts(tokens: torch.Tensor) -> list[str]:
        return [batch.codec.decode(unpadded(row)) for row in tokens]

    frame = {"row": rows + 1, "input": evaluator.inputs(batch), "answer": texts(batch.answers)}
    frame |= {"before": texts(ablation.outputs([], rows)), "after": texts(ablation.outputs(parts, rows))}
    frame |= {f"{name} before": before[rows], f"{name} after": after[rows]}
    caption = "What the model generates, on examples spread evenly from the most harmed to the least."
    return Table(f"Predictions before and after ablating {group_name(parts)}", pd.DataFrame(frame), caption)


def _command(opened: OpenedModel, given: Namespace) -> dict[str, Scores]:
    data = opened.data(pairs=given.metric == "logit_diff")
    shared: dict[str, Any] = command.shared(given) | {"method": given.method, "positions": command.positions(given)}
    if given.reference:
        shared["reference"] = opened.data(given.reference)
    results = {
        "scores": ablate(
            opened.model, data, components=given.components, groups=given.group, screen=given.screen, **shared
        )
    }
    if given.prune:
        results["pruning"] = prune_heads(
            opened.model, data, validation=opened.validation(given.metric == "logit_diff"), **shared
        )
    return results


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("ablate", argv)


if __name__ == "__main__":
    sys.exit(main())
