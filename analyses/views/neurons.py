"""How neurons are shown, in any result that has some."""

import pandas as pd

from interp.report import figures
from interp.report.scores import Scores
from interp.report.views import Table, Text, View
from interp.report.words import counted, number, percent

_ESTIMATES_SHOWN = 20
_PROMOTED = (
    "The tokens whose logits the neuron's output weights raise and lower most, by the direct path alone. A negative "
    "activation does the reverse."
)
_NOT_PROMOTED = (
    "No promoted tokens are given for a neuron that does not write straight to the logits: one in an encoder, or in a "
    "model that direct logit attribution does not apply to."
)


def ranking_sentence(scores: Scores) -> str:
    """To follow a finding. Empty unless the neurons were ranked."""
    if "estimates" not in scores.tables:
        return ""
    summary = scores.summary
    correlation, error = summary["estimate_correlation"], summary["estimate_error"]
    agreement = [] if correlation is None else [f"correlate with the measurements at {number(correlation, 3)}"]
    agreement += [] if error is None else [f"are off by {percent(error)} of their size"]
    return (
        f" Of {counted(summary['neurons_ranked'], 'neuron')} ranked by the gradient of {summary['ranked_by']}, the top "
        f"{summary['neurons_measured']:,} were measured exactly"
        + (f"; their estimates {' and '.join(agreement)}." if agreement else ".")
    )


def agreement_views(scores: Scores, label: str) -> list[View]:
    """`label` is what the estimates are of."""
    if "estimates" not in scores.tables:
        return []
    table = scores.tables["estimates"]
    caption = f"The {label}, estimated from the gradient and measured by the edit itself. On the line they agree."
    title = "Estimates against measurements"
    return [figures.scatter(title, table.dropna(), x="estimate", y="measured", label="component", caption=caption)]


def neuron_views(scores: Scores) -> list[View]:
    """The page repeats a selected neuron's rows of any table whose first column is `neuron`."""
    views: list[View] = []
    if "top-examples" in scores.tables:
        table = scores.tables["top-examples"].rename(columns={"component": "neuron"})
        caption = "The edited tokens at which the neuron is furthest from zero, in the unedited model."
        views.append(Table("Top examples", table.assign(token=[[token] for token in table.token]), caption))
        promoted = scores.tables.get("promoted", pd.DataFrame(columns=["component"]))
        if len(promoted):
            views.append(Table("Promoted tokens", _token_lists(promoted), _PROMOTED))
        if not table.neuron.isin(promoted.component).all():
            views.append(Text(_NOT_PROMOTED))
    if "estimates" in scores.tables and len(rest := scores.tables["estimates"].query("measured.isna()")):
        caption = f"The largest estimates among the other {len(rest):,} neurons. None of these is a measurement."
        views.append(Table("Not measured", rest[["component", "estimate"]].head(_ESTIMATES_SHOWN), caption))
    return views


def _token_lists(promoted: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (name, list(own.token[own.logit > 0]), list(own.sort_values("logit").query("logit < 0").token))
        for name, own in promoted.groupby("component", sort=False)
    ]
    return pd.DataFrame(rows, columns=["neuron", "promotes", "suppresses"])
