"""How a sparse autoencoder's features are shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.common.estimate_views import agreement_views, ranking_sentence
from analyses.common.unit_views import unit_views
from interp.report import findings
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.views import Table, View
from interp.report.words import number, percent
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size

_CAPTION = (
    "The effect is the baseline less the value with the feature removed. Low and high bound its 95% interval. Active "
    "tokens counts the edited tokens at which the feature is above zero."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class FeaturesView(Presenter):
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Result) -> str:
        summary = scores.summary
        explained = summary["variance_explained"]
        variance = "" if explained is None else f" and explains {percent(explained)} of the variance"
        fit = (
            f"At {summary['site']}, the SAE has {number(summary['l0'], 3)} features active at a token{variance}; with "
            f"its reconstruction spliced in, {summary['metric']} is {number(summary['spliced'])}."
        )
        return f"{self._largest(scores)} {fit}{ranking_sentence(scores)}"

    def _largest(self, scores: Result) -> str:
        effects = scores.effects
        metric = scores.summary["metric"]
        ranking = verdicts.rank(effects, None)
        top = scores.to_frame().iloc[ranking.top]
        if not top.effect:
            return f"Removing a single feature never changes {metric}."
        opening = f"Removing {top.component}"
        if ranking.differs_from_zero:
            role = "works against the answer" if self.sign * top.effect < 0 else "supports the answer"
            opening = f"{top.component} {role}: removing it"
        change = f"{opening} {findings.change(metric, top, top.ablated)}."
        return findings.joined(change, findings.standing(effects, ranking, None))

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        summary = scores.summary
        metric = summary["metric"]
        fit = {
            "L0: features active at a token": summary["l0"],
            "Share of the variance explained": summary["variance_explained"],
            f"{metric}, unedited": summary["baseline"],
            f"{metric}, with the reconstruction spliced in": summary["spliced"],
            "KL divergence, with the reconstruction spliced in": summary["spliced_kl"],
            "Features active at any edited token": summary["features_active"],
            "Features in all": summary["features"],
        }
        about = f"At {summary['site']}, on these examples' tokens but for a BOS."
        return [
            *component_maps("Effect of removal", table, self.label),
            *agreement_views(scores, f"drop in {summary.get('ranked_by', metric)}"),
            Table("How well the SAE fits", pd.DataFrame(fit.items(), columns=["measure", "value"]), about),
            Table("Effects", by_size(table), _CAPTION),
            *unit_views(scores, "feature"),
        ]
