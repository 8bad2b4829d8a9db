"""How neurons are shown, in any result that has some."""

import pandas as pd

from interp.report.scores import Scores
from interp.report.views import Table, Text, View

_ESTIMATES_SHOWN = 20
_PROMOTED = (
    "The tokens whose logits the neuron's output weights raise and lower most, by the direct path alone. A negative "
    "activation does the reverse."
)
_NOT_PROMOTED = (
    "No promoted tokens are given for a neuron that does not write straight to the logits: one in an encoder, or in a "
    "model that direct logit attribution does not apply to."
)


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
    if "neurons_ranked" in scores.summary and len(rest := scores.tables["estimates"].query("measured.isna()")):
        caption = f"The largest estimates among the other {len(rest):,} neurons. None of these is a measurement."
        views.append(Table("Not measured", rest[["component", "estimate"]].head(_ESTIMATES_SHOWN), caption))
    return views


def _token_lists(promoted: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (name, list(own.token[own.logit > 0]), list(own.sort_values("logit").query("logit < 0").token))
        for name, own in promoted.groupby("component", sort=False)
    ]
    return pd.DataFrame(rows, columns=["neuron", "promotes", "suppresses"])
