"""Copying and averaging with queries built by formula, run through the engine's own attention. Nothing is trained.

Keys are orthonormal unless noise scales them. Value i is the i-th unit vector, so an output reads as the weights.
"""

from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.studies.lab import Lab
from interp.backends.engine.attention import attend
from interp.backends.engine.layout import Carried, Grid
from interp.backends.engine.weights import Weights
from interp.models.config import Config
from interp.models.sites import Site
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import number
from interp.results import intervals

KEYS = 8
SCALES = (0.25, 0.5, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20)
NOISES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
SCALE = 20
NOISE = 0.2
DRAWS = 2000
"""Where one of the two is held fixed."""

Construction = Literal["copy", "average", "two heads"]
_AIMED_AT: dict[Construction, list[list[int]]] = {"copy": [[0]], "average": [[0, 1]], "two heads": [[0], [1]]}
"""The keys that each head's query is the sum of."""
_AVERAGING: dict[Construction, str] = {"average": "one head", "two heads": "two heads"}


def output(construction: Construction, scale: float, norms: Float[Tensor, "draw key"]) -> Float[Tensor, "draw key"]:
    """The heads' mean output, for keys of these lengths and queries that know only the keys' directions."""
    aims = _AIMED_AT[construction]
    (draws, size) = norms.shape
    unit = torch.eye(size, dtype=torch.float64)
    directions = torch.linalg.qr(torch.from_numpy(np.random.default_rng(0).normal(size=(size, size)))).Q
    # The stream has two halves. A source token holds its key and its value; the one query token, a query a head.
    source = torch.cat([norms[:, :, None] * directions, unit.expand(draws, -1, -1)], 2)
    queries = torch.cat([scale * directions[keys].sum(0) for keys in (aims[0], aims[-1])]).expand(draws, 1, -1)
    halves = torch.eye(2 * size, dtype=torch.float64).split(size)
    query_reads = halves[: len(aims)]
    key_reads = [halves[0] for _ in aims]
    value_reads = [halves[1] for _ in aims]
    reads = [*query_reads, *key_reads, *value_reads]
    config = Config(1, size, 2 * size, 1, len(aims), size, normalization_type=None, attn_scale=1.0)
    weights = Weights(config, {"decoder.0.cross_attn.qkv.weight": torch.cat(reads), "embed.W_E": unit})
    grid = Grid()
    return attend(weights, Site("z", 0, "cross"), queries, queries, grid, grid, (source, grid), Carried())[:, 0].mean(1)


def error(construction: Construction, scale: float, norms: Tensor) -> Float[Tensor, " draw"]:
    """The distance from the first value or, for the averages, from the mean of the first two."""
    wanted = torch.eye(norms.shape[1], dtype=torch.float64)[: 1 if construction == "copy" else 2].mean(0)
    return (output(construction, scale, norms) - wanted).norm(dim=1)


def noisy_norms(noise: float, draws: int, seed: int) -> Float[Tensor, "draw key"]:
    """Log-normal, so that no key turns round."""
    return torch.from_numpy(np.random.default_rng(seed).lognormal(0, noise, (draws, KEYS)))


def study(lab: Lab) -> list[Section]:
    return [_exact_keys(), _noisy_keys(lab.examples(DRAWS), lab.seeds[0])]


def _exact_keys() -> Section:
    exact = noisy_norms(0, 1, 0)
    kinds: tuple[Construction, ...] = ("copy", "average")
    table = pd.DataFrame(
        {"construction": kind, "query scale": scale, "error": float(error(kind, scale, exact))}
        for kind in kinds
        for scale in SCALES
    )
    errors = table.pivot(index="query scale", columns="construction", values="error")
    finding = (
        f"Among {KEYS} orthonormal keys, a query along one key copies its value, and one along the sum of two averages "
        f"theirs. From a query scale of {SCALES[0]} to {SCALES[-1]}, the error of copying goes from "
        f"{number(errors['copy'].iloc[0], 2)} to {number(errors['copy'].iloc[-1], 2)}, and that of averaging from "
        f"{number(errors['average'].iloc[0], 2)} to {number(errors['average'].iloc[-1], 2)}."
    )
    caption = "The error is the distance of the output from the wanted value; values are orthonormal too."
    shown = pd.DataFrame(torch.cat([output(kind, 4, exact) for kind in kinds]).numpy()).add_prefix("value ")
    shown.insert(0, "construction", kinds)
    views = [
        figures.lines("Error", table, x="query scale", y="error", by="construction", log_y=True, caption=caption),
        Table("The weight of each value at scale 4", shown),
    ]
    return Section("Copying and averaging", finding, views, tables={"exact-keys": table})


def _noisy_keys(draws: int, seed: int) -> Section:
    def measured(scale: float, noise: float) -> pd.DataFrame:
        errors = np.stack([error(kind, scale, noisy_norms(noise, draws, seed)).numpy() for kind in _AVERAGING])
        low, high = intervals.Means.of(errors).bounds()
        place = {"construction": list(_AVERAGING.values()), "query scale": scale, "noise": noise}
        return pd.DataFrame(place | {"error": errors.mean(1), "low": low, "high": high})

    by_noise = pd.concat(measured(SCALE, noise) for noise in NOISES)
    by_scale = pd.concat(measured(scale, NOISE) for scale in SCALES)
    norms = noisy_norms(NOISE, draws, seed)
    shares = pd.DataFrame({name: output(kind, SCALE, norms)[:, 0].numpy() for kind, name in _AVERAGING.items()})
    one, two = (number(value, 2) for value in measured(SCALE, NOISE).error)
    finding = (
        f"In {draws:,} draws of keys whose lengths vary by {NOISE:.0%}, at scale {SCALE}, one head gives the first "
        f"value a weight that varies by {number(shares['one head'].std(), 2)} (standard deviation), and misses the "
        f"average by {one}. Two heads that each copy one value vary by {number(shares['two heads'].std(), 2)}, and "
        f"miss it by {two}."
    )
    swings = shares[:40].rename_axis("draw").reset_index().melt("draw", var_name="construction", value_name="weight")
    band = f"The mean of {draws:,} draws, in its 95% interval. Noise is the standard deviation of a key's log length."
    views = [
        figures.lines(f"Error at scale {SCALE}", by_noise, x="noise", y="error", by="construction", caption=band),
        figures.lines(f"Error at noise {NOISE}", by_scale, x="query scale", y="error", by="construction", log_y=True),
        figures.lines("The first value's weight, which should be 0.5", swings, x="draw", y="weight", by="construction"),
    ]
    tables = {"noisy-keys": pd.concat([by_noise, by_scale]).drop_duplicates()}
    return Section("Keys of noisy length", finding, views, summary={"draws": draws, "seed": seed}, tables=tables)
