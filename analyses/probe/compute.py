"""Linear probes: where a label can be read from the activations, and whether the model uses that direction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.common.place_choice import choose_places, directions_file, rows_of
from analyses.common.place_views import place_name
from analyses.probe.judging import ProbeVerdicts, at_chosen_places
from analyses.probe.view import ProbeView
from interp.data.batch import Batch
from interp.data.labels import Labels, Numbers
from interp.data.splits import Fold, find_groups
from interp.edits.operations import Add, Project
from interp.errors import InputError, option, shown
from interp.flags import Flag
from interp.measure.places import Place, values_at
from interp.measure.probes import Activations, CrossValidated, Probe, check_labels, inner_scores
from interp.measure.sweep import Trial, sweep
from interp.models.model import AnyModel
from interp.models.sites import Component, Site, sites
from interp.progress import progress_bar
from interp.report.scores import Scores
from interp.results.effects import Effects

_HELD_FLOATS = 100_000_000
"""A probe needs all the examples at once. With more activations than this, the places take turns."""


@options.exact_and_documented
def probe(
    model: AnyModel,
    data: Batch,
    label: Annotated[str, Flag(metavar="COLUMN")],
    *,
    components: options.Places = None,
    positions: options.EachPosition = "last",
    group: options.Group = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Fit linear probes for a label, and test whether the model uses the direction that each finds.

    Args:
        label: The column of `data` to predict.
        components: `"heads"`, `"mlps"`, or names. By default, the embeddings and each layer's `resid_post`.
        positions: The tokens to probe, each by itself: indices, `"last"`, or names such as `"subject:last"`.
        group: A column whose rows stay in one fold when they share its value. By default, related rows are found.

    Returns:
        `Scores` whose effect is cross-validated accuracy. The table also has the accuracy on `shuffled` labels and of
        the `majority` class; `drop`, what the metric loses when the direction is projected out; and the verdicts
        `readable` and `used`. `directions` has the probes that were fitted to all the examples.
    """
    if metric is None and isinstance(data, Batch) and not data.answered:
        metric = "kl"  # texts with a label have no answer to lose, but their next token can change
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    labels = Labels.of(evaluator.batch, label)
    check_labels(labels)
    groups = find_groups([evaluator.batch], group, labels)
    folds = groups.folds(labels.numbers, evaluator.seed)
    places = choose_places(evaluator, components, positions, _stream(evaluator))
    rare_classes = _check_classes(labels, folds, groups.column)
    shuffled = np.random.default_rng(evaluator.seed).permutation(labels.numbers)
    can_choose = len(places) > 1 and len(folds) > 2
    probed, inner = _fit(evaluator, places, labels, shuffled, folds, can_choose)

    rows = rows_of(places)
    right = np.array([each.real.right for each in probed])
    accuracy = _shares(evaluator, rows, right)
    majority = np.bincount(labels.numbers).max() / len(labels.numbers)
    clean, drops, shuffled_drops = _use(evaluator, rows, places, probed, folds)
    verdicts = ProbeVerdicts(accuracy, majority, drops, shuffled_drops, evaluator.metric, groups)
    table = _table(verdicts, probed)
    settings = {"label": labels.column, "classes": labels.classes, "folds": len(folds), **groups.summary()}
    best = None
    if can_choose:
        place, read = at_chosen_places(right, np.array(inner), folds)
        best = verdicts.table(_shares(evaluator, rows.iloc[[place]], read[None])).iloc[0].rename(place)
        settings |= {"best": place_name(best), "best_accuracy": float(best.effect)}
    view = ProbeView(
        label="probe accuracy",
        tokens=token_table(evaluator),
        extremes_title="Examples that the probe at {} reads rightly and wrongly",
        verdicts=verdicts,
        best=best,
    )
    return Scores(
        "Probes",
        table,
        accuracy,
        view,
        evaluator.summary(clean, score="probe accuracy", **settings),
        [*labels.warnings, *rare_classes, *evaluator.warnings(clean)],
        {"probes": table},
        files=directions_file(places, [torch.from_numpy(each.final.directions) for each in probed]),
    )


@dataclass(frozen=True, eq=False)
class _Probed:
    real: CrossValidated
    control: CrossValidated
    remaining: float
    """The accuracy of a second probe, once the first one's directions are gone."""
    final: Probe

    @classmethod
    def of(cls, x: Activations, labels: Numbers, shuffled: Numbers, folds: Sequence[Fold]) -> "_Probed":
        real, control = (CrossValidated.of(x, own, folds) for own in (labels, shuffled))
        remaining = float(CrossValidated.of(x, labels, folds, without=real).right.mean())
        return cls(real, control, remaining, Probe.fit(x, labels))


def _fit(
    evaluator: Evaluator,
    places: Sequence[Place],
    labels: Labels,
    shuffled: Numbers,
    folds: Sequence[Fold],
    can_choose: bool,
) -> tuple[list[_Probed], list[np.ndarray]]:
    """The probes at each place, and if a place is to be chosen, their scores within each fold's training rows."""
    probed = []
    inner = []
    with progress_bar("Probing", len(places)) as advance:
        for x in _activations(evaluator, places):
            probed.append(_Probed.of(x, labels.numbers, shuffled, folds))
            if can_choose:
                inner.append(inner_scores(x, labels.numbers, folds))
            advance(1)
    return probed, inner


def _shares(evaluator: Evaluator, rows: pd.DataFrame, right: np.ndarray) -> Effects:
    return replace(evaluator.effects(rows, torch.from_numpy(right)), of_share=True)


def _table(verdicts: ProbeVerdicts, probed: Sequence[_Probed]) -> pd.DataFrame:
    drops = verdicts.table(verdicts.drops)
    return verdicts.table(verdicts.accuracy).assign(
        shuffled=[each.control.right.mean() for each in probed],
        majority=verdicts.majority,
        readable=verdicts.readable(),
        drop=drops.effect,
        drop_low=drops.low,
        drop_high=drops.high,
        shuffled_drop=verdicts.shuffled_drops.mean,
        used=verdicts.used(),
        remaining=[each.remaining for each in probed],
    )


def _stream(evaluator: Evaluator) -> list[Component]:
    found = []
    for site in sites(evaluator.config, "resid_post"):
        if site.layer == 0:
            found.append(Component(Site("resid_pre", 0, site.stack), embed=True))
        found.append(Component(site))
    return found


def _check_classes(labels: Labels, folds: Sequence[Fold], grouped_by: str | None) -> list[str]:
    alone = [name for n, name in enumerate(labels.classes) if sum((labels.numbers[f] == n).any() for f in folds) < 2]
    if grouped_by:
        cause = f"has one value of {grouped_by}, so all its rows are held out together"
        remedy = f"add examples, or name another column with {option('group', 'COLUMN')}"
    else:
        cause = "is too rare"
        remedy = "add some"
    if len(labels.classes) - len(alone) < 2:
        raise InputError(f"the class {shown(alone[0])} of {labels.column} {cause}, and no probe can learn it; {remedy}")
    others = f" The same holds for {len(alone) - 1} more." if len(alone) > 1 else ""
    return [f"The class {shown(name)} {cause}, and so is always read wrongly.{others}" for name in alone[:1]]


def _activations(evaluator: Evaluator, places: Sequence[Place]) -> Iterator[Activations]:
    batch = evaluator.batch
    config = evaluator.config
    together = max(1, _HELD_FLOATS // (len(batch) * max(place.width(config) for place in places)))
    for start in range(0, len(places), together):
        own = places[start : start + together]
        found = [torch.empty(len(batch), place.width(config)) for place in own]
        for rows, values in values_at(evaluator.backend, batch, own):
            for whole, part in zip(found, values, strict=True):
                whole[rows] = part
        yield from (found.pop(0).numpy() for _ in own)


def _use(
    evaluator: Evaluator, rows: pd.DataFrame, places: Sequence[Place], probed: Sequence[_Probed], folds: Sequence[Fold]
) -> tuple[Tensor, Effects, Effects]:
    """The unedited metric, and what it loses without each probe's direction, and without its control's.

    Each example is edited by the probes that were not fitted to it.
    """
    batch = evaluator.batch
    metric = evaluator.metric
    clean = torch.empty(len(batch)).double()
    edited = torch.empty(2 * len(places), len(batch)).double()
    for number, fold in enumerate(map(torch.from_numpy, folds)):
        trials = [
            _projected_out(place, fitted.probes[number])
            for place, each in zip(places, probed, strict=True)
            for fitted in (each.real, each.control)
        ]
        title = f"Projecting out, fold {number + 1} of {len(folds)}"
        measured = sweep(evaluator.backend, batch[fold], trials, [metric], title=title)
        clean[fold] = measured.clean[0]
        edited[:, fold] = measured.edited[0]
    return clean, evaluator.drops(rows, clean, edited[::2]), evaluator.drops(rows, clean, edited[1::2])


def _projected_out(place: Place, fitted: Probe) -> Trial:
    """The coordinate becomes its mean. Zero would also take away a constant that later layers expect."""
    if not fitted.directions.any():
        return []
    return place.trial(
        Project(torch.from_numpy(fitted.directions)), Add(torch.from_numpy(fitted.part_read(fitted.centre)))
    )
