"""Causal tracing: put noise on the subject, and find which clean activations bring the answer back."""

from dataclasses import replace
from typing import Annotated, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import token_table
from analyses.common.windows import around, layers_label
from analyses.trace.setup import Places, check_noise, embedding_std, unknown_facts
from analyses.trace.view import TracingView
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit, Edit
from interp.edits.operations import Noise, Resample
from interp.errors import InputError, option, require_choice, shown, whole_number
from interp.flags import Flag, at_least
from interp.measure.bind import bind
from interp.measure.sweep import sweep
from interp.models.model import AnyModel
from interp.models.sites import Component, Kind, Names, Site, sites, split_names
from interp.report.scores import Scores
from interp.results.effects import is_no_gap

SITES: tuple[Kind, ...] = ("resid_pre", "resid_mid", "resid_post", "mlp_out", "attn_out")
_WINDOWED = ("mlp_out", "attn_out")


@options.exact_and_documented
def trace(
    model: AnyModel,
    data: Batch,
    *,
    subject: Annotated[str, Flag(metavar="COLUMN")] = "subject",
    site: Annotated[Names, Flag(nargs="+")] = "resid_pre",
    window: Annotated[int | None, Flag(metavar="N", type=at_least(1))] = None,
    noise: Annotated[float, Flag(metavar="X")] = 3.0,
    draws: Annotated[int, Flag(metavar="N", type=at_least(1))] = 10,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Causal tracing: put noise on the subject, then give one token its clean activation back in one layer.

    Args:
        subject: The column of `data` that holds each prompt's subject.
        site: One or more of `"resid_pre"`, `"resid_mid"`, `"resid_post"`, `"mlp_out"` and `"attn_out"`.
        window: How many neighbouring layers of `mlp_out` or `attn_out` are restored together.
        noise: Its size, in standard deviations of the subjects' embeddings.
        draws: How many draws of noise are averaged for each example.

    Returns:
        `Scores` with a row for each layer and position. The effect is the restored metric less the noised one. A
        position with several tokens gives their mean, and an example that lacks a position is left out of it.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed)
    draws = whole_number("draws", draws, 1)
    if isinstance(noise, bool) or not isinstance(noise, int | float | np.number) or not 0 < noise < np.inf:
        raise InputError(f"noise is a multiple of the embeddings' spread, such as 3, and above 0; not {shown(noise)}")
    config = evaluator.config
    data = evaluator.batch
    width = 2 * (config.n_layers // 10) + 1 if window is None else whole_number("window", window, 1)
    windows = {s: around(config, s, width if s.kind in _WINDOWED else 1) for s in _sites(evaluator, site)}
    places = Places.of(data, config, subject)

    std = float(noise) * embedding_std(evaluator, places)
    blur = Edit("enc.embed" if config.has_encoder else "embed", Noise(std, evaluator.seed), subject)
    clean, by_draw = _restore_each(evaluator, blur, windows, places, draws)
    by_fact = by_draw.mean(2)
    noised = by_fact[0]
    by_token = by_fact[1:].split([len(places.indices(centre)) for centre in windows])
    gains = {
        (str(Component(centre)), name, layers_label(windows[centre])): mean
        for centre, restored in zip(windows, by_token, strict=True)
        for name, mean in places.means(centre, restored - noised).items()
    }

    rows = pd.DataFrame(list(gains), columns=["component", "position", "layers"])
    effects = replace(
        evaluator.effects(rows, torch.stack(list(gains.values()))),
        baseline=clean.numpy(),
        of_accuracy=evaluator.is_right_or_wrong(clean, by_draw),
        described=lambda: pd.DataFrame({"noised": noised.numpy()}).join(data.to_frame(), rsuffix="_column"),
    )
    table = effects.means()
    counted = ~np.isnan(effects.values)
    lost = (clean - noised).numpy()
    table["share"] = table.effect / [np.nan if is_no_gap(lost[own]) else lost[own].mean() for own in counted]
    table["examples"] = counted.sum(1)
    kinds = list(dict.fromkeys(centre.kind for centre in windows))
    windowed = any(kind in _WINDOWED for kind in kinds)
    chosen = {"subject": subject, "site": kinds, "window": width if windowed else None, "draws": draws}
    summary = evaluator.summary(clean, noised=float(noised.mean()), noise=float(noise), noise_std=std, **chosen)
    warnings = [*evaluator.warnings(clean), *unknown_facts(evaluator), *check_noise(evaluator, clean, noised)]
    if window is not None and not windowed:
        warnings.append(f"{option('window', window)} has no effect on the residual stream, which is restored by layer.")
    if config.extras.ple_width:
        warnings.append(
            "This model embeds each token again in every layer, and the noise is on the first embedding alone. So the "
            "subject is only partly hidden; patch() with corrupt prompts replaces it whole."
        )
    view = TracingView(
        label=f"{evaluator.metric.name} restored",
        tokens=token_table(evaluator),
        example=places.example(data),
        sign=evaluator.metric.sign,
    )
    return Scores("Causal tracing", table, effects, view, summary, [*warnings, *places.warnings])


def _restore_each(
    evaluator: Evaluator, blur: Edit, windows: dict[Site, list[Site]], places: Places, draws: int
) -> tuple[Tensor, Tensor]:
    """The clean metric, and `[trial, example, draw]`. The first trial restores nothing."""
    data = evaluator.batch
    # Each draw is a row of its own, so that a fact's draws share its clean run.
    repeated = data[torch.arange(len(data)).repeat_interleave(draws)]
    persistent = bind(evaluator.backend, repeated, [blur])
    restore = Resample(repeated)
    trials = [
        [BoundEdit(tuple(map(Component, near)), restore, (index,))]
        for centre, near in windows.items()
        for index in places.indices(centre)
    ]
    measured = sweep(
        evaluator.backend, repeated, [[], *trials], [evaluator.metric], persistent=persistent, title="Tracing"
    )
    return measured.clean[0, ::draws], measured.edited[0].unflatten(1, (-1, draws))


def _sites(evaluator: Evaluator, given: Names) -> list[Site]:
    found = []
    for kind in dict.fromkeys(split_names(given) or [""]):
        require_choice("site", kind, SITES)
        if not (own := sites(evaluator.config, cast(Kind, kind))):
            raise InputError(f"this model has no {kind}: it has no MLPs, or runs them beside attention")
        found += own
    return found
