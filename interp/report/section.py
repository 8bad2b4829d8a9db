"""What makes a result draw itself in a notebook, and the plainest result that does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from interp.report import notebook
from interp.report.gallery import Figures
from interp.report.views import Profile, Reportable, View


class Displayed(Reportable):
    """A finding and its evidence. It can go in a `Report`, and draws itself in a notebook."""

    @property
    def figures(self) -> Figures:
        """Every view as a plotly figure, by title. Each look-up gives a new one, which is yours to restyle and save."""
        return Figures(self)

    def __repr__(self) -> str:
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([f"{self.title}: {self.finding}", *warnings])

    def _repr_html_(self) -> str:
        return notebook.static_html(self)

    def _ipython_display_(self) -> None:
        notebook.show(self.title, [self])


@dataclass(frozen=True, eq=False, repr=False)
class Section(Displayed):
    """A part of a study or a comparison, whose words and figures are given outright."""

    title: str
    finding: str
    views: Sequence[View] = ()
    warnings: Sequence[str] = ()
    summary: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    profile: Profile | None = field(default=None, kw_only=True)
    files: Mapping[str, bytes] = field(default_factory=dict, kw_only=True)
