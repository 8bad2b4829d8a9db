"""Compare results that the user holds. The command line compares its models with the same views."""

from collections.abc import Mapping

from analyses.compare.brief import Brief
from analyses.compare.result import Comparison
from analyses.compare.view import side_by_side
from interp.errors import InputError, shown
from interp.report.report import Report
from interp.report.scores import Scores


def compare(results: Mapping[str, Scores]) -> Comparison:
    """Draw results side by side on one colour scale, and test how each differs from the first.

    Args:
        results: Two or more results by name, as in `{"base": a, "tuned": b}`.

    Returns:
        A `Comparison`. It has differences, paired by example, where the models have one shape and the results the
        same examples and metric.
    """
    named = _by_name(results)
    for name, result in named.items():
        _require_scores(name, result)
    briefs = [Brief.of(name, None, [result]) for name, result in named.items()]
    return side_by_side(briefs, "result")


def _by_name(results: Mapping[str, Scores]) -> dict[str, Scores]:
    example = 'compare({"base": a, "tuned": b})'
    if not isinstance(results, Mapping):
        raise InputError(f"compare takes results by name, as in {example}, not a {type(results).__name__}")
    if len(results) < 2:
        raise InputError(f"compare needs two results or more, as in {example}")
    named = {str(name): result for name, result in results.items()}
    if len(named) < len(results):
        raise InputError(f"two of the names {shown(list(results))} read the same")
    return named


def _require_scores(name: str, result: object) -> None:
    if isinstance(result, Report):
        raise InputError(f"{name!r} is a Report of several results; compare one of them, such as its results[0]")
    if not isinstance(result, Scores):
        raise InputError(
            f"{name!r} is {shown(result)}, and not the result of an analysis; Scores.load(folder) opens a saved one"
        )
