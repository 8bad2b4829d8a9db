"""Attention knockout: stop some positions from reading others, and measure what the model loses."""

import sys
from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor

from analyses import options
from analyses.evaluator import Evaluator
from analyses.evidence import head_panels, token_table
from analyses.views.knockout import KnockoutView
from analyses.windows import around, layers_label
from interp.data.batch import Batch
from interp.edits.edit import Edit
from interp.edits.operations import Knockout
from interp.edits.positions import Indices, Positions, as_indices, position_label, slots
from interp.errors import InputError, option, whole_number
from interp.flags import Flag, at_least
from interp.measure.bind import bind
from interp.measure.sweep import sweep
from interp.models.lens import Model
from interp.models.sites import Component, Names, Site, Stack, components, sites
from interp.models.tokens import lengths
from interp.report.scores import Scores
from interp.report.words import listed

__all__ = ["knockout", "main"]


@options.documented
def knockout(
    model: Model,
    data: Batch,
    *,
    queries: Annotated[
        Positions, Flag("the positions that may no longer attend", "--from", metavar="POSITION", nargs="+")
    ] = "last",
    keys: Annotated[
        Positions, Flag("the positions that they may no longer attend to", "--to", metavar="POSITION", nargs="+")
    ] = "subject",
    window: Annotated[int, Flag("cut in this many layers around each", metavar="N", type=at_least(1))] = 1,
    heads: Annotated[
        Names | None, Flag("in place of layers, cut in each of these heads alone: all, or names", metavar="NAMES")
    ] = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Stop some tokens from attending to others, and measure what the metric loses. The pattern is renormalised.

    Args:
        queries: The positions that may no longer attend. `None` means all.
        keys: The positions that they may not attend to.
        window: How many neighbouring layers are cut together.
        heads: `"all"`, or names, to cut one head at a time in place of whole layers.

    Returns:
        `Scores` whose effect is the baseline less the edited value. The row `L8.attn` is the cut around layer 8.
    """
    evaluator, window = Evaluator.of(model, data, metric, executor, seed), whole_number("window", window, 1)
    config, cut, queries = evaluator.config, Knockout(keys), as_indices(queries, "queries")
    if heads is not None and window > 1:
        raise InputError(f"a head is cut in its own layer; give {option('heads', 'NAMES')} or a window, not both")
    reached = {site.stack: _reached(evaluator, site, queries, cut.key_positions) for site in sites(config, "pattern")}
    everywhere = heads is None or (isinstance(heads, str) and heads.lower() == "all")
    parts = components(config, "pattern") if everywhere else _patterns(evaluator, heads)
    if everywhere:  # of an encoder-decoder, only the kinds of attention that join these positions
        parts = [part for part in parts if reached[part.site.stack][0].any()] or parts
    (whole,) = bind(evaluator.backend, evaluator.batch, [Edit(list(map(str, parts)), cut, queries)])
    path = f"from {_spoken(queries)} to {_spoken(cut.key_positions)}"
    doubts = _check_reach(evaluator, {part.site.stack: reached[part.site.stack] for part in parts}, path, queries)

    if heads is None:
        windows = {site: around(config, site, window) for site in dict.fromkeys(part.site for part in parts)}
        groups = [[part for part in parts if part.site in near] for near in windows.values()]
        rows = pd.DataFrame({"component": [str(Component(site.at("attn_out"))) for site in windows]})
        rows["layers"] = list(map(layers_label, windows.values()))
    else:
        groups = [[part] for part in parts]
        rows = pd.DataFrame({"component": [str(Component(part.site.at("z"), part.head)) for part in parts]})
    trials = [[whole.only(group)] for group in groups]
    measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric], title="Knocking out")
    clean, edited = measured.clean[0], measured.edited[0]
    effects = evaluator.drops(rows, clean, edited)
    summary = evaluator.summary(clean, queries=queries, keys=cut.key_positions, window=window)
    table = effects.means().assign(edited=edited.mean(1).numpy())
    view = KnockoutView(
        label=f"drop in {evaluator.metric.name}",
        tokens=token_table(evaluator),
        panels=() if heads is None else head_panels(evaluator, table),
        path=path,
        sign=evaluator.metric.sign,
    )
    return Scores("Knockout", table, effects, view, summary, [*evaluator.warnings(clean), *whole.warnings, *doubts])


def _patterns(evaluator: Evaluator, heads: Names | None) -> list[Component]:
    """A layer, as this analysis names it, stands for each of its heads."""
    named = evaluator.select(heads, "z", "pattern", "attn_out")
    every = range(evaluator.config.n_heads)
    found = [Component(p.site.at("pattern"), head) for p in named for head in (every if p.head is None else [p.head])]
    return list(dict.fromkeys(found))


def _reached(evaluator: Evaluator, site: Site, queries: Indices, keys: Indices) -> tuple[Tensor, Tensor]:
    """The examples in which some query loses a key that it could see, and those in which one loses them all."""
    feed = evaluator.batch.feed(evaluator.config)
    asking, cut = slots(feed, site.on_source, queries) >= 0, slots(feed, site.keys_on_source, keys) >= 0
    kept = feed.mask(site.keys_on_source) & ~cut
    causal = evaluator.config.causal and not site.keys_on_source
    loses, keeps = (marks.cummax(1).values if causal else marks.any(1, keepdim=True) for marks in (cut, kept))
    return (asking & loses).any(1), (asking & ~keeps).any(1)


def _check_reach(
    evaluator: Evaluator, reached: dict[Stack, tuple[Tensor, Tensor]], path: str, queries: Indices
) -> list[str]:
    for stack, (rows, _) in reached.items():
        if not rows.any():
            raise InputError(
                f"no {stack + ' ' if stack else ''}attention runs {path}, so there is nothing to cut. It runs from "
                "the token that reads to the token that is read, which in a causal model is never the later one"
            )
    touched, blinded = (torch.stack(each).any(0) for each in zip(*reached.values(), strict=True))
    found, named = [], evaluator.batch.described.named
    if not touched.all():
        found.append(
            f"In {named(~touched)} no attention runs {path}, so nothing is cut, and they count as zero effect. "
            "Leave them out to measure the rest."
        )
    if blinded.any():
        found.append(
            f"In {named(blinded)} a token loses every key that it can see, so its heads write nothing. Leave it "
            "one, such as a BOS."
        )
    if queries == (-1,) and (longer := lengths(evaluator.batch.answers) > 1).any():
        found.append(
            f"In {named(longer)} the answer has several tokens. The cut is at the prompt's last token, so those "
            "after the first are predicted from positions that can still attend."
        )
    return found


def _spoken(indices: Indices) -> str:
    labels = [position_label(index, indices) for index in indices or ()]
    return listed("last" if at == -1 else f"position {at}" if isinstance(at, int) else at for at in labels or ["all"])


def main(argv: Sequence[str] | None = None) -> int:
    from analyses.cli.command import run  # which imports every technique

    return run("knockout", argv)


if __name__ == "__main__":
    sys.exit(main())
