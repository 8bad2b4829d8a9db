"""What the screens of heads and of neurons share: a table with a row for one of them at one position."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from analyses.explain.question import Question
from interp.measure.at_positions import AtPositions, Found
from interp.measure.recording import finite_activations
from interp.models.sites import Component, parse_name
from interp.results.rows import measured_first

POSITIONS_DRAWN = 32

_VALUES_SHOWN = 400_000
"""Rows of shaded text times their tokens: about 2 MB of a page."""


@dataclass(frozen=True, eq=False)
class Units:
    table: pd.DataFrame
    """`component`, `effect`, `position`, `exact`, `estimate` and the `token` there. The measured come first."""
    along: Mapping[int, Float[np.ndarray, " position"]]
    """For some rows of the table, by index: a head's attention from that position, or a neuron's activation at each."""
    estimated: int
    """How many were estimated."""
    positions_left_out: int = 0
    promoted: pd.DataFrame | None = None
    """`component`, `token` and `logit`: the tokens that each measured neuron raises and lowers most."""


def component(name: str) -> Component:
    part = parse_name(name)
    assert part is not None
    return part


def unit_table(question: Question, candidates: AtPositions, found: Found, numbers: Iterable[int]) -> pd.DataFrame:
    estimates = found.estimates.numpy()
    rows = []
    for number in numbers:
        part, position = candidates.place(number)
        estimate = float(estimates[number]) + 0.0  # never -0.0
        token = question.labels(part.site.on_source)[position]
        effect = found.measured.get(number, estimate)
        rows.append((str(part), effect, position, number in found.measured, estimate, token))
    table = pd.DataFrame(rows, columns=["component", "effect", "position", "exact", "estimate", "token"])
    return measured_first(table).reset_index(drop=True)


def rows_shown(question: Question) -> int:
    return max(1, _VALUES_SHOWN // max(len(question.inputs), len(question.fed)))


def copied(values: Tensor) -> np.ndarray:
    """A view would keep the whole activation in memory."""
    return finite_activations(values).float().cpu().numpy().copy()
