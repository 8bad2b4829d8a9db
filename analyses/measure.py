"""The effect of any edits of the user's own."""

from collections.abc import Iterable, Mapping
from itertools import islice

from analyses.evaluator import Evaluator
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits.edit import Edit, edit_list
from interp.errors import InputError, shown
from interp.measure.bind import bind
from interp.measure.metrics import ACCURACY, MetricSpec
from interp.measure.sweep import sweep
from interp.models.lens import Model
from interp.report.maps import component_maps
from interp.report.scores import Scores, by_size
from interp.report.views import Table
from interp.report.words import counted, number, with_interval

Edits = Edit | Iterable[Edit | Iterable[Edit]] | Mapping[str, Edit | Iterable[Edit]]


def measure(
    model: Model, data: Batch, edits: Edits, *, metric: MetricSpec = None, seed: int = 0, executor: Choice = "auto"
) -> Scores:
    """The effect of each entry of `edits` by itself: the metric unedited, less the metric with that entry's edits.

    `edits` maps names to an `Edit`, or to a list of them that are made together, in order. Given a list in place of
    the mapping, each item is measured by itself and named after its components.
    """
    evaluator, named = Evaluator.of(model, data, metric, executor, seed), _named(edits)
    every = bind(evaluator.backend, evaluator.batch, [edit for trial in named.values() for edit in trial])
    remaining = iter(every)
    trials = [list(islice(remaining, len(trial))) for trial in named.values()]
    measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric], title="Measuring")
    clean, label = measured.clean[0], f"drop in {evaluator.metric.name}"
    table = evaluator.effects(list(named), clean - measured.edited[0], drops_in_accuracy=evaluator.metric is ACCURACY)
    means = "; ".join(dict.fromkeys(edit.means.kind for edit in every if edit.means))
    summary = evaluator.summary(clean, **({"mean": means} if means else {}))
    table["edited"] = summary["baseline"] - table.effect
    warnings = [*dict.fromkeys(text for edit in every for text in edit.warnings), *evaluator.warnings(clean)]

    top = by_size(table).iloc[0]
    finding = (
        f"{top.component} takes {evaluator.metric.name} from {number(summary['baseline'])} to {number(top.edited)}, an "
        f"effect of {with_interval(top.effect, top.low, top.high)}."
    ) + (f" It is the largest of {counted(len(table), 'edit')}." if len(table) > 1 else "")
    caption = "The effect is the baseline less the edited value; low and high bound its 95% interval."
    views = [*component_maps("Effect of each edit", table, label), Table("Effects", by_size(table), caption)]
    profile = evaluator.profile(table, label, clean - measured.edited[0])
    return Scores("Edits", finding, [*views, evaluator.token_table()], warnings, summary, {}, table, profile=profile)


def _named(edits: Edits) -> dict[str, list[Edit]]:
    if isinstance(edits, Mapping):
        pairs = [(str(name), edit_list(trial)) for name, trial in edits.items()]
    else:
        items = list(edits) if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]
        trials = [edit_list(item) for item in items]
        pairs = [("+".join(name for edit in trial for name in edit.components), trial) for trial in trials]
    named = dict(pairs)
    if not named:
        raise InputError('there is nothing to measure; give edits by name, as in {"no L9H6": Edit("L9H6", Zero())}')
    if len(named) < len(pairs):
        twice = next(name for name, trial in pairs if named[name] is not trial)
        raise InputError(f"two of the edits would be called {shown(twice)}; name them yourself, in a dict")
    return named
