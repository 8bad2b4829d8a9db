"""Activation and path patching: move activations between a clean and a corrupt run."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, cast

from analyses.cli import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.patch().parse_args()

import pandas as pd

from analyses.cli import command
from analyses.cli.opened import OpenedModel
from analyses.evaluator import Evaluator, mark_screened
from interp.backends.backend import Choice
from interp.data.batch import Batch
from interp.edits.edit import Edit
from interp.edits.operations import Resample
from interp.edits.positions import Indices, Positions, as_indices, located, prompt_ends
from interp.errors import InputError, option, require_choice
from interp.measure.bind import bind
from interp.measure.metrics import MetricSpec
from interp.measure.screening import screened_sweep
from interp.models.lens import Model
from interp.models.sites import Component, Kind, Names, split_names
from interp.report.maps import component_maps, position_maps
from interp.report.scores import Scores, by_size
from interp.report.views import Table
from interp.report.words import listed, number, percent

__all__ = ["main", "patch"]

_KINDS = {site: cast(Kind, "z" if site == "head" else site) for site in options.SITES}
_UNEVEN = (
    "The examples differ in length, so some positions are missing from the shorter ones, which count as zero effect "
    "there. The column `examples` says how many have each position."
)


def patch(
    model: Model,
    data: Batch,
    *,
    site: str = "head",
    components: Names | None = None,
    by_position: bool = False,
    positions: Positions = None,
    direction: Literal["denoise", "noise"] = "denoise",
    to: Names | None = None,
    metric: MetricSpec = None,
    seed: int = 0,
    executor: Choice = "auto",
    screen: int | None = None,
) -> Scores:
    """The share of the gap between the clean and the corrupt run that each component carries.

    `denoise` puts a clean activation into the corrupt run, and asks whether it is enough; `noise` does the reverse,
    and asks whether it is needed. `site` is `head`, `q`, `k`, `v`, `pattern`, `attn_out`, `mlp_out`, `resid_pre`,
    `resid_mid` or `resid_post`; or name `components`. With `to`, such as `"L9H9.q"` or `"logits"`, only what
    reaches those inputs without passing through another head is patched. `screen` is as in `ablate`.
    """
    require_choice("site", site, _KINDS)
    require_choice("direction", direction, ("denoise", "noise"))
    evaluator, places = Evaluator.of(model, data, metric, executor, seed), as_indices(positions)
    data, corrupt, named = evaluator.batch, evaluator.batch.corrupted(), components is not None
    if not (parts := evaluator.select(components, *(_KINDS.values() if named else [_KINDS[site]]))):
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
    edits = [whole.only([part]) for part in parts]
    if by_position:
        edits = [replace(e, positions=(at,)) for e in edits for at in axes[e.components[0].site.on_source].index]
    measured = screened_sweep(
        evaluator.backend,
        data,
        [[edit] for edit in edits],
        [evaluator.metric],
        screen,
        corrupt=corrupt,
        edit_corrupt=denoise,
        to=receivers,
        check=evaluator.check_gap,
        title="Patching",
    )
    clean, spoilt, patched = measured.clean[0], measured.corrupt[0], measured.edited[0]
    doubts = [*evaluator.check_gap(clean, spoilt), *whole.warnings]
    moved = patched - spoilt if denoise else clean - patched
    table = evaluator.shares(moved, clean - spoilt)
    table.insert(0, "component", [str(edit.components[0]) for edit in edits])
    if by_position:
        table["position"] = [edit.positions[0] for edit in edits if edit.positions]
        counts = [
            axes[e.components[0].site.on_source].examples[at] for e, at in zip(edits, table.position, strict=True)
        ]
        if min(counts) < len(data):
            table["examples"] = counts
            doubts += [_UNEVEN] if places is None else []
    table["patched"] = patched.mean(1).numpy()
    doubts += mark_screened(table, measured)
    target = None if receivers is None else [str(part) for part in receivers] or ["logits"]
    chosen = {
        "site": None if named else site,
        "direction": direction,
        "by_position": by_position,
        "positions": places,
        "to": target,
        "screen": screen,
    }
    summary = evaluator.summary(clean, corrupt=float(spoilt.mean()), **chosen)

    title, label = "Patching" if to is None else "Path patching", f"share {'restored' if denoise else 'destroyed'}"
    maps = position_maps(title, table, label, axes) if by_position else component_maps(title, table, label)
    caption = f"An effect of 1 is the whole gap in {evaluator.metric.name} between clean and corrupt prompts."
    views = [*maps, Table("Effects", by_size(table), caption), evaluator.token_table()]
    finding = _finding(table, summary["baseline"], summary["corrupt"], evaluator.metric.name, denoise, target)
    profile = evaluator.profile(table, label, moved / (clean - spoilt).mean())
    return Scores(title, finding, views, [*evaluator.warnings(clean), *doubts], summary, {}, table, profile=profile)


def _senders(parts: list[Component], receivers: Sequence[Component], named: bool) -> list[Component]:
    """Those with a path to a receiver that passes through no other head."""

    def reaches(sender: Component) -> bool:
        return any(sender.site.feeds(r.site) for r in receivers) if receivers else sender.site.stack != "enc"

    if any(part.site.kind not in ("z", "mlp_out") for part in parts):
        raise InputError("a path starts at a head or an MLP: use the site head or mlp_out")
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
    places = located(feed, on_source, indices)
    row = int((places >= 0).sum(1).argmax())
    labels = [evaluator.batch.codec.label(int(tokens[row, at])) if at >= 0 else "" for at in places[row].tolist()]
    axis = pd.DataFrame({"token": labels, "examples": (places >= 0).sum(0), "row": row + 1}, list(indices))
    return axis[axis.examples > 0]


def _finding(
    table: pd.DataFrame, clean: float, corrupt: float, metric: str, denoise: bool, target: list[str] | None
) -> str:
    def named(row: pd.Series) -> str:
        return f"{row.component}{f' at position {row.position}' if 'position' in row else ''} ({percent(row.effect)})"

    ranked = table.sort_values("effect", ascending=False, kind="stable")
    path = f" along the direct path to {listed(target)}" if target else ""
    leaders = listed(named(row) for _, row in ranked.head(4).iterrows())
    sentence = (
        f"Of the gap in {metric} between clean ({number(clean)}) and corrupt prompts ({number(corrupt)}), the most is "
        f"{'restored' if denoise else 'destroyed'}{path} by {leaders}."
    )
    return sentence + (f" {named(ranked.iloc[-1])} works against it." if ranked.effect.iloc[-1] < -0.05 else "")


def _command(opened: OpenedModel, given: Namespace) -> dict[str, Scores]:
    chosen = {name: getattr(given, name) for name in ("site", "components", "by_position", "direction", "to", "screen")}
    return {
        "scores": patch(
            opened.model,
            opened.data(pairs=True),
            positions=command.positions(given),
            **chosen,
            **command.shared(given),
        )
    }


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("patch", argv)


if __name__ == "__main__":
    sys.exit(main())
