"""Running text in which each token is shaded by a number."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from interp.report.heat_maps import page_scale
from interp.report.views import ShadedText
from interp.report.words import visible


def shaded_text(
    title: str,
    tokens: Sequence[str],
    values: ArrayLike,
    *,
    value_title: str,
    caption: str = "",
    labels: Sequence[str] = ("",),
    limits: ArrayLike | None = None,
    signed: bool = True,
    notes: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    marks: Sequence[int] | None = None,
) -> ShadedText:
    """From a value for each token, or several rows of them. By default, a row's scale ends at its largest value."""
    rows = np.atleast_2d(np.array(values, dtype=np.float32))
    ends = np.nanmax(np.abs(rows), axis=1, initial=0) if limits is None else np.broadcast_to(limits, len(rows))
    return ShadedText(
        title=title,
        caption=caption,
        tokens=list(tokens),
        values=rows,
        value_title=value_title,
        labels=list(labels),
        limits=[float(end) or 1.0 for end in ends],
        signed=signed,
        notes=None if notes is None else list(notes),
        names=None if names is None else list(names),
        marks=None if marks is None else list(map(int, marks)),
    )


def page_data(view: ShadedText) -> dict[str, Any]:
    """What `scripts/shaded.js` reads. Spaces stay spaces, so that the tokens read as text."""
    return {
        "tokens": [" ".join(map(visible, token.split(" "))) for token in view.tokens],
        "values": base64.b64encode(view.values.astype("<f4").tobytes()).decode(),
        "title": view.value_title,
        "labels": view.labels,
        "limits": view.limits,
        "signed": view.signed,
        "scale": page_scale(view.signed),
        "notes": view.notes,
        "names": view.names,
        "marks": view.marks,
    }
