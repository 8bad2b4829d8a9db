"""How a sparse autoencoder's features are shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.views.estimates import agreement_views, ranking_sentence
from analyses.views.units import unit_views
from interp.report.maps import component_maps
from interp.report.presenter import Presenter, by_size, leaders, tied_with
from interp.report.scores import Scores
from interp.report.views import Table, View
from interp.report.words import number, percent, with_interval

_CAPTION = (
    "The effect is the baseline less the value with the feature removed; low and high bound its 95% interval. Active "
    "tokens counts the edited tokens at which the feature is above zero."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class FeaturesView(Presenter):
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Scores) -> str:
        table, summary = scores.to_frame(), scores.summary
        top, metric = by_size(table).iloc[0], summary["metric"]
        role = "works against the answer" if self.sign * top.effect < 0 else "supports the answer"
        rivals = tied_with(table, top)
        tie = f"The largest effects are those of {leaders(top, rivals)}. " if len(rivals) else ""
        largest = f", with the largest effect of {len(table):,} features" * (len(table) > 1 and not tie)
        effect = (
            f"{tie}{top.component} {role}{largest}: "
            f"removing it takes {metric} from {number(summary['baseline'])} to {number(top.ablated)}, an effect of "
            f"{with_interval(top.effect, top.low, top.high)}."
        )
        explained = summary["variance_explained"]
        return (
            f"{effect if top.effect else f'Removing a single feature never changes {metric}.'} At {summary['site']}, "
            f"the SAE has {number(summary['l0'], 3)} features active at a token"
            f"{'' if explained is None else f' and explains {percent(explained)} of the variance'}; with its "
            f"reconstruction spliced in, {metric} is {number(summary['spliced'])}.{ranking_sentence(scores)}"
        )

    def views(self, scores: Scores) -> list[View]:
        table, summary = scores.to_frame(), scores.summary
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
