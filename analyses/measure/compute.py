"""The effect of any edits of the user's own."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.generated_texts import swept, with_texts
from analyses.common.measured_rows import MeasuredRows
from analyses.common.token_effects import token_drops
from analyses.measure.view import EditsView
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit, Edit, edit_list
from interp.edits.operations import Knockout
from interp.edits.reach import Cut
from interp.errors import InputError, shown
from interp.measure.bind import bind
from interp.measure.candidates import Trials
from interp.models.model import AnyModel
from interp.report.scores import Scores

Edits = Edit | Iterable[Edit | Iterable[Edit]] | Mapping[str, Edit | Iterable[Edit]]


@options.exact_and_documented
def measure(
    model: AnyModel,
    data: Batch,
    edits: Edits,
    *,
    metric: options.MetricOrGenerated = None,
    by_token: options.ByToken = False,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Measure edits of your own.

    Args:
        edits: Maps each name to an `Edit`, or to a list of edits that are made together, in order. Given a list in
            place of the mapping, each item is measured by itself and named after its components.

    Returns:
        `Scores` with a row for each entry. The effect is the baseline less the edited value. The column `components`
        has the edited components, as any analysis accepts them. With `screen`, the column `exact` tells measured rows
        from estimates.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed, generates=True)
    named = _named(edits)
    given = [edit for trial in named.values() for edit in trial]
    every = bind(evaluator.backend, evaluator.batch, given, evaluator.extended)
    remaining = iter(every)
    trials = [list(islice(remaining, len(trial))) for trial in named.values()]
    screened = swept(evaluator, Trials(trials), screen, by_token, "Measuring")
    ranking = MeasuredRows(screened, pd.DataFrame({"component": list(named)}))
    clean = screened.clean
    effects = evaluator.drops(ranking.rows, clean, screened.edited, counted=_counted(evaluator, trials))
    effects = ranking.chosen(effects)
    means = "; ".join(dict.fromkeys(edit.means.kind for edit in every if edit.means))
    summary = evaluator.summary(clean, **({"mean": means} if means else {}), screen=screen, **ranking.summary)
    table = effects.means().assign(edited=np.where(effects.measured, effects.mean_of(screened.edited), np.nan))
    table["components"] = [_components(trial) for trial in named.values()]
    warnings = [*dict.fromkeys(text for edit in every for text in edit.warnings), *evaluator.warnings(clean, effects)]
    warnings += ranking.warnings
    view = EditsView(
        label=f"drop in {evaluator.metric.name}",
        tokens=token_table(evaluator),
        panels=head_panels(evaluator, table.assign(component=table.components)),
        sign=evaluator.metric.sign,
    )
    tables = ranking.tables | token_drops(evaluator, effects, screened.tokens)
    return with_texts(Scores("Edits", table, effects, view, summary, warnings, tables), evaluator, screened)


def _counted(evaluator: Evaluator, trials: list[list[BoundEdit]]) -> Bool[Tensor, "trial example"]:
    """The examples that each trial edits. A knockout needs a key to cut, as well as a query."""
    config = evaluator.config
    counted = evaluator.reached(trials)
    feed = evaluator.extended.feed(config)
    for row, trial in zip(counted, trials, strict=True):
        if not trial or not all(isinstance(edit.operation, Knockout) for edit in trial):
            continue
        touched = torch.zeros_like(row)
        for edit in trial:
            for site in {part.site for part in edit.components}:
                touched |= Cut.of(config, feed, site, edit.positions, edit.operation.key_positions).touched
        if touched.any():
            row &= touched
    return counted


def _components(trial: list[Edit]) -> str:
    return "+".join(dict.fromkeys(name for edit in trial for name in edit.components))


def _named(edits: Edits) -> dict[str, list[Edit]]:
    if isinstance(edits, Mapping):
        pairs = [(str(name), edit_list(trial)) for name, trial in edits.items()]
    else:
        items = list(edits) if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]
        trials = [edit_list(item) for item in items]
        pairs = [(_components(trial), trial) for trial in trials]
    named = dict(pairs)
    if not named:
        raise InputError('there is nothing to measure; give edits by name, as in {"no L9H6": Edit("L9H6", Zero())}')
    if len(named) < len(pairs):
        twice = next(name for name, trial in pairs if named[name] is not trial)
        raise InputError(f"two of the edits would be called {shown(twice)}; name them yourself, in a dict")
    return named
