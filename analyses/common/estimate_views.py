"""How estimates from a gradient are shown beside their measurements."""

from interp.report import figures
from interp.report.findings import is_one_example, row_name
from interp.report.views import View
from interp.report.words import counted
from interp.results.result import Result


def ranking_sentence(scores: Result) -> str:
    """To follow a finding. Empty unless something was ranked by its estimate."""
    if "estimates" not in scores.tables:
        return ""
    table = scores.tables["estimates"]
    noun = next((unit for unit in ("neuron", "feature") if f"{unit}s_ranked" in scores.summary), "edit")
    measured = int(table.measured.notna().sum())
    reported = int(scores.effects.measured.sum())
    sentence = f" Of {counted(len(table), noun)} ranked by estimate, {measured:,} {_were(measured)} measured"
    if reported < measured:
        fate = "kept" if is_one_example(scores.effects) else "judged"
        sentence += f", and the largest {reported:,} {_were(reported)} {fate}"
    return sentence + "."


def _were(count: int) -> str:
    return "was" if count == 1 else "were"


def agreement_views(scores: Result, label: str) -> list[View]:
    """`label` is what the estimates are of."""
    if "estimates" not in scores.tables:
        return []
    table = scores.tables["estimates"].dropna(subset="measured")
    table = table.assign(component=table.apply(row_name, axis=1))
    caption = f"The {label}, estimated from the gradient and measured by the edit itself. On the line they agree."
    title = "Estimates against measurements"
    return [figures.scatter(title, table, x="estimate", y="measured", label="component", caption=caption)]
