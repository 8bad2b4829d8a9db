"""Activation and path patching: move activations between a clean and a corrupt run."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, cast

import pandas as pd

from analyses import options
from analyses.estimates import Screening
from analyses.evaluator import Evaluator
from analyses.evidence import head_panels, token_table
from analyses.neuron_evidence import neuron_tables
from analyses.neurons import layers_to_rank, rank_neurons
from analyses.views.patch import PatchingView
from interp.data.batch import Batch
from interp.edits.edit import Edit
from interp.edits.operations import Resample
from interp.edits.positions import Indices, as_indices, located, position_label, present, prompt_ends
from interp.errors import InputError, option, require_choice
from interp.flags import Flag
from interp.measure.bind import bind
from interp.measure.screening import screened_sweep
from interp.models.lens import Model
from interp.models.sites import Component, Kind, Names, split_names
from interp.report.scores import Scores
from interp.report.words import listed

__all__ = ["main", "patch"]

SITES = ("head", "q", "k", "v", "pattern", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post")
_KINDS = {site: cast(Kind, "z" if site == "head" else site) for site in SITES}
_UNEVEN = (
    "The examples differ in length, so some positions are missing from the shorter ones, which count as zero effect "
    "there. The column `examples` says how many have each position. To line the examples up, name positions."
)


@options.documented
def patch(
    model: Model,
    data: Batch,
    *,
    site: Annotated[str, Flag("the kind of activation to patch", choices=SITES)] = "head",
    components: Annotated[
        Names | None, Flag("neurons, or only these, such as L9H6,L3.mlp,L11N2187, in place of --site", metavar="NAMES")
    ] = None,
    by_position: Annotated[bool, Flag("patch one position at a time")] = False,
    positions: options.Positions = None,
    direction: Annotated[
        Literal["denoise", "noise"], Flag("denoise puts clean activations into the corrupt run; noise, the reverse")
    ] = "denoise",
    to: Annotated[
        Names | None,
        Flag("path patching: only what reaches these inputs, such as L9H9.q,L9H6.q, or logits", metavar="NAMES"),
    ] = None,
    metric: options.Metric = None,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
    screen: options.Screen = None,
) -> Scores:
    """Patch activations between clean and corrupt prompts, to find what carries the difference between them.

    Args:
        data: Examples with corrupt prompts.
        site: What to patch in each layer: `"head"`, `"q"`, `"k"`, `"v"`, `"pattern"`, `"attn_out"`, `"mlp_out"`,
            `"resid_pre"`, `"resid_mid"` or `"resid_post"`.
        components: Names to patch in place of a site, or `"neurons"` to rank neurons and measure the top 100.
        by_position: Patch each position by itself.
        direction: `"denoise"` puts a clean activation into the corrupt run, and asks whether it is enough. `"noise"`
            does the reverse, and asks whether it is needed.
        to: For path patching, inputs such as `"L9H9.q"` or `"logits"`. Only what reaches them without passing through
            another head is patched.

    Returns:
        `Scores` whose effects are shares of the gap in the metric between clean and corrupt prompts.
    """
    require_choice("site", site, _KINDS)
    require_choice("direction", direction, ("denoise", "noise"))
    evaluator, places = Evaluator.of(model, data, metric, executor, seed), as_indices(positions)
    data, corrupt, named = evaluator.batch, evaluator.batch.corrupted(), components is not None
    names = None if components is None else split_names(components)
    if (layers := layers_to_rank(evaluator, names, places)) and (by_position or to is not None):
        raise InputError(
            f"neurons are ranked by their whole effect, without {option('by_position')} or {option('to', 'NAMES')}; "
            "rank them first, and then name the top ones"
        )
    if not (parts := layers or evaluator.select(names, *((*_KINDS.values(), "neurons") if named else [_KINDS[site]]))):
        raise InputError(f"this model has no {site}: it has no MLPs, or runs them beside attention")
    if odd := [part for part in parts if site != "head" and part.site.kind != _KINDS[site]]:
        raise InputError(
            f"{odd[0]} is not at {option('site', site)}; a component's name says its site, as in "
            f"{next(iter(evaluator.select(None, _KINDS[site])), 'L0H0.q')}, so name the components alone"
        )
    receivers = None if to is None else () if _is_logits(to) else tuple(evaluator.select(to, "q", "k", "v"))
    parts = parts if receivers is None else _senders(parts, receivers, named)
    parts, denoise = parts if named else evaluator.reaching(parts, places), direction == "denoise"
    source = data if denoise else corrupt
    (whole,) = bind(evaluator.backend, data, [Edit(list(map(str, parts)), Resample(source), places)])
    whole = replace(whole, operation=Resample(source))  # the sweep knows the run by its very batch
    axes = {side: _axis(evaluator, side, places) for side in {p.site.on_source for p in parts}} if by_position else {}
    ranking, edited = rank_neurons(evaluator, corrupt if denoise else data, whole, screen) if layers else (None, parts)
    edits = [whole.only([part]) for part in edited]
    if by_position:
        edits = [replace(e, positions=(at,)) for e in edits for at in axes[e.components[0].site.on_source]["index"]]
    measured = screened_sweep(
        evaluator.backend,
        data,
        [[edit] for edit in edits],
        ranking.metrics if ranking else [evaluator.metric],
        None if ranking else screen,
        corrupt=corrupt,
        edit_corrupt=denoise,
        to=receivers,
        check=evaluator.check_gap,
        title="Patching",
    )
    clean, corrupted, patched = measured.clean[0], measured.corrupt[0], measured.edited[0]
    doubts = [*evaluator.check_gap(clean, corrupted), *whole.warnings]
    moved = patched - corrupted if denoise else clean - patched
    rows, counts = pd.DataFrame({"component": [str(edit.components[0]) for edit in edits]}), [len(data)]
    if by_position:
        rows["position"] = [position_label(edit.positions[0], places) for edit in edits if edit.positions]
        sides = [axes[edit.components[0].site.on_source] for edit in edits]
        counts = [axis.examples[at] for axis, at in zip(sides, rows.position, strict=True)]
    start, end = (measured.corrupt, measured.clean)[:: 1 if denoise else -1]
    screening = Screening.of(rows, measured, start[0], float(1 / (end - start)[0].mean()))
    doubts += screening.warnings
    effects = evaluator.effects(rows, moved, gaps=clean - corrupted)
    table = effects.means()
    if min(counts) < len(data):
        table["examples"] = counts
        doubts += [_UNEVEN] if places is None else []
    table["patched"] = patched.mean(1).numpy()
    target = None if receivers is None else [str(part) for part in receivers] or ["logits"]
    chosen = {
        "site": None if named else site,
        "direction": direction,
        "by_position": by_position,
        "positions": places,
        "to": target,
        "screen": screen,
    }
    summary = evaluator.summary(clean, corrupt=float(corrupted.mean()), **chosen, **screening.summary)
    tables = screening.tables
    if ranking:
        changes = (measured.edited[-1] - start[-1]).mean(1)
        tables["estimates"] = ranking.table(changes, float(1 / (end - start)[-1].mean()))
        summary |= ranking.summary(tables["estimates"])
        doubts += ranking.warnings(tables["estimates"])
    tables |= neuron_tables(evaluator, table, places)
    view = PatchingView(
        label=f"share {'restored' if denoise else 'destroyed'}",
        tokens=token_table(evaluator),
        panels=head_panels(evaluator, table),
        axes=axes,
    )
    title = "Patching" if to is None else "Path patching"
    return Scores(title, table, effects, view, summary, [*evaluator.warnings(clean), *doubts], tables)


def _senders(parts: list[Component], receivers: Sequence[Component], named: bool) -> list[Component]:
    """Those with a path to a receiver that passes through no other head."""

    def reaches(sender: Component) -> bool:
        return any(sender.site.feeds(r.site) for r in receivers) if receivers else sender.site.stack != "enc"

    if any(part.site.kind not in ("z", "mlp_out", "neurons") for part in parts):
        raise InputError("a path starts at a head, an MLP or a neuron: use the site head or mlp_out")
    senders, target = [part for part in parts if reaches(part)], listed(receivers or ["the logits"])
    if not senders or (named and len(senders) < len(parts)):
        lost = listed(part for part in parts if part not in senders) if named else "any component of this kind"
        raise InputError(f"no direct path leads from {lost} to {target}")
    return senders


def _is_logits(to: Names) -> bool:
    return [name.lower() for name in split_names(to)] == ["logits"]


def _axis(evaluator: Evaluator, on_source: bool, chosen: Indices) -> pd.DataFrame:
    """By position: how many `examples` have it, and its `token` in one `row`, the first that has the most of them.

    Prompts of several lengths are lined up at their ends.
    """
    feed = evaluator.batch.feed(evaluator.config)
    tokens, ends = feed.side(on_source), prompt_ends(feed, on_source)
    indices = chosen or tuple(range(tokens.shape[1]) if len(ends.unique()) == 1 else range(-int(ends.max()), 0))
    (places, slot), has = located(feed, on_source, indices), present(feed, [on_source], indices)
    row = int(has.sum(1).argmax())
    own = [places[row, slot == number].tolist() for number in range(len(indices))]
    texts = evaluator.batch.labels(tokens[row])
    labels = ["".join(texts[at] for at in each if at >= 0) for each in own]
    number = int(evaluator.batch.described.row_numbers[row])
    axis = pd.DataFrame(
        {"token": labels, "examples": has.sum(0), "row": number, "index": pd.Series(indices, dtype=object)}
    )
    axis.index = pd.Index([position_label(index, indices) for index in indices])
    return axis[axis.examples > 0]


def main(argv: Sequence[str] | None = None) -> int:
    from analyses.cli.command import run  # which imports every technique

    return run("patch", argv)


if __name__ == "__main__":
    sys.exit(main())
