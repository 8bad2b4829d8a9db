"""The parts of a report that come from the values of single examples, whatever the technique."""

import numpy as np
import pandas as pd

from interp.models.sites import is_head
from interp.report import figures
from interp.report.findings import row_name
from interp.report.presenter import Presenter
from interp.report.views import Profile, Table, Text, View
from interp.report.words import example_name, with_interval
from interp.results.arrays import without_places
from interp.results.effects import KEYS, Effects
from interp.results.rows import by_size, measured_rows

_LISTED = 3
_GROUPS_DRAWN = 6
_ROWS_DRAWN = 10
_OTHERS = 200
"""How many components that are not heads can be selected for their examples."""


def profile(presenter: Presenter, table: pd.DataFrame, effects: Effects | None) -> Profile:
    """Of each component, the row with the largest effect, and the examples that it matters most and least for."""
    rows = by_size(measured_rows(without_places(table))).drop_duplicates("component")
    heads = rows.component.map(is_head).astype(bool)
    rows = rows[heads | ((~heads).cumsum() <= _OTHERS)]
    most = {}
    least = {}
    if effects is not None and len(effects.numbers) > 1:
        keys = [key for key in KEYS if key in rows and key in effects.rows]
        places = {key: place for place, key in enumerate(effects.rows[keys].itertuples(index=False))}
        for key in rows[keys].itertuples(index=False):
            if key not in places or not effects.values[places[key]].any():
                continue
            values = effects.values[places[key]]
            largest, smallest = _ends(values, effects)
            most[key.component] = _named_examples(effects, values, largest)
            least[key.component] = _named_examples(effects, values, smallest)
    return Profile(presenter.head_label or presenter.label, rows, most, presenter.panels, least)


def _named_examples(effects: Effects, values: np.ndarray, examples: np.ndarray) -> list[tuple[str, float]]:
    texts = effects.examples.clean
    return [(example_name(effects.row_numbers[row], texts.iloc[row]), float(values[row])) for row in examples]


def extremes(effects: Effects, presenter: Presenter, label: str | None = None) -> list[View]:
    """The examples that the largest effect is largest and smallest on, with their column `label` if they have it."""
    if effects.distinct_examples < 2 or not presenter.extremes_title:
        return []
    top = by_size(measured_rows(effects.means().reset_index(drop=True))).iloc[0]
    values = effects.values[top.name]
    most, least = _ends(values, effects)
    rows = np.r_[most, least[::-1]]
    columns = [name for name in dict.fromkeys(["clean", "answer", label]) if name in effects.examples]
    frame = effects.examples.iloc[rows][columns].rename(columns={"clean": "input"})
    frame.insert(0, "row", effects.row_numbers[rows], allow_duplicates=True)
    ends = ("right", "wrong") if effects.of_share else ("most", "least")
    frame = frame.assign(effect=values[rows], among=[ends[0]] * len(most) + [ends[1]] * len(least))
    caption = f"The effect is the {presenter.label}, on one example."
    if effects.of_share and not (len(most) and len(least)):
        caption += f" It is {ends[0] if len(most) else ends[1]} on all of them."
    title = presenter.extremes_title.replace("{}", row_name(top))
    return [Table(title, frame.reset_index(drop=True), caption)]


def _ends(values: np.ndarray, effects: Effects) -> tuple[np.ndarray, np.ndarray]:
    """The examples that go furthest in the direction of the mean, and those that go least far or against it."""
    direction = -1 if np.nansum(values) < 0 else 1
    order = np.argsort(-direction * values, kind="stable")
    order = order[~np.isnan(values[order])]
    order = order[~pd.Index(effects.numbers[order]).duplicated()]  # copies of an example are listed once
    if effects.of_share:  # each is a hit or a miss, and there may be none of either
        return order[values[order] > 0][:_LISTED], order[values[order] == 0][:_LISTED]
    count = min(_LISTED, (len(order) + 1) // 2)
    return order[:count], order[count:][::-1][:count]


def groups(table: pd.DataFrame, label: str) -> list[View]:
    """From the table that `Scores.by` gives."""
    column = table.columns[0]
    named = table.assign(name=table.apply(row_name, axis=1), label=table[column].map(str))
    sizes = named.groupby("label", sort=False).examples.max()
    largest_groups = sizes.nlargest(_GROUPS_DRAWN).index
    measured = measured_rows(named)
    shown = measured[measured.label.isin(largest_groups)].dropna(subset="effect")
    tops = by_size(shown).drop_duplicates("label").sort_index()
    sentence = "; ".join(_top_of_group(row, named.name.nunique() > 1) for _, row in tops.iterrows())
    drawn = shown[shown.name.isin(by_size(shown).name.unique()[:_ROWS_DRAWN])]
    caption = f"The {_GROUPS_DRAWN} largest of {len(sizes):,} groups." if len(sizes) > _GROUPS_DRAWN else ""
    bars = by_size(drawn).drop(columns="component").rename(columns={"name": "component"})
    about = "Each group is taken by itself. Low and high bound its 95% interval."
    if "gap" in table:
        about += " A share is of the group's own gap."
    if "leads" in table:
        about += " A row leads if it is shown to be the largest of its group."
    return [
        Text(f"By {column}: {sentence}."),
        figures.bars(f"By {column}", bars, x="component", y="effect", by="label", y_title=label, caption=caption),
        Table(f"Effects by {column}", by_size(table), about),
    ]


def _top_of_group(row: pd.Series, among_others: bool) -> str:
    effect = with_interval(row.effect, row.low, row.high)
    if not among_others:
        return f"for {row.label}, the effect is {effect}"
    if row.get("leads"):
        return f"for {row.label}, {row['name']} clearly leads with {effect}"
    return f"for {row.label}, {row['name']} has {effect}, with no clear lead"
