"""Compare results that the user holds. The command line compares its models with the same views."""

from collections.abc import Mapping

from analyses.compare.brief import Brief
from analyses.compare.circuits import compare_circuits
from analyses.compare.result import Comparison
from analyses.compare.view import side_by_side
from interp.arithmetic import exact
from interp.data.batch import Batch
from interp.errors import InputError, shown
from interp.measure.metrics import MetricSpec
from interp.models.model import AnyModel
from interp.report.report import Report
from interp.report.scores import CircuitScores, Scores
from interp.results.circuit import Circuit


@exact
def compare(
    results: Mapping[str, Scores | Circuit],
    *,
    model: AnyModel | None = None,
    data: Batch | Mapping[str, Batch] | None = None,
    metric: MetricSpec = None,
) -> Comparison:
    """Draw results side by side on one colour scale, and test how each differs from the first; or compare circuits.

    Args:
        results: Two or more results by name, as in `{"base": a, "tuned": b}`; or circuits, or results that have one.
        model: For circuits: the model that they are of.
        data: For circuits: pairs, or each task's pairs by name, on which every circuit is measured.
        metric: Of that faithfulness. By default, each task's usual one.

    Returns:
        A `Comparison`. It has differences, paired by example, where the models have one shape and the results the
        same examples and metric. For circuits, its tables are their `overlap` and, with `data`, their `faithfulness`.
    """
    named = _by_name(results)
    circuits = {name: each for name, each in named.items() if isinstance(each, Circuit | CircuitScores)}
    if metric is not None and data is None:
        raise InputError("metric has no effect without data; leave it out")
    if len(circuits) == len(named):
        return compare_circuits(circuits, model, data, metric)
    if model is not None or data is not None:
        raise InputError("model and data are for comparing circuits, and not all of these are circuits")
    briefs = [Brief.of(name, None, [_as_scores(name, result)]) for name, result in named.items()]
    return side_by_side(briefs, "result")


def _by_name(results: Mapping[str, Scores | Circuit]) -> dict[str, Scores | Circuit]:
    example = 'compare({"base": a, "tuned": b})'
    if not isinstance(results, Mapping):
        raise InputError(f"compare takes results by name, as in {example}, not a {type(results).__name__}")
    if len(results) < 2:
        raise InputError(f"compare needs two results or more, as in {example}")
    named = {str(name): result for name, result in results.items()}
    if len(named) < len(results):
        raise InputError(f"two of the names {shown(list(results))} read the same")
    return named


def _as_scores(name: str, result: object) -> Scores:
    if isinstance(result, Circuit):
        raise InputError(f"{name!r} is a circuit, which can be compared only with other circuits")
    if isinstance(result, Report):
        raise InputError(f"{name!r} is a Report of several results; compare one of them, such as its results[0]")
    if not isinstance(result, Scores):
        raise InputError(
            f"{name!r} is {shown(result)}, and not the result of an analysis; Scores.load(folder) opens a saved one"
        )
    return result
