"""What `explain` returns."""

import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from analyses.explain.graph import PromptGraph
from analyses.explain.view import HEADINGS
from interp.errors import InputError
from interp.ledger import as_path
from interp.report.report import Report
from interp.report.saved import SavedPresenter
from interp.report.scores import Scores
from interp.report.views import Text, View
from interp.report.words import number, visible
from interp.results.effects import Term
from interp.results.result import PER_TOKEN
from interp.results.rows import measured_rows

_PRINTED = 4
_TABLES_OF_PARTS = {"tokens": {"tokens-by-answer-token": PER_TOKEN}, "heads": {}, "neurons": {"promoted": "promoted"}}
"""What an explanation calls a table, and what its part does."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Scores):
    """Why a model gives one answer. Its own rows are all that was measured, and each part can be had by itself.

    A part that the model cannot give is None, and `warnings` says why. In a notebook, it draws its page.

    Attributes:
        predictions: A table of the likeliest next tokens: `token` and `probability`.
        lens: A table of the logit lens, with a row for each layer and position.
        tokens: `Scores` for each token, sentence or turn, with its `text`: what the answer loses when it is hidden.
        heads: `Scores` for each head at each position. A row whose `exact` is False is an estimate.
        neurons: The same for the neurons with the largest effects.
        graph: A `PromptGraph` from the embeddings, through the strongest of those neurons, to the answer.
    """

    @property
    def predictions(self) -> pd.DataFrame:
        return self.tables["predictions"]

    @property
    def lens(self) -> pd.DataFrame | None:
        return self.tables.get("lens")

    @cached_property
    def tokens(self) -> Scores | None:
        return self._part("tokens")

    @cached_property
    def heads(self) -> Scores | None:
        return self._part("heads")

    @cached_property
    def neurons(self) -> Scores | None:
        return self._part("neurons")

    @cached_property
    def graph(self) -> PromptGraph | None:
        return PromptGraph.within(self, *self._section(HEADINGS["graph"]))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """A name that ends in `.html` gets the page alone. Any other is a folder, with the tables too, for `load`."""
        path = as_path("path", path)
        if path.suffix.lower() in (".html", ".htm"):
            return Report(self.title, self).save(path)
        return super().save(path)

    @staticmethod
    def load(folder: str | os.PathLike[str], name: str = "scores") -> "Explanation":
        """From a folder that `save` or `headwise explain` wrote."""
        scores = Scores.load(folder, name)
        if "predictions" not in scores.tables or not scores.has_effects:
            raise InputError(f"{folder} holds no explanation; open it with Scores.load")
        return Explanation(**{part.name: getattr(scores, part.name) for part in fields(Scores)})

    def __repr__(self) -> str:
        predicted = self.predictions.head(_PRINTED).itertuples()
        lines = {"predicts": [f"{visible(row.token)} ({number(row.probability, 2)})" for row in predicted]}
        for name in ("tokens", "heads", "neurons"):
            if name in self.tables:
                rows = measured_rows(self.tables[name]).nlargest(_PRINTED, "effect")
                lines[name] = [f"{_row_name(row)} ({number(row.effect, 3)})" for _, row in rows.iterrows()]
        listed = [f"{name:<9}{', '.join(items)}" for name, items in lines.items()]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        unit = f"Each effect is a measured {self._presenter.label}."
        return "\n".join([f"{self.title}: {self.finding}", *listed, unit, *warnings])

    def _part(self, name: str) -> Scores | None:
        """With its own section of the page."""
        if name not in self.tables:
            return None
        table = self.tables[name]
        finding, views = self._section(HEADINGS[name])
        presenter = SavedPresenter(
            label=self._presenter.label, saved_finding=finding, saved_views=views, saved_head_effects=None
        )
        rows = table.filter(["component", "position", "exact"])
        effects = replace(self.effects, rows=rows, terms=[Term(np.array(table.effect)[:, None])])
        tables = {own: self.tables[key] for key, own in _TABLES_OF_PARTS[name].items() if key in self.tables}
        return Scores(name.capitalize(), table, effects, presenter, self.summary, (), tables)

    def _section(self, heading: str) -> tuple[str, list[View]]:
        views = self._own_views
        for place, view in enumerate(views):
            if isinstance(view, Text) and view.title == heading:
                rest = takewhile(lambda later: not (isinstance(later, Text) and later.title), views[place + 1 :])
                return view.text, list(rest)
        return "", []


def _row_name(row: pd.Series) -> str:
    if row.component.startswith("token"):
        return f"{visible(row.text)} at {row.position}"
    return row.component if "text" in row else f"{row.component} at {row.position}"
