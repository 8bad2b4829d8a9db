"""Directions from clean and corrupt pairs: where swapping one changes the answer, and what adding it does."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from analyses import options
from analyses.evaluator import Evaluator
from analyses.evidence import token_table
from analyses.interchange import STEPS, Criterion, interchange_table, learnt_bases, site_warnings
from analyses.places import choose_places, directions_file
from analyses.steering_evidence import BOTH_WAYS, steering_tables
from analyses.views.steer import SteeringView
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.labels import Labels, related
from interp.errors import InputError, option, require_choice, whole_number
from interp.flags import Flag, at_least
from interp.measure.interchange import Basis, Pairs, coordinates, mean_differences, orthonormal
from interp.measure.metrics import ACCURACY
from interp.measure.sweep import sweep
from interp.models.lens import Model
from interp.report.scores import Scores

__all__ = ["main", "steer"]

Method = Literal["mean-difference", "das"]


@options.documented
def steer(
    model: Model,
    data: Batch,
    *,
    method: Annotated[Method, Flag("a difference of means, or distributed alignment search")] = "mean-difference",
    rank: Annotated[int, Flag("of the subspace that das learns", metavar="N", type=at_least(1))] = 1,
    components: options.Places = None,
    positions: options.EachPosition = "last",
    label: Annotated[
        str | None, Flag("a column of two values that says which way each pair goes", metavar="COLUMN")
    ] = None,
    group: options.Group = None,
    steps: Annotated[int, Flag("of training, for das", metavar="N", type=at_least(1))] = STEPS,
    validation: Batch | None = None,
    reference: Annotated[
        Batch | None, Flag("unrelated prompts, on which to measure what steering costs", metavar="NAME|FILE")
    ] = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Find a direction that carries the difference between clean and corrupt prompts, and steer the model with it.

    Args:
        data: Examples with corrupt prompts.
        method: `"mean-difference"`, or `"das"` to learn it by distributed alignment search.
        rank: Of the subspace that `"das"` learns.
        components: `"heads"`, `"mlps"`, or names. By default, each layer's `resid_post`.
        positions: The tokens to try, each by itself: indices, `"last"`, or names such as `"subject:last"`.
        label: A column of two values that says which way each pair goes, if the pairs go both ways.
        group: A column whose rows are held out together when they share its value. By default, `template` or `pair`.
        steps: Of training, for `"das"`.
        validation: Pairs to find the directions on. By default, a random half of `data`.
        reference: Unrelated prompts, on which to measure what steering costs. A language model has some built in.

    Returns:
        `Scores` whose effect is interchange accuracy: the share of held-out corrupt prompts that give the clean answer
        once the direction's coordinate is taken from the clean run. The table has the same for a `random` subspace and
        for the `whole` activation. `tables` holds `strengths`, `cost` and `generations` for the best direction, and
        `directions` has them all.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    require_choice("method", method, get_args(Method))
    rank, steps = whole_number("rank", rank, 1), whole_number("steps", steps, 1)
    if method != "das" and rank > 1:
        raise InputError(f"a difference of means is one direction; for a rank of {rank}, use {option('method', 'das')}")
    evaluator.batch.corrupted()
    stream = evaluator.select(None, "resid_post")
    places = choose_places(evaluator, components, positions, stream)
    evaluator, fitting, grouped_by = _split(evaluator, validation, group)
    if validation is not None:
        choose_places(replace(evaluator, batch=fitting), components, positions, stream)
    backend, batch, criterion = evaluator.backend, evaluator.batch, Criterion.of(evaluator)
    reference = None if reference is None else for_model(reference, backend.model)
    labels = None if label is None else _two_labels(fitting, label)
    unedited = sweep(backend, batch, [], [evaluator.metric, criterion.met, ACCURACY], corrupt=batch.corrupted())
    doubts = [*evaluator.check_gap(unedited.clean[0], unedited.corrupt[0]), *criterion.warnings(unedited.clean[1])]

    training, test = Pairs.of(fitting), Pairs.of(batch)
    signs = None if labels is None else torch.from_numpy(2.0 * labels.numbers - 1).float()
    if method == "das":
        bases = learnt_bases(evaluator, training, places, criterion, rank, steps)
        moves = coordinates(backend, training, places, bases)
        bases = [_led_by_shift(basis, own, signs) for basis, own in zip(bases, moves, strict=True)]
    else:
        bases = mean_differences(backend, training, places, torch.ones(len(training)) if signs is None else signs)
    effects, table = interchange_table(evaluator, test, places, bases, criterion)
    sides = [own[:, 0].sign() for own in coordinates(backend, test, places, bases)]
    if not (varied := [number for number, basis in enumerate(bases) if basis.any()]):
        if any(each.any() for each in mean_differences(backend, training[torch.tensor([0])], places, torch.ones(1))):
            raise InputError(
                f"the pairs' differences cancel exactly, so their mean is no direction. {_remedy(fitting)}"
            )
        raise InputError(
            "the clean and corrupt prompts have the same activations here, so there is no direction; choose later "
            "positions or components"
        )
    best = int(table.effect[varied].idxmax())
    if method != "das" and labels is None:
        doubts += _check_cancelling([sides[number] for number in varied], fitting)
    if method != "das" and steps != STEPS:
        doubts.append(f"{option('steps', steps)} has no effect on a difference of means, which is not trained.")

    chosen = {"method": method, "rank": rank, "steps": steps if method == "das" else None, "group": grouped_by}
    chosen |= {"label": labels.column, "direction": " to ".join(labels.classes)} if labels else {}
    rates = {"clean_right": float(unedited.clean[1].mean()), "corrupt_right": float(unedited.corrupt[1].mean())}
    rates["clean_first_choice"] = float(unedited.clean[2].mean())
    tables = steering_tables(evaluator, places[best], bases[best][0], sides[best], reference)
    summary = evaluator.summary(
        unedited.clean[0], score=criterion.name, training_examples=len(training), **chosen, **rates
    )
    view = SteeringView(
        label="interchange accuracy",
        tokens=token_table(evaluator),
        extremes_title="Pairs on which the swap at {} works and fails",
        best=best,
        counts=criterion.meaning,
    )
    return Scores(
        "Steering",
        table,
        effects,
        view,
        summary,
        [
            *doubts,
            *site_warnings(table, places, best),
            *(labels.warnings if labels else ()),
            *evaluator.warnings(unedited.clean[0]),
        ],
        {"interchange": table, **tables},
        files=directions_file(places, bases),
    )


def _split(evaluator: Evaluator, validation: Batch | None, group: str | None) -> tuple[Evaluator, Batch, str | None]:
    """An evaluator of the held-out pairs, the pairs to find directions on, and the column that kept rows together."""
    if validation is not None:
        if group is not None:
            raise InputError(f"directions are found on the validation data, so {option('group', group)} splits nothing")
        return *evaluator.held_out(validation), None
    groups, column = related(evaluator.batch, group)
    count = int(groups.max()) + 1
    fits = torch.from_numpy(np.random.default_rng(evaluator.seed).permutation(count)[groups] < count // 2)
    return replace(evaluator, batch=evaluator.batch[~fits]), evaluator.batch[fits], column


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


def main(argv: Sequence[str] | None = None) -> int:
    from analyses.cli.command import run  # which imports every technique

    return run("steer", argv)


if __name__ == "__main__":
    sys.exit(main())
