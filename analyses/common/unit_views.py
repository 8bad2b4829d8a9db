"""How neurons and SAE features are shown, in any result that has some."""

import json

import pandas as pd

from interp.report.views import Table, Text, View
from interp.results.result import Result

_ESTIMATES_SHOWN = 20


def unit_views(scores: Result, unit: str = "neuron") -> list[View]:
    """The column that names the units is called `neuron` or `feature`, which makes them selectable on the page."""
    views: list[View] = []
    if "top-examples" in scores.tables:
        views.append(_top_examples(scores.tables["top-examples"], unit))
        views += _promoted_tokens(scores, unit)
    if f"{unit}s_ranked" in scores.summary:
        estimates = scores.tables["estimates"]
        rest = estimates[estimates.measured.isna()]
        if len(rest):
            caption = f"The largest estimates among the other {len(rest):,} {unit}s. None of these is a measurement."
            views.append(Table("Not measured", rest[["component", "estimate"]].head(_ESTIMATES_SHOWN), caption))
    return views


def _top_examples(table: pd.DataFrame, unit: str) -> Table:
    shown = table.assign(token=[[token] for token in table.token], text=list(map(_shaded, table.activations)))
    shown = shown.drop(columns="activations").rename(columns={"component": unit})
    caption = (
        f"The edited tokens at which the {unit} is furthest from zero, in the unedited model. Each token of the "
        f"text is shaded by its activation, on one scale for each {unit}: orange above zero, and blue below."
    )
    return Table("Top examples", shown, caption)


def _promoted_tokens(scores: Result, unit: str) -> list[View]:
    views: list[View] = []
    promoted = scores.tables.get("promoted", pd.DataFrame(columns=["component"]))
    if len(promoted):
        caption = f"The tokens whose logits the {unit} raises and lowers most, by the direct path alone."
        if unit == "neuron":
            caption += " A negative activation does the reverse."
        views.append(Table("Promoted tokens", _token_lists(promoted, unit), caption))
    if not scores.tables["top-examples"].component.isin(promoted.component).all():
        note = (
            f"No promoted tokens are given for a {unit} that does not write straight to the logits: one in an "
            "encoder, or in a model that direct logit attribution does not apply to."
        )
        views.append(Text(note))
    return views


def _shaded(activations: str) -> list[tuple[str, float]]:
    return [(token, value) for token, value in json.loads(activations)]


def _token_lists(promoted: pd.DataFrame, unit: str) -> pd.DataFrame:
    rows = [
        (name, list(own.token[own.logit > 0]), list(own.sort_values("logit").query("logit < 0").token))
        for name, own in promoted.groupby("component", sort=False)
    ]
    return pd.DataFrame(rows, columns=[unit, "promotes", "suppresses"])
