"""Ablation, patching, attribution and attention of one model on one page."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from analyses.ablate import ablate
from analyses.attention import attention
from analyses.attribute import attribute
from analyses.common import options
from analyses.patch import patch
from interp.data.batch import Batch
from interp.errors import InputError
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import parse_name
from interp.report.report import Report
from interp.report.scores import Scores


@options.exact_and_documented
def report(
    model: AnyModel,
    data: Batch,
    *,
    pairs: Batch | None = None,
    method: options.Method = "mean",
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Report:
    """Run ablation, attribution, patching and attention. One that does not apply is named at the top of the page.

    Args:
        pairs: Examples with corrupt prompts, for patching and attribution, if `data` has none.

    Returns:
        A `Report`, whose `results` are the separate `Scores`.
    """
    results = all_results(open_model(model), data, pairs, method, metric=metric, seed=seed, executor=executor)
    return Report("Report", *results.values())


def all_results(
    model: AnyModel, data: Batch, pairs: Batch | None, method: options.AblationMethod, **shared: Any
) -> dict[str, Scores]:
    """By the name of the file that each is saved as."""
    ablation = ablate(model, data, components="all", method=method, **shared)
    results = {"scores": ablation}
    left_out = []

    def attempt(name: str, analysis: Callable[[], Scores]) -> None:
        try:
            results[name] = analysis()
        except InputError as error:
            left_out.append(f"{name.capitalize().replace('-', ' ')} is left out: {error}.")

    paired = data if pairs is None else pairs
    total = ablation if paired is data and ablation.summary["metric"] == "logit_diff" else True
    attempt(
        "attribution",
        lambda: attribute(model, paired, total=total, method=method, seed=shared["seed"], executor=shared["executor"]),
    )
    attempt("patching", lambda: patch(model, paired, **shared))
    if "patching" in results and "attribution" in results and (queries := _writers_queries(results["attribution"])):
        attempt("path-patching", lambda: patch(model, paired, to=queries, **shared))
    attempt("attention", lambda: attention(model, data, **shared))
    return results | {"scores": replace(ablation, warnings=[*ablation.warnings, *left_out])}


def _writers_queries(attribution: Scores) -> list[str]:
    """The queries of the three heads that write most to the answer, if any head comes before them."""
    table = attribution.to_frame().sort_values("effect", ascending=False)
    heads = [
        part for name in table.component[table.effect > 0] if (part := parse_name(name)) and part.head is not None
    ][:3]
    return [f"{head}.q" for head in heads if head.site.layer or head.site.stack == "cross"]
