"""Steering without corrupt prompts. With no other run to swap from, a direction is judged by adding it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.common.holdout import Holdout
from analyses.common.place_choice import directions_file
from analyses.common.place_views import place_name
from analyses.steer.contrasts import Contrast, choose_contrast
from analyses.steer.steering_evidence import addition_tables
from analyses.steer.unpaired_view import AdditionView
from interp.data.batch import Batch
from interp.data.labels import Labels
from interp.edits.operations import Add
from interp.edits.positions import Positions
from interp.errors import InputError, option
from interp.measure.contrasts import Vector
from interp.measure.interchange import random_basis
from interp.measure.metrics import KL, MetricSpec, choose_metric
from interp.measure.places import Place
from interp.measure.sweep import sweep
from interp.models.config import Config
from interp.models.feed import GENERATED
from interp.models.sites import Names
from interp.report.scores import Scores
from interp.results.effects import Effects


def steer_unpaired(
    evaluator: Evaluator,
    components: Names | None,
    positions: Positions,
    label: str | None,
    group: str | None,
    validation: Batch | None,
    reference: Batch | None,
    metric: MetricSpec,
) -> Scores:
    """The evaluator's own metric plays no part: the examples may have no answers yet."""
    _check(evaluator.batch, metric)
    contrast = choose_contrast(evaluator, label, metric)
    places = contrast.places(evaluator, components, positions)
    holdout = Holdout.of(evaluator, validation, group, contrast.classes(evaluator.batch), stratified=True)
    fitting = holdout.choosing
    if validation is not None:
        contrast.places(fitting, components, positions)
    held_out = _with_equal_classes(holdout.reporting, contrast)
    vectors = contrast.vectors(fitting, places)
    if not any(vector.any() for vector in vectors):
        raise InputError("both sides have the same activations here, so there is no direction; choose later components")

    controls = [_random_like(vector, evaluator.seed + number) for number, vector in enumerate(vectors, 1)]
    ranked, sign = _ranked_places(Scoring.of(fitting, contrast, metric), places, vectors)
    best = ranked[0]
    scoring = Scoring.of(held_out, contrast, metric)
    found = scoring.swings(places, vectors, "Steering")
    random = scoring.swings(places, controls, "Adding random directions")

    table = found.effects.table.assign(random=random.effects.mean, length=[float(each.norm()) for each in vectors])
    tables = {"additions": table, "training-rows": pd.DataFrame({"row": fitting.batch.described.row_numbers})}
    if scoring.classes is not None and len(scoring.classes.classes) > 1:
        tables["classes"] = _by_class(found.effects.take([best]), scoring.classes)
    added = _where_added(places[best], evaluator.config)
    both = {"found": vectors[best], "random": controls[best]}
    tables |= addition_tables(scoring.evaluator, held_out.batch, added, both, scoring.classes, reference)
    summary = scoring.evaluator.summary(
        found.unedited,
        method="mean-difference",
        **contrast.summary(),
        **_split_summary(holdout, held_out),
        best=place_name(table.iloc[best]),
        added_at=added.position,
    )
    view = AdditionView(
        label=f"swing in {scoring.evaluator.metric.name}",
        tokens=token_table(held_out),
        extremes_title="Examples that the direction at {} moves most and least",
        best=best,
        sign=sign,
        random=random.effects.take([best]),
    )
    warnings = [*holdout.split.warnings, *contrast.warnings(fitting.batch), *held_out.batch.warnings]
    warnings += evaluator.backend.model.warnings
    order = list(dict.fromkeys([*table.component[ranked], *table.component]))
    files = directions_file(places, [vector[None] for vector in vectors])
    return Scores("Steering", table, found.effects, view, summary, warnings, tables, order, files=files)


def _check(batch: Batch, metric: MetricSpec) -> None:
    if metric == KL.name:
        raise InputError(
            "kl rises whichever way the model is steered, so it cannot tell whether a direction works; leave out "
            f"{option('metric', 'kl')}"
        )
    if GENERATED in (str(name).lower() for name in batch.columns):
        raise InputError(f"a direction is added at the position {GENERATED}, so rename your column of that name")


@dataclass(frozen=True, eq=False)
class Swings:
    effects: Effects
    unedited: Float[Tensor, " example"]


@dataclass(frozen=True, eq=False)
class Scoring:
    """Some examples, as they are scored under a direction."""

    evaluator: Evaluator
    contrast: Contrast
    classes: Labels | None

    @classmethod
    def of(cls, evaluator: Evaluator, contrast: Contrast, metric: MetricSpec) -> "Scoring":
        scored = contrast.scored(evaluator)
        scoring = replace(evaluator, batch=scored, metric=choose_metric(metric, scored))
        return cls(scoring, contrast, contrast.classes(evaluator.batch))

    def swings(self, places: Sequence[Place], vectors: Sequence[Vector], title: str) -> Swings:
        """The metric with each vector added, less that with it subtracted. So harm that any push does cancels out."""
        evaluator = self.evaluator
        trials = [
            _where_added(place, evaluator.config).trial(Add(way * vector))
            for way in (1, -1)
            for place, vector in zip(places, vectors, strict=True)
        ]
        measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric], title=title)
        added, subtracted = measured.edited[0].chunk(2)
        swings = added - subtracted
        if (signs := self.contrast.signs(evaluator.batch)) is not None:
            swings = swings * torch.from_numpy(signs)
        is_right_or_wrong = bool(((measured.edited == 0) | (measured.edited == 1)).all())
        effects = replace(evaluator.effects(self.contrast.rows(places), swings), of_accuracy=is_right_or_wrong)
        return Swings(effects, measured.clean[0])


def _where_added(place: Place, config: Config) -> Place:
    """While the model writes. Where it does not write, at the place that was read."""
    if config.generates and not place.component.site.on_source:
        return Place(place.component, GENERATED)
    return place


def _random_like(vector: Vector, seed: int) -> Vector:
    return random_basis(1, len(vector), seed)[0] * vector.norm()


def _with_equal_classes(evaluator: Evaluator, contrast: Contrast) -> Evaluator:
    """If classes are pushed opposite ways, a direction that merely raises every score would seem to work on the larger.

    So that class gives up some of its examples.
    """
    signs = contrast.signs(evaluator.batch)
    if signs is None:
        return evaluator
    shuffled = pd.Series(signs).sample(frac=1, random_state=evaluator.seed % 2**32)
    kept = shuffled.groupby(shuffled).head(shuffled.value_counts().min()).index
    return replace(evaluator, batch=evaluator.batch[np.sort(kept)])


def _ranked_places(fitting: Scoring, places: Sequence[Place], vectors: Sequence[Vector]) -> tuple[list[int], int]:
    """The numbers of the places that have a direction, the best first; and -1 if a fall in the metric is its success.

    Each class counts alike, so that a direction gains nothing by favouring the commoner answer.
    """
    contrast = fitting.contrast
    varied = [number for number, vector in enumerate(vectors) if vector.any()]
    sign = fitting.evaluator.metric.sign
    if len(varied) == 1 and contrast.has_a_better_side:
        return varied, sign
    swings = fitting.swings([places[n] for n in varied], [vectors[n] for n in varied], "Choosing a place")
    by_example = pd.DataFrame(swings.effects.values.T)
    by_class = by_example if fitting.classes is None else by_example.groupby(fitting.classes.numbers).mean()
    means = by_class.mean().to_numpy()
    merit = sign * means if contrast.has_a_better_side else np.abs(means)
    order = np.argsort(-merit, kind="stable")
    if not contrast.has_a_better_side:
        sign = -1 if means[order[0]] < 0 else 1
    return [varied[index] for index in order], sign


def _by_class(effects: Effects, classes: Labels) -> pd.DataFrame:
    names = pd.Series(np.array(classes.classes)[classes.numbers], name="class")
    return effects.by(names).sort_values("class", ignore_index=True)


def _split_summary(holdout: Holdout, held_out: Evaluator) -> dict[str, Any]:
    return {
        "training_examples": len(holdout.choosing.batch),
        "left_out_to_balance": len(holdout.reporting.batch) - len(held_out.batch),
        **holdout.split.summary(),
    }
