"""The rows of a result by where they are in the model: as columns `layer` and `head`, and as an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InputError, require_choice, shown
from interp.models.config import Config
from interp.models.layers import Attention
from interp.models.sites import expert_count, neuron_count, parse_name, sites
from interp.results.rows import estimated_rows

PLACES = ("stack", "layer", "head", "neuron", "expert")
_AXES = PLACES[1:]
_SITE_NAMES = {"z": "head", "neurons": "neuron"}
"""As `patch` and users call them."""


def axis_sizes(config: Config) -> dict[str, int]:
    """To keep in a summary, so that an array has the model's shape however few components were measured."""
    attentions = [layer.mixer for layer in config.layers if isinstance(layer.mixer, Attention)]
    return {
        "layer": config.n_layers,
        "encoder_layer": config.n_encoder_layers,
        "head": max((attention.n_heads for attention in attentions), default=0),
        "kv_head": max((attention.kv_heads for attention in attentions), default=0),
        "neuron": max((neuron_count(config, site) for site in sites(config, "neurons")), default=0),
        "expert": max((expert_count(config, site) for site in sites(config, "router")), default=0),
    }


def with_places(table: pd.DataFrame) -> pd.DataFrame:
    """With those of `PLACES` that some row has, after the other columns."""
    places = _places(table)
    return table.assign(**{name: places[name] for name in PLACES if name not in table and places[name].notna().any()})


def without_places(table: pd.DataFrame) -> pd.DataFrame:
    """For a reader, who sees them in the component's name."""
    return table.drop(columns=list(PLACES), errors="ignore") if "component" in table else table


def _places(table: pd.DataFrame) -> pd.DataFrame:
    """Also each row's `site`. All are missing for a row that is no single component of a layer."""
    numbers, names = pd.factorize(table.component)
    places = pd.DataFrame([_place(str(name)) for name in names], columns=["site", *PLACES], dtype=object)
    kinds = {axis: "Int64" if places[axis].isna().any() else "int64" for axis in _AXES}
    return places.astype(kinds).iloc[numbers].set_axis(table.index)


def _place(name: str) -> tuple[Any, ...]:
    part = parse_name(name)
    if part is None:
        return (None,) * (1 + len(PLACES))
    site = part.site
    if part.embed:
        return None, site.stack or None, None, None, None, None
    kind = _SITE_NAMES.get(site.kind, site.kind)
    return kind, site.stack or None, site.layer, part.head, part.neuron, site.expert


def as_array(
    table: pd.DataFrame, sizes: Mapping[str, int], column: str, site: str | None, stack: str | None, estimates: bool
) -> np.ndarray:
    """See `Result.to_array`."""
    numeric = without_places(table).select_dtypes(["number", "bool"]).columns
    require_choice("column", column, [name for name in numeric if name != "position"])
    table = table.reset_index(drop=True)
    places = _places(table)
    if places.site.notna().any() or "position" not in table:
        places = _of_one_kind(places, site, stack)
    rows = table.loc[places.index]
    axes = [axis for axis in _AXES if places[axis].notna().any()]
    indices = [places[axis].to_numpy(int) for axis in axes]
    shape = [
        max(sizes.get(_size_name(axis, places), 0), index.max() + 1) for axis, index in zip(axes, indices, strict=True)
    ]
    if "position" in table:
        positions, count = _position_axis(table.position, rows.position)
        indices.append(positions)
        shape.append(count)
    if pd.MultiIndex.from_arrays(indices).has_duplicates:
        raise InputError("this result has several rows for one place, so it is no array; use to_frame()")
    values = rows[column].to_numpy(float, na_value=np.nan)
    array = np.full(shape, np.nan)
    array[tuple(indices)] = values if estimates else np.where(estimated_rows(rows), np.nan, values)
    return array


def _of_one_kind(places: pd.DataFrame, site: str | None, stack: str | None) -> pd.DataFrame:
    """By default the heads, if there are some among other components."""
    places = places[places.site.notna()]
    if places.empty:
        raise InputError("the rows of this result are not components of layers, so it is no array; use to_frame()")
    if site is None and (places.site == "head").any():
        site = "head"
    places = _chosen(places, "site", site)
    places = _chosen(places, "stack", stack)
    finest = places[list(_AXES)].notna().sum(axis=1)  # a whole layer's heads or neurons may stand beside single ones
    return places[finest == finest.max()]


def _chosen(places: pd.DataFrame, name: str, wanted: str | None) -> pd.DataFrame:
    choices = list(places[name].dropna().unique())
    if wanted is None and len(choices) <= 1:
        return places
    listed = " or ".join(f'{name}="{choice}"' for choice in choices)
    if wanted is None:
        raise InputError(f"this result has rows of several {name}s; choose one with to_array({listed})")
    if wanted not in choices:
        raise InputError(f"this result has no rows of the {name} {shown(wanted)}; give {listed or 'none'}")
    return places[places[name] == wanted]


def _size_name(axis: str, places: pd.DataFrame) -> str:
    first = places.iloc[0]
    if axis == "layer" and first["stack"] == "enc":
        return "encoder_layer"
    return "kv_head" if axis == "head" and first["site"] in ("k", "v") else axis


def _position_axis(every: pd.Series, own: pd.Series) -> tuple[np.ndarray, int]:
    """Each row's index, and the axis's length. Indices stay what they are; names are in the table's order."""
    if all(isinstance(position, int | np.integer) for position in own):
        indices = own.to_numpy(int)
        after = max(indices.max() + 1, 0)
        before = max(-indices.min(), 0)
        return indices, after + before
    order = pd.Index(every.unique())
    return order.get_indexer(own), len(order)
