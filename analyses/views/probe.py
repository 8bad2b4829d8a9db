"""How probes are shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.views.places import by_place, place_name, share_with_interval
from interp.report.presenter import Presenter, by_size
from interp.report.scores import Scores
from interp.report.views import Table, View
from interp.report.words import listed, number, percent, with_interval

USED = 0.05
"""The least share of its performance that the model must lose with a direction, for it to count as used."""

_COLUMNS = (
    "Effect is the probe's accuracy on held-out examples, with its 95% interval. It is readable if that interval lies "
    "above both controls. Drop is what the metric loses when the probe's direction is projected out. It is used if "
    f"that costs at least {USED:.0%} of the model's performance, and reliably more than the direction of the probe for "
    "shuffled labels. Remaining is the accuracy of a second probe after the projection."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeView(Presenter):
    def finding(self, scores: Scores) -> str:
        table, summary = scores.to_frame(), scores.summary
        readable, name = table[table.readable], summary["label"]
        best = by_size(readable if len(readable) else table).iloc[0]
        reading = (
            f"{share_with_interval(best)}, where shuffled labels give {percent(best.shuffled)} and the commonest class "
            f"{percent(best.majority)}"
        )
        if readable.empty:
            return f"No probe reads {name} reliably. The best, at {place_name(best)}, scores {reading}."
        where = f" at {len(readable)} of {len(table)} places. For example," * (len(table) > 1)
        return (
            f"A probe can read {name}{where or ':'} at {place_name(best)} it scores {reading}. "
            f"{_use(readable, summary['metric'])}"
        )

    def views(self, scores: Scores) -> list[View]:
        table, summary = scores.to_frame(), scores.summary
        drops = table.assign(effect=table["drop"], low=table.drop_low, high=table.drop_high)
        controls = {"shuffled": "shuffled labels", "majority": "commonest class"}
        read = f"Over {summary['folds']} folds, each scored by a probe fitted to the others; with 95% intervals."
        used = "The probe's direction is set to its mean, in examples that the probe was not fitted to."
        lost = f"drop in {summary['metric']}"
        return [
            *by_place(f"Can {summary['label']} be read", table, self.label, "probe", controls, read),
            *by_place("Is it used", drops, lost, "probe", {"shuffled_drop": "shuffled labels"}, used),
            Table("Probes", table, _COLUMNS),
        ]


def _use(readable: pd.DataFrame, metric: str) -> str:
    used = readable[readable.used]
    top = by_size(used if len(used) else readable, "drop").iloc[0]
    cost = f"a drop in {metric} of {with_interval(top['drop'], top.drop_low, top.drop_high)} at {place_name(top)}"
    if len(used):
        names = [place_name(row) for _, row in used.head(4).iterrows()] + [f"{len(used) - 4} more"] * (len(used) > 4)
        return f"The model uses the probe's direction at {listed(names)}. Projecting it out gives {cost}."
    doubt = (
        f" A second probe still scores {percent(top.remaining)} there, so the model may read the label in other "
        "directions."
    )
    return (
        f"There is no sign that the model uses a probe's direction: the largest change on projecting it out is {cost}, "
        f"beside {number(top.shuffled_drop, 3)} for shuffled labels.{doubt * bool(top.remaining > top.majority + 0.1)}"
    )
