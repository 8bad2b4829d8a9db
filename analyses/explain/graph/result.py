"""The graph as users hold it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import pandas as pd

from interp.errors import InputError
from interp.ledger import as_path, save_file
from interp.report.section import Section
from interp.report.views import Reportable, View

TITLE = "Graph"
NODES, EDGES, REMOVAL = TABLES = ("graph-nodes", "graph-edges", "graph-removal")
FILE = "graph.json"


class PromptGraph(Section):
    """How embeddings and neurons lead to one answer. In a notebook, it draws itself.

    Attributes:
        nodes: A row for each embedding, each neuron at a position, and the answer, with its measured `effect`. A node's
            `input` is the sum of its incoming edges, its `bias`, and what is `left_out`, which other neurons add.
        edges: `source`, `target`, the `weight` that one adds to the other's input, and its `share` of all that does.
        removal: The answer's `probability` without the supporting neurons, and without as many random active ones.
    """

    @classmethod
    def within(cls, result: Reportable, finding: str, views: Sequence[View]) -> Self | None:
        """From the tables and the file that an explanation keeps of it, if it has a graph."""
        if FILE not in result.files:
            return None
        tables = {name: result.tables[name] for name in TABLES}
        return cls(TITLE, finding, views, tables=tables, files={FILE: result.files[FILE]})

    @property
    def nodes(self) -> pd.DataFrame:
        return self.tables[NODES]

    @property
    def edges(self) -> pd.DataFrame:
        return self.tables[EDGES]

    @property
    def removal(self) -> pd.DataFrame:
        return self.tables[REMOVAL]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON that Neuronpedia reads."""
        file = as_path("path", path)
        if file.suffix.lower() in (".html", ".htm"):
            raise InputError(f"a graph is saved as JSON, not as {file.name}; its page is part of the explanation's")
        return save_file(file, self.files[FILE])
