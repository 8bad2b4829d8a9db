"""A sparse autoencoder's features: which of them the answer depends on, what they respond to, and what they promote."""

import os
from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor, nn

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.common.measured_rows import MeasuredRows
from analyses.common.unit_evidence import SHOWN, Units, unit_tables
from analyses.features.fit import Fit
from analyses.features.view import FeaturesView
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.sae import SAE, Features, check_fits, load_sae, tokens_at_once
from interp.errors import InputError, option, whole_number
from interp.flags import Flag, at_least
from interp.measure import candidates
from interp.measure.bind import bind
from interp.measure.decomposition import Readout
from interp.measure.screening import UNITS, screened_sweep
from interp.models.model import AnyModel
from interp.report.scores import Scores
from interp.results.rows import by_size


@options.exact_and_documented
def features(
    model: AnyModel,
    data: Batch,
    sae: Annotated[
        SAE | str | os.PathLike[str] | nn.Module,
        Flag("Its folder, owner/repository/folder on the hub, or release/id in sae-lens.", metavar="FOLDER"),
    ],
    *,
    components: Annotated[Features | None, Flag(metavar="NAMES")] = None,
    screen: Annotated[int | None, Flag(metavar="N", type=at_least(1))] = None,
    positions: options.Positions = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Screen a sparse autoencoder's features, and remove each of the top ones exactly.

    The reconstruction error is kept, so the unedited model is the model itself.

    Args:
        sae: From `load_sae`, or anything that it takes.
        components: Features to measure without ranking, such as `"F123,F45"`.
        screen: How many of the top features to measure; 100 unless given.
        positions: The tokens to edit. By default, all but a BOS.

    Returns:
        `Scores` whose effect is the baseline less the value without the feature. `tables` holds `estimates`,
        `top-examples` and `promoted`. The summary says how well the SAE fits: `l0`, `variance_explained`, and the
        metric with the reconstruction `spliced` in.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    backend = evaluator.backend
    batch = evaluator.batch
    if not isinstance(sae, SAE):
        sae = load_sae(sae, backend.model)
    check_fits(sae, evaluator.config)
    if components is not None and screen is not None:
        raise InputError(f"named features are all measured, so {option('screen', screen)} has nothing to choose")
    named = None if components is None else sae.numbers(components)
    (edit,) = bind(backend, batch, [sae.remove(named or 0, positions)])
    fit = Fit.of(evaluator, sae, edit)
    ranking = _screened(evaluator, sae, edit, fit.fired, screen) if named is None else _all(evaluator, sae, edit, named)
    screened = ranking.screened
    effects = evaluator.drops(ranking.rows, screened.clean, screened.edited, counted=evaluator.reached([[edit]]))
    effects = ranking.chosen(effects)
    table = effects.means()
    table["ablated"] = effects.mean_of(screened.edited.numpy())
    table["active_tokens"] = fit.fired[list(named or screened.rows)].numpy()
    about = {"sae": sae.name, "kind": sae.kind, "site": sae.component, "features": len(sae), "centre": sae.centre}
    summary = evaluator.summary(screened.clean, positions=edit.positions, **about, **fit.summary, **ranking.summary)
    summary["features_active"] = int((fit.fired > 0).sum())
    warnings = [*fit.warnings, *evaluator.warnings(screened.clean), *edit.warnings, *ranking.warnings]
    names = by_size(table).component[:SHOWN].tolist()
    tables = ranking.tables | unit_tables(evaluator, [_units(sae, names)], names, edit.positions)
    view = FeaturesView(
        label=f"drop in {evaluator.metric.name}", tokens=token_table(evaluator), sign=evaluator.metric.sign
    )
    return Scores("SAE features", table, effects, view, summary, warnings, tables)


def _labels(numbers: Sequence[int]) -> pd.DataFrame:
    return pd.DataFrame({"component": [f"F{number}" for number in numbers]})


def _all(evaluator: Evaluator, sae: SAE, edit: BoundEdit, numbers: Sequence[int]) -> MeasuredRows:
    """Each of these features is measured."""
    every = candidates.Features(edit, sae)
    trials = candidates.Trials([every.trial(number) for number in numbers])
    screened = screened_sweep(evaluator.backend, evaluator.batch, trials, evaluator.metric, None, title="Ablating")
    return MeasuredRows(screened, _labels(numbers))


def _screened(evaluator: Evaluator, sae: SAE, edit: BoundEdit, fired: Tensor, count: int | None) -> MeasuredRows:
    """Removing a feature that is never active changes nothing, so those get no row."""
    if not fired.any():
        raise InputError(
            f"no feature of {sae.name} is active at these tokens; check that the SAE is for this model, or choose "
            "other positions"
        )
    count = whole_number("screen, the number of features to measure,", UNITS if count is None else count, 1)
    count = min(count, int((fired > 0).sum()))
    every = candidates.Features(edit, sae)
    screened = screened_sweep(evaluator.backend, evaluator.batch, every, evaluator.metric, count, title="Ablating")
    return MeasuredRows(screened, _labels(range(len(sae))))


def _units(sae: SAE, names: list[str]) -> Units:
    numbers = list(sae.numbers(names))

    def read(x: Tensor) -> Tensor:
        rows = (x if sae.head is None else x[:, :, sae.head]).flatten(0, 1).flatten(1)
        found = torch.cat([sae.parts(part, numbers)[0] for part in rows.split(tokens_at_once(sae))])
        return found.unflatten(0, x.shape[:2])

    def written(readout: Readout) -> Tensor:
        vectors = sae.W_dec[numbers].to(readout.weights.like)
        if sae.site.kind not in ("z", "neurons"):
            return vectors
        first = (sae.head or 0) * vectors.shape[1]
        return vectors @ readout.written(sae.site, slice(first, first + vectors.shape[1]))

    return Units(sae.site, names, read, written)
