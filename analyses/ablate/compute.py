"""Ablation: remove heads, MLPs or neurons, and measure what the model loses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pandas as pd

from analyses.ablate.predictions import first_choices, predictions
from analyses.ablate.view import AblationView
from analyses.common import options
from analyses.common.ablation import Ablation
from analyses.common.attention_panels import PAGE_WEIGHTS, TOP_HEADS, leading_panels
from analyses.common.classes import Damage
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.generated_texts import swept, with_texts
from analyses.common.measured_rows import MeasuredRows
from analyses.common.neuron_evidence import neuron_tables, neurons_to_note
from analyses.common.neurons import is_layer, layers_to_rank, neuron_labels
from analyses.common.position_axes import Axes, cells, position_axes
from analyses.common.token_effects import token_drops
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.positions import Indices, as_indices
from interp.errors import InputError, option
from interp.flags import Flag
from interp.measure.candidates import Candidates, Neurons, Trials
from interp.measure.notes import Notes
from interp.measure.screening import Screened
from interp.models.model import AnyModel
from interp.models.sites import SETS, Component, Kind, Names, group_name, parse, split_names, why_none
from interp.report.scores import Scores
from interp.results.rows import by_size, measured_rows

Group = Sequence[Component]


@options.exact_and_documented
def ablate_heads(
    model: AnyModel,
    data: Batch,
    *,
    heads: Names | None = None,
    by_position: bool = False,
    method: options.Method = "mean",
    metric: options.MetricOrGenerated = None,
    by_token: options.ByToken = False,
    positions: options.Positions = None,
    reference: options.Reference = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Ablate each head by itself, and measure what the metric loses.

    Args:
        heads: Names such as `"L9H6,L9H9"`. By default, every head.
        by_position: Ablate each position by itself.

    Returns:
        `Scores` with a row for each head. The effect is the baseline less the ablated value.
    """
    chosen = "heads" if heads is None else heads
    return ablate(
        model,
        data,
        components=chosen,
        by_position=by_position,
        method=method,
        metric=metric,
        by_token=by_token,
        positions=positions,
        reference=reference,
        seed=seed,
        executor=executor,
        screen=screen,
    )


@options.exact_and_documented
def ablate(
    model: AnyModel,
    data: Batch,
    *,
    components: Annotated[Names, Flag(metavar="NAMES")] = "heads",
    groups: Annotated[
        Sequence[Names] | str | None,
        Flag(
            "Ablate these together, such as L9H6,L9H9; may be repeated.",
            name="--group",
            metavar="NAMES",
            action="append",
        ),
    ] = None,
    by_position: Annotated[bool, Flag()] = False,
    method: options.Method = "mean",
    metric: options.MetricOrGenerated = None,
    by_token: options.ByToken = False,
    positions: options.Positions = None,
    reference: options.Reference = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Ablate heads, MLPs or neurons, one at a time or in groups, and measure what the metric loses.

    Args:
        components: `"heads"`, `"mlps"`, `"all"`, `"experts"`, `"routers"`, or names.
            `"neurons"`, or `"L11.neurons"` for one layer, screens neurons and gives the largest 100, or `screen`.
        groups: Sets of components that are each ablated as a whole, such as `["L9H6,L9H9"]`.
        by_position: Ablate each component at each position by itself, or at each of `positions`. Prompts of unequal
            length are lined up at their ends.
        method: `"mean"` takes the average over `data` or `reference`, and `"zero"` zero. `"resample"` takes the corrupt
            prompt's activation or, without one, another example's.

    Returns:
        `Scores` with a row for each component or group. The effect is the baseline less the ablated value.
        `tables["estimates"]` has the estimates of whatever was screened.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed, generates=True)
    places = as_indices(positions)
    if not isinstance(components, str):
        components = split_names(components)
    joint = _groups(evaluator, groups, components)
    parts = _parts(evaluator, components, joint, places)
    axes = _axes(evaluator, parts, joint, places) if by_position else {}
    ablation = Ablation.prepare(evaluator, parts, method, places, reference, axes)
    candidates, labels = _candidates(evaluator, ablation, joint, axes)
    notes = Notes(neurons_to_note(evaluator, parts), first_choices(evaluator))
    screened = swept(evaluator, candidates, screen, by_token, "Ablating", notes)
    ranking = MeasuredRows(screened, labels)
    settings = ablation.summary() | {"reference_examples": None if reference is None else len(reference)}
    if by_position:
        settings["by_position"] = True
    summary = evaluator.summary(screened.clean, **settings, screen=screen, **ranking.summary)
    scores = _result(evaluator, ablation, candidates, ranking, summary, len(joint), axes, notes)
    return with_texts(scores, evaluator, screened)


def _result(
    evaluator: Evaluator,
    ablation: Ablation,
    candidates: Candidates,
    ranking: MeasuredRows,
    summary: dict[str, Any],
    groups: int,
    axes: Axes,
    notes: Notes,
) -> Scores:
    """The first rows are those of the `groups`, if there are any. Their members then go in a table of their own."""
    screened = ranking.screened
    trials = [candidates.trial(number) for number in screened.rows]
    effects = evaluator.drops(ranking.rows, screened.clean, screened.edited, counted=evaluator.reached(trials))
    effects = ranking.chosen(effects)
    table = effects.table.copy() if groups else effects.means()
    table["ablated"] = np.where(effects.measured, effects.mean_of(screened.edited.numpy()), np.nan)
    table["class"] = Damage(effects, evaluator.metric).classes()
    main_rows = table[:groups] if groups else table
    singles = table[groups:]

    tables = {"classes": main_rows.filter(["component", "position", "ablated", "class", "exact"])}
    if groups:
        tables["members"] = singles
    tables |= ranking.tables | neuron_tables(evaluator, singles, ablation.edit.positions, notes.neurons)
    tables |= token_drops(evaluator, effects, screened.tokens)
    view = _view(evaluator, ablation, screened, [trial[0] for trial in trials], table, groups, axes, notes)
    warnings = [*ranking.warnings, *evaluator.warnings(screened.clean), *ablation.edit.warnings]
    return Scores("Ablation", main_rows, effects, view, summary, warnings, tables)


def _kinds(components: Names) -> tuple[Kind, ...] | None:
    """What a word such as `heads` stands for. None for names."""
    return SETS.get(components.lower()) if isinstance(components, str) else None


def _groups(evaluator: Evaluator, groups: Sequence[Names] | str | None, components: Names) -> list[Group]:
    if groups is None:
        return []
    listed = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
    joint: list[Group] = [parse(group, evaluator.config) for group in listed]
    if joint and _kinds(components) != SETS["heads"]:
        raise InputError(
            f"give {option('components', 'NAMES')} to ablate each alone, or groups to ablate several together, but not "
            "both; a group's members are always measured alone too"
        )
    return joint


def _parts(evaluator: Evaluator, components: Names, joint: list[Group], places: Indices) -> list[Component]:
    """All that will be ablated."""
    if joint:
        return list(dict.fromkeys(part for group in joint for part in group))
    kinds = _kinds(components)
    if kinds is None:
        return layers_to_rank(evaluator, components, places) or list(parse(components, evaluator.config))
    parts = evaluator.reaching(evaluator.select(None, *kinds), places)
    if not parts:
        raise InputError(why_none(evaluator.config, kinds[0]))
    return parts


def _axes(evaluator: Evaluator, parts: list[Component], joint: list[Group], places: Indices) -> Axes:
    if joint:
        raise InputError(
            f"{option('by_position')} ablates one component at a time; ablate a group at chosen positions, with "
            f"{option('positions', 'POSITION')}"
        )
    if is_layer(parts[0]):
        raise InputError(
            f"neurons are ranked by their whole effect, without {option('by_position')}; rank them first, and then "
            "name the top ones"
        )
    return position_axes(evaluator, parts, places)


def _candidates(
    evaluator: Evaluator, ablation: Ablation, joint: list[Group], axes: Axes
) -> tuple[Candidates, pd.DataFrame]:
    """With their labels: groups and their members, single components, those by position, or whole layers' neurons."""
    parts = ablation.edit.components
    if axes:
        each, labels = cells(parts, axes, ablation.edit.positions)
        return Trials([[ablation.at(part, index)] for part, index in each]), labels
    if not joint and is_layer(parts[0]):
        neurons = Neurons(ablation.edit, evaluator.config)
        return neurons, neuron_labels(neurons)
    groups = [*joint, *([part] for part in parts)]
    labels = pd.DataFrame({"component": [group_name(group) for group in groups]})
    return Trials([ablation.of(group) for group in groups]), labels


def _view(
    evaluator: Evaluator,
    ablation: Ablation,
    screened: Screened,
    edits: list[BoundEdit],
    table: pd.DataFrame,
    groups: int,
    axes: Axes,
    notes: Notes,
) -> AblationView:
    """`edits` has each row's. The first rows are those of the `groups`, if there are any."""
    main_rows = table[:groups] if groups else table
    worst = int((evaluator.metric.sign * measured_rows(main_rows).effect).idxmax())
    singles = [edits[row].components[0] for row in by_size(measured_rows(table[groups:])).index]
    heads = [part for part in dict.fromkeys(singles) if part.site.kind == "z"][:TOP_HEADS]
    most_harmful = replace(ablation, edit=edits[worst])
    measured = len(measured_rows(table))
    return AblationView(
        label=f"drop in {evaluator.metric.name}",
        tokens=token_table(evaluator),
        panels=head_panels(evaluator, table),
        metric=evaluator.metric,
        axes=axes,
        top_heads=leading_panels(evaluator.backend, evaluator.batch, heads, PAGE_WEIGHTS // 4),
        predictions=predictions(
            evaluator, most_harmful, notes.choices, screened.clean, screened.edited[worst], measured
        ),
    )
