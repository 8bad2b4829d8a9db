"""Attention knockout: stop some positions from reading others, and measure what the model loses."""

from typing import Annotated

import pandas as pd
import torch

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.generated_texts import swept, with_texts
from analyses.common.token_effects import token_drops
from analyses.common.windows import around, layers_label
from analyses.knockout.view import KnockoutView
from interp.data.batch import Batch
from interp.edits.edit import Edit
from interp.edits.operations import Knockout
from interp.edits.positions import Indices, Positions, as_indices, position_label
from interp.edits.reach import Cut
from interp.errors import InputError, option, whole_number
from interp.flags import Flag, at_least
from interp.measure.bind import bind
from interp.measure.candidates import Trials
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.sites import Component, Names, Stack, components, sites
from interp.report.scores import Scores
from interp.report.words import listed


@options.exact_and_documented
def knockout(
    model: AnyModel,
    data: Batch,
    *,
    queries: Annotated[
        Positions, Flag("The positions that may no longer attend.", name="--from", metavar="POSITION", nargs="+")
    ] = "last",
    keys: Annotated[Positions, Flag(name="--to", metavar="POSITION", nargs="+")] = "subject",
    window: Annotated[int, Flag(metavar="N", type=at_least(1))] = 1,
    heads: Annotated[Names | None, Flag(metavar="NAMES")] = None,
    metric: options.MetricOrGenerated = None,
    by_token: options.ByToken = False,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Stop some tokens from attending to others, and measure what the metric loses. The pattern is renormalised.

    Args:
        queries: The positions that may no longer attend. `None` means all, and `"generated"` each that predicts a token
            of the answer.
        keys: The positions that they may not attend to.
        window: How many neighbouring layers are cut together.
        heads: `"all"`, or names, to cut one head at a time in place of whole layers.

    Returns:
        `Scores` whose effect is the baseline less the edited value. The row `L8.attn` is the cut around layer 8.
    """
    evaluator = Evaluator.of(model, data, metric, executor, seed, generates=True)
    window = whole_number("window", window, 1)
    config = evaluator.config
    cut = Knockout(keys)
    queries = as_indices(queries, "queries")
    if heads is not None and window > 1:
        raise InputError(f"a head is cut in its own layer; give {option('heads', 'NAMES')} or a window, not both")
    feed = evaluator.extended.feed(config)
    reached = {site.stack: Cut.of(config, feed, site, queries, cut.key_positions) for site in sites(config, "pattern")}
    everywhere = heads is None or (isinstance(heads, str) and heads.lower() == "all")
    parts = components(config, "pattern") if everywhere else _patterns(evaluator, heads)
    if everywhere:  # of an encoder-decoder, only the kinds of attention that join these positions
        parts = [part for part in parts if reached[part.site.stack].touched.any()] or parts
    (whole,) = bind(evaluator.backend, evaluator.batch, [Edit(list(map(str, parts)), cut, queries)], evaluator.extended)
    path = f"from {_spoken(queries)} to {_spoken(cut.key_positions)}"
    warnings = _check_reach(evaluator, {part.site.stack: reached[part.site.stack] for part in parts}, path)

    groups, rows = _windows(config, parts, window) if heads is None else _single_heads(parts)
    trials = [[whole.only(group)] for group in groups]
    measured = swept(evaluator, Trials(trials), None, by_token, "Knocking out")
    clean = measured.clean
    edited = measured.edited
    counted = torch.stack([reached[group[0].site.stack].touched for group in groups])
    effects = evaluator.drops(rows, clean, edited, counted=counted)
    summary = evaluator.summary(clean, queries=queries, keys=cut.key_positions, window=window)
    table = effects.means().assign(edited=effects.mean_of(edited))
    view = KnockoutView(
        label=f"drop in {evaluator.metric.name}",
        tokens=token_table(evaluator),
        panels=() if heads is None else head_panels(evaluator, table),
        path=path,
        sign=evaluator.metric.sign,
    )
    warnings = [*evaluator.warnings(clean), *whole.warnings, *warnings]
    tables = token_drops(evaluator, effects, measured.tokens)
    return with_texts(Scores("Knockout", table, effects, view, summary, warnings, tables), evaluator, measured)


def _windows(config: Config, parts: list[Component], size: int) -> tuple[list[list[Component]], pd.DataFrame]:
    """The heads of the layers around each layer, and a row that names them."""
    windows = {site: around(config, site, size) for site in dict.fromkeys(part.site for part in parts)}
    groups = [[part for part in parts if part.site in near] for near in windows.values()]
    rows = pd.DataFrame({"component": [str(Component(site.at("attn_out"))) for site in windows]})
    rows["layers"] = [layers_label(near) for near in windows.values()]
    return groups, rows


def _single_heads(parts: list[Component]) -> tuple[list[list[Component]], pd.DataFrame]:
    names = [str(Component(part.site.at("z"), part.head)) for part in parts]
    return [[part] for part in parts], pd.DataFrame({"component": names})


def _patterns(evaluator: Evaluator, heads: Names | None) -> list[Component]:
    """A layer, as this analysis names it, stands for each of its heads."""
    named = evaluator.select(heads, "z", "pattern", "attn_out")
    found = []
    for part in named:
        count = evaluator.config.attention(part.site.layer).n_heads
        chosen = range(count) if part.head is None else [part.head]
        found += [Component(part.site.at("pattern"), head) for head in chosen]
    return list(dict.fromkeys(found))


def _check_reach(evaluator: Evaluator, cuts: dict[Stack, Cut], path: str) -> list[str]:
    for stack, cut in cuts.items():
        if not cut.touched.any():
            raise InputError(
                f"no {stack + ' ' if stack else ''}attention runs {path}, so there is nothing to cut. It runs from "
                "the token that reads to the token that is read, which in a causal model is never the later one"
            )
    blinded = torch.stack([cut.blinded for cut in cuts.values()]).any(0)
    if not blinded.any():
        return []
    return [
        f"In {evaluator.batch.described.named(blinded)} a token loses every key that it can see, so its heads write "
        "nothing. Leave it one, such as a BOS."
    ]


def _spoken(indices: Indices) -> str:
    labels = [position_label(index, indices) for index in indices or ()]
    return listed(_spoken_position(label) for label in labels or ["all"])


def _spoken_position(label: int | str) -> str:
    if label == -1:
        return "last"
    return f"position {label}" if isinstance(label, int) else label
