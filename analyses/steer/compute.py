"""`steer`, and its directions from clean and corrupt pairs. Those from other examples are in `unpaired`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, get_args

import torch
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.common.holdout import Holdout
from analyses.common.place_choice import choose_places, directions_file
from analyses.common.place_views import place_name
from analyses.steer.interchange_accuracy import STEPS, Criterion, Swaps, learnt_bases, ranked_places
from analyses.steer.steering_evidence import BOTH_WAYS, steering_tables
from analyses.steer.unpaired import steer_unpaired
from analyses.steer.view import SteeringView
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.labels import Labels
from interp.edits.checks import check_unequal_pairs
from interp.edits.positions import Positions, as_indices
from interp.errors import InputError, option, require_choice, whole_number
from interp.flags import Flag, at_least
from interp.measure.interchange import Basis, Pairs, coordinates, mean_differences, orthonormal
from interp.measure.metrics import ACCURACY, KL
from interp.measure.places import Place
from interp.measure.sweep import Measured, sweep
from interp.models.model import AnyModel
from interp.models.sites import Names
from interp.report.scores import Scores

Method = Literal["mean-difference", "das"]


@options.exact_and_documented
def steer(
    model: AnyModel,
    data: Batch,
    *,
    method: Annotated[Method, Flag()] = "mean-difference",
    rank: Annotated[int, Flag(metavar="N", type=at_least(1))] = 1,
    components: options.Places = None,
    positions: options.EachPosition = "last",
    label: Annotated[str | None, Flag(metavar="COLUMN")] = None,
    group: options.Group = None,
    steps: Annotated[int, Flag(metavar="N", type=at_least(1))] = STEPS,
    validation: Batch | None = None,
    reference: Annotated[Batch | None, Flag(metavar="NAME|FILE")] = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Find a direction between two kinds of example, and steer the model with it.

    With corrupt prompts, it runs from those to the clean ones. Without them it runs between the two classes of a
    `label` or, with no label, from each prompt's wrong answer to its right one (contrastive activation addition).

    Args:
        data: Examples with corrupt prompts, with a label, or with wrong answers.
        method: `"mean-difference"`, or `"das"` to learn it from corrupt prompts by distributed alignment search.
        rank: Of the subspace that `"das"` learns.
        components: `"heads"`, `"mlps"`, or names. By default, each layer's `resid_post`.
        label: A column of two values: each example's class or, with corrupt prompts, which way each pair goes.
        steps: Of training, for `"das"`.
        validation: Examples to find the directions on, and to choose the best. By default, a random half of `data`.
        reference: Unrelated prompts, on which to measure what steering costs. A language model has some built in.

    Returns:
        `Scores` with a row for each place, measured on held-out examples beside a `random` direction. With corrupt
        prompts the effect is interchange accuracy: the share of them that give the clean answer once the direction's
        coordinate is taken from the clean run. Without, it is the metric with the direction added less that with it
        subtracted. `tables` holds `strengths`, `cost` and `generations` for the direction that did best on the
        validation examples, which is `top(1)`; `directions` has them all.
    """
    has_pairs = getattr(data, "corrupt", None) is not None
    evaluator = Evaluator.of(model, data, metric if has_pairs else KL.name, executor, seed)  # kl needs no answers
    require_choice("method", method, get_args(Method))
    rank = whole_number("rank", rank, 1)
    steps = whole_number("steps", steps, 1)
    if method != "das" and rank > 1:
        raise InputError(f"a difference of means is one direction; for a rank of {rank}, use {option('method', 'das')}")
    reference = None if reference is None else for_model(reference, evaluator.backend.model)
    if has_pairs:
        return _steer_pairs(evaluator, method, rank, steps, components, positions, label, group, validation, reference)
    if method == "das":
        raise InputError("das learns a swap between two prompts, so it needs corrupt prompts: a `corrupt` column")
    return steer_unpaired(evaluator, components, positions, label, group, validation, reference, metric)


def _steer_pairs(
    evaluator: Evaluator,
    method: Method,
    rank: int,
    steps: int,
    components: Names | None,
    positions: Positions,
    label: str | None,
    group: str | None,
    validation: Batch | None,
    reference: Batch | None,
) -> Scores:
    places = _places_of_pairs(evaluator, components, positions)
    to_balance = None if label is None or validation is not None else Labels.of(evaluator.batch, label)
    holdout = Holdout.of(evaluator, validation, group, to_balance)
    fitting = holdout.choosing
    evaluator = holdout.reporting
    if validation is not None:
        _places_of_pairs(fitting, components, positions)
    backend = evaluator.backend
    batch = evaluator.batch
    criterion = Criterion.of(evaluator)
    labels = None if label is None else _two_labels(fitting.batch, label)
    unedited = sweep(backend, batch, [], [evaluator.metric, criterion.met, ACCURACY], corrupt=batch.corrupted())
    warnings = [*holdout.split.warnings, *evaluator.check_gap(unedited.clean[0], unedited.corrupt[0])]
    warnings += criterion.warnings(unedited.clean[1])

    bases = _directions(fitting, places, labels, criterion, method, rank, steps)
    ranked = ranked_places(fitting, places, bases, criterion)
    best = ranked[0]
    swaps = Swaps.of(evaluator, places, bases, criterion)
    sides = [own[:, 0].sign() for own in coordinates(backend, Pairs.of(batch), places, bases)]
    if method != "das" and labels is None:
        warnings += _check_cancelling([sides[number] for number in ranked], fitting.batch)
    if method != "das" and steps != STEPS:
        warnings.append(f"{option('steps', steps)} has no effect on a difference of means, which is not trained.")
    warnings += [*swaps.site_warnings(best, places[best]), *(labels.warnings if labels else ())]

    table = swaps.table()
    tables = {"interchange": table} | steering_tables(evaluator, places[best], bases[best][0], sides[best], reference)
    settings = {"method": method, "rank": rank, "steps": steps if method == "das" else None, **holdout.split.summary()}
    if labels:
        settings |= {"label": labels.column, "direction": " to ".join(labels.classes)}
    summary = evaluator.summary(
        unedited.clean[0],
        score=criterion.name,
        training_examples=len(fitting.batch),
        **settings,
        best=place_name(table.iloc[best]),
        **_shares_right(unedited),
    )
    view = SteeringView(
        label="interchange accuracy",
        tokens=token_table(evaluator),
        extremes_title="Pairs on which the swap at {} works and fails",
        best=best,
        lead_over_random=swaps.lead_over_random(best),
        counts=criterion.meaning,
    )
    warnings += evaluator.warnings(unedited.clean[0])
    order = list(dict.fromkeys([*table.component[ranked], *table.component]))
    files = directions_file(places, bases)
    return Scores("Steering", table, swaps.found, view, summary, warnings, tables, order, files=files)


def _places_of_pairs(evaluator: Evaluator, components: Names | None, positions: Positions) -> list[Place]:
    """Both prompts of every pair must have each place."""
    check_unequal_pairs(evaluator.batch, as_indices(positions))
    stream = evaluator.select(None, "resid_post")
    places = choose_places(evaluator, components, positions, stream)
    choose_places(replace(evaluator, batch=evaluator.batch.corrupted()), components, positions, stream)
    return places


def _shares_right(unedited: Measured) -> dict[str, float]:
    """Its metrics are the user's, the criterion, and accuracy."""
    return {
        "clean_right": float(unedited.clean[1].mean()),
        "corrupt_right": float(unedited.corrupt[1].mean()),
        "clean_first_choice": float(unedited.clean[2].mean()),
    }


def _directions(
    fitting: Evaluator,
    places: Sequence[Place],
    labels: Labels | None,
    criterion: Criterion,
    method: Method,
    rank: int,
    steps: int,
) -> list[Basis]:
    """One for each place, of zeros where the pairs do not differ. They differ somewhere."""
    backend = fitting.backend
    pairs = Pairs.of(fitting.batch)
    signs = None if labels is None else torch.from_numpy(2.0 * labels.numbers - 1).float()
    if method == "das":
        bases = learnt_bases(fitting, pairs, places, criterion, rank, steps)
        moves = coordinates(backend, pairs, places, bases)
        bases = [_led_by_shift(basis, own, signs) for basis, own in zip(bases, moves, strict=True)]
    else:
        bases = mean_differences(backend, pairs, places, torch.ones(len(pairs)) if signs is None else signs)
    if any(basis.any() for basis in bases):
        return bases
    if any(each.any() for each in mean_differences(backend, pairs[torch.tensor([0])], places, torch.ones(1))):
        remedy = _remedy(fitting.batch)
        raise InputError(f"the pairs' differences cancel exactly, so their mean is no direction. {remedy}")
    raise InputError(
        "the clean and corrupt prompts have the same activations here, so there is no direction; choose later "
        "positions or components"
    )


def _two_labels(batch: Batch, column: str) -> Labels:
    if len((labels := Labels.of(batch, column)).classes) != 2:
        raise InputError(
            f"to say which way a pair goes, the column {labels.column} needs two values, but in the pairs that "
            f"directions are found on it has {len(labels.classes):,}"
        )
    return labels


def _led_by_shift(basis: Basis, moves: Tensor, signs: Tensor | None) -> Basis:
    """The same subspace, with the pairs' mean difference in it as its first row. The other rows are unit vectors.

    Without `signs`, each pair is turned to go the way that most do, along the line on which they vary most.
    """
    if signs is None:
        signs = (moves @ torch.linalg.svd(moves, full_matrices=False).Vh[0]).sign()
        signs = -signs if signs.sum() < 0 else signs
    shift = signs @ moves / len(moves)
    others = orthonormal(torch.cat([shift[None], torch.eye(len(basis))]))[1:]
    return torch.cat([shift[None], others]) @ basis * moves.any()


def _check_cancelling(sides: Sequence[Tensor], batch: Batch) -> list[str]:
    against = float(torch.stack([(own < 0).double().mean() for own in sides]).median())
    if against < BOTH_WAYS:
        return []
    return [
        f"About {against:.0%} of the held-out pairs differ in the opposite direction to the mean, so the differences "
        f"largely cancel. {_remedy(batch)}."
    ]


def _remedy(batch: Batch) -> str:
    columns = [name for name, values in batch.to_frame().items() if values.astype(str).nunique() == 2]
    return (
        "If the pairs go both ways, name a column that says which way each goes, with "
        f"{option('label', columns[-1] if columns else 'COLUMN')}; or use {option('method', 'das')}"
    )
