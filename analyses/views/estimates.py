"""How estimates from a gradient are shown beside their measurements."""

from interp.report import figures
from interp.report.presenter import row_name
from interp.report.scores import Scores
from interp.report.views import View
from interp.report.words import counted, number, percent


def ranking_sentence(scores: Scores, noun: str = "edit") -> str:
    """To follow a finding. Empty unless something was ranked by its estimate."""
    if "estimates" not in scores.tables:
        return ""
    summary, table = scores.summary, scores.tables["estimates"]
    correlation, error = summary["estimate_correlation"], summary["estimate_error"]
    agreement = [] if correlation is None else [f"correlate with the measurements at {number(correlation, 3)}"]
    agreement += [] if error is None else [f"are off by {percent(error)} of their size"]
    noun = next((unit for unit in ("neuron", "feature") if f"{unit}s_ranked" in summary), noun)
    return (
        f" Of {counted(len(table), noun)} ranked by the gradient of "
        f"{summary.get('ranked_by', summary['metric'])}, the top {table.measured.notna().sum():,} were measured exactly"
        + (f"; their estimates {' and '.join(agreement)}." if agreement else ".")
    )


def agreement_views(scores: Scores, label: str) -> list[View]:
    """`label` is what the estimates are of."""
    if "estimates" not in scores.tables:
        return []
    table = scores.tables["estimates"].dropna(subset="measured")
    table = table.assign(component=table.apply(row_name, axis=1))
    caption = f"The {label}, estimated from the gradient and measured by the edit itself. On the line they agree."
    title = "Estimates against measurements"
    return [figures.scatter(title, table, x="estimate", y="measured", label="component", caption=caption)]
