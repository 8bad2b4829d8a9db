"""Several results on one page."""

import os
from pathlib import Path

from interp.errors import InputError
from interp.ledger import save_file
from interp.report import notebook
from interp.report.contents import Contents
from interp.report.page import render
from interp.report.views import Reportable
from interp.report.words import counted

_TABLE_ROWS = 600


class Report:
    """Results on one page, as in `Report("Findings", heads, flow).save("findings.html")`.

    Args:
        title: The page's heading.
        results: What analyses returned. Selecting a head on the page shows what each of them found about it.
        command: A command that makes the page again, to print at its foot.
    """

    def __init__(self, title: str, *results: Reportable, command: str | None = None) -> None:
        are_results = all(isinstance(result, Reportable) for result in results)
        if not isinstance(title, str) or not results or not are_results:
            raise InputError("a Report takes a title and then one or more results of analyses")
        self.title = title
        self.results = results
        self.command = command

    def save(self, path: str | os.PathLike[str]) -> Path:
        """A file that is there is replaced only if it is a report, as Headwise wrote it."""
        return save_file(path, self.html().encode())

    def html(self) -> str:
        """The whole page as text."""
        contents = Contents(_TABLE_ROWS, attention_steps=10_000, libraries=True)
        return render(self.title, self.results, contents, self.command)

    def __repr__(self) -> str:
        lines = [f"{self.title}: a report of {counted(len(self.results), 'result')}. save(path) writes its page."]
        for result in self.results:
            lines.append(f"{result.title}: {result.finding}")
        warnings = dict.fromkeys(warning for result in self.results for warning in result.warnings)
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])

    def _ipython_display_(self) -> None:
        notebook.show(self.title, self.results)
