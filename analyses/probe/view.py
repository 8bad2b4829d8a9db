"""How probes are shown."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analyses.common.place_views import by_place, place_name, share_with_interval, would_settle
from analyses.probe.judging import USED, ProbeVerdicts
from interp.report.findings import named
from interp.report.presenter import Presenter
from interp.report.views import Table, View
from interp.report.words import counted, listed, number, percent
from interp.results.result import Result

_CLASSES_NAMED = 5
_COLUMNS = (
    "Effect is the probe's accuracy on held-out examples, with its 95% interval. Readable means that it is shown to "
    "beat the commonest class. Drop is what the metric loses when the probe's direction is projected out. Used means "
    f"that this is shown to cost over {USED:.0%} of the model's performance, and more than the direction of the probe "
    "for shuffled labels. Both allow for the number of places, and False is only not shown. Remaining is the accuracy "
    "of a second probe after the projection."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeView(Presenter):
    verdicts: ProbeVerdicts
    best: pd.Series | None
    """The place that was chosen for most folds, with the accuracy of each fold at its own choice."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        sentences = [self._where(table, scores.summary["label"]), _classes(scores), self._how_well(table)]
        if table.readable.any():
            sentences += self._use(table, scores.summary["metric"])
        return " ".join(sentences)

    def _where(self, table: pd.DataFrame, label: str) -> str:
        count = int(table.readable.sum())
        if len(table) == 1:
            where = place_name(table.iloc[0])
        elif count:
            where = f"{count} of {len(table)} places"
        else:
            where = f"any of {len(table)} places"
        if count:
            return f"A probe can read {label} at {where}."
        needed = self.verdicts.needed_to_read(0 if self.best is None else int(self.best.name))
        return f"No probe is shown to read {label} at {where}{would_settle(needed)}."

    def _how_well(self, table: pd.DataFrame) -> str:
        chance = f"the commonest class is {percent(self.verdicts.majority)} of the examples"
        if len(table) == 1:
            return f"It scores {share_with_interval(table.iloc[0])}; {chance}."
        if self.best is None:
            return f"The probes score {percent(table.effect.min())} to {percent(table.effect.max())}; {chance}."
        return (
            f"At the place that other examples choose, most often {place_name(self.best)}, it scores "
            f"{share_with_interval(self.best)}; {chance}."
        )

    def _use(self, table: pd.DataFrame, metric: str) -> list[str]:
        used = table[table.used]
        unused = table[self.verdicts.unused()]
        unclear = (table.readable & ~table.used).to_numpy() & ~self.verdicts.unused()
        sentences = []
        if len(used):
            drops = " to ".join(dict.fromkeys(number(drop, 3) for drop in (used["drop"].min(), used["drop"].max())))
            sentences.append(
                f"The model uses the probe's direction at {named(used, place_name, 3)}: projecting it out gives a drop "
                f"in {metric} of {drops}."
            )
        if len(unused):
            sentences.append(
                f"At {_places(unused)}, projecting it out costs under {USED:.0%} of the model's performance, though "
                "the model may read the label in other directions."
            )
        if np.any(unclear):
            needed = self.verdicts.needed_to_tell_use(unclear)
            sentences.append(f"Whether it is used at {_places(table[unclear])} is unclear{would_settle(needed)}.")
        return sentences

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        summary = scores.summary
        drops = table.assign(effect=table["drop"], low=table.drop_low, high=table.drop_high)
        controls = {"shuffled": "shuffled labels", "majority": "commonest class"}
        read = f"Over {summary['folds']} folds, each scored by a probe fitted to the others; with 95% intervals."
        used = "The probe's direction is set to its mean, in examples that the probe was not fitted to."
        first = [name for name in ("component", "position", "effect", "readable", "used") if name in table]
        lost = f"drop in {summary['metric']}"
        return [
            *by_place(f"Can {summary['label']} be read", table, self.label, "probe", controls, read),
            *by_place("Is it used", drops, lost, "probe", {"shuffled_drop": "shuffled labels"}, used),
            Table("Probes", table[[*first, *table.columns.drop(first)]], _COLUMNS),
        ]


def _classes(scores: Result) -> str:
    names = [f"\u201c{name}\u201d" for name in scores.summary["classes"]]
    if len(names) > _CLASSES_NAMED + 1:
        names[_CLASSES_NAMED:] = [f"{len(names) - _CLASSES_NAMED:,} more"]
    return f"Its classes are {listed(names)}."


def _places(rows: pd.DataFrame) -> str:
    return named(rows, place_name) if len(rows) <= 2 else counted(len(rows), "readable place")
