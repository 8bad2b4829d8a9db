"""Where probes and directions are tried, and how a result names them."""

from collections.abc import Sequence

import pandas as pd
import safetensors.torch
from torch import Tensor

from analyses.common.evaluator import Evaluator
from interp.edits.positions import Positions, as_indices, position_label, present
from interp.errors import InputError
from interp.measure.places import Place
from interp.models.sites import Component, Kind, Names, split_names, why_none
from interp.results.result import DIRECTIONS_FILE

_KINDS: tuple[Kind, ...] = (
    "resid_post", "resid_pre", "resid_mid", "z", "q", "k", "v", "attn_out", "mixer_out", "mlp_out", "neurons",
    "router", "expert", "ple_out",
)  # fmt: skip
_WORDS: dict[tuple[str, ...], Kind] = {("heads",): "z", ("mlps",): "mlp_out"}


def choose_places(
    evaluator: Evaluator, names: Names | None, positions: Positions, default: Sequence[Component]
) -> list[Place]:
    """Each component at each position. In an encoder-decoder, a position may lie on one side alone."""
    if (indices := as_indices(positions)) is None:
        raise InputError("give the positions to look at, such as last, 3 or subject:last")
    kind = None if names is None else _WORDS.get(tuple(name.lower() for name in split_names(names)))
    if names is None:
        parts = default
    elif kind:
        parts = evaluator.select(None, kind)
    else:
        parts = evaluator.select(names, *_KINDS)
    if not parts:
        raise InputError(why_none(evaluator.config, kind or "mlp_out"))
    feed = evaluator.batch.feed(evaluator.config)
    places: list[Place] = []
    for index in indices:
        has = {side: present(feed, [side], (index,))[:, 0] for side in {part.site.on_source for part in parts}}
        partly = [rows for rows in has.values() if rows.any() and not rows.all()]
        if partly or not any(rows.all() for rows in has.values()):
            lacking = evaluator.batch.described.named(~(partly or list(has.values()))[0])
            raise InputError(f"there is no position {index} in {lacking} here; count from the end, as in -1")
        places += [Place(part, index) for part in parts if has[part.site.on_source].all()]
    if names is not None and not kind and (unused := {*parts} - {place.component for place in places}):
        raise InputError(f"{min(map(str, unused))} has no token at any of the positions {', '.join(map(str, indices))}")
    return places


def rows_of(places: Sequence[Place]) -> pd.DataFrame:
    indices = tuple(place.position for place in places)
    labels = [position_label(index, indices) for index in indices]
    return pd.DataFrame({"component": [str(place.component) for place in places], "position": labels})


def directions_file(places: Sequence[Place], bases: Sequence[Tensor]) -> dict[str, bytes]:
    """A basis of one row is saved as a vector, and one of zeros not at all."""
    several = len({place.position for place in places}) > 1
    named = {}
    for place, basis in zip(places, bases, strict=True):
        position = "last" if place.position == -1 else place.position
        name = f"{place.component}@{position}" if several else str(place.component)
        named[name] = basis
    tensors = {name: basis.squeeze(0).float().contiguous().clone() for name, basis in named.items() if basis.any()}
    return {DIRECTIONS_FILE: safetensors.torch.save(tensors, {"headwise_format": "1"})}
