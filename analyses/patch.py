"""Activation and path patching: move activations between a clean and a corrupt run."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Literal, cast

from analyses import options

if __name__ == "__main__":  # --help and usage mistakes are answered before the slow imports
    options.patch().parse_args()

import pandas as pd

from analyses import command
from analyses.ablation import Positions, as_positions
from analyses.setting import Setting, mark_rough
from analyses.subject import Subject
from interp.data import Batch, Feed, lengths
from interp.edits import Edit
from interp.errors import InputError, require_choice
from interp.executor import Choice
from interp.lens import Model
from interp.metrics import MetricSpec
from interp.report.maps import component_maps, position_maps
from interp.report.views import Table
from interp.report.words import listed, number, percent
from interp.scores import Scores, by_size
from interp.screening import screened_sweep
from interp.sites import Component, Kind, Names

__all__ = ["main", "patch"]

_KINDS = {site: cast(Kind, "z" if site == "head" else site) for site in options.SITES}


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
    setting, places = Setting.of(model, data, metric, executor, seed), as_positions(positions)
    corrupt, named = data.corrupted(), components is not None
    if not (parts := setting.select(components, *(_KINDS.values() if named else [_KINDS[site]]))):
        raise InputError(f"this model has no {site}: it has no MLPs, or runs them beside attention")
    receivers = None if to is None else () if to == "logits" else tuple(setting.select(to, "q", "k", "v"))
    parts = setting.reaching(parts if receivers is None else _senders(parts, receivers, named), places, named=named)
    labels = _position_labels(setting, places) if by_position else {}
    edits = [Edit((part,), "other", places, receivers) for part in parts]
    if by_position:
        edits = [
            Edit((part,), "other", (at,), receivers)
            for part in parts
            for side, at in labels
            if side == part.site.on_source
        ]
    denoise = direction == "denoise"
    measured = screened_sweep(
        setting.executor, data, edits, [setting.metric], screen, other=corrupt, into_other=denoise, title="Patching"
    )
    clean, spoilt, patched = measured.clean[0], measured.other[0], measured.edited[0]
    doubts = setting.check_gap(clean, spoilt)
    moved = patched - spoilt if denoise else clean - patched
    table = setting.shares(moved, clean - spoilt)
    table.insert(0, "component", [str(edit.components[0]) for edit in edits])
    if by_position:
        table["position"] = [edit.positions[0] for edit in edits if edit.positions]
    table["patched"] = patched.mean(1).numpy()
    doubts += mark_rough(table, measured)
    target = None if receivers is None else [str(part) for part in receivers] or ["logits"]
    chosen = {
        "site": None if named else site,
        "direction": direction,
        "by_position": by_position,
        "positions": places,
        "to": target,
        "screen": screen,
    }
    summary = setting.summary(clean, corrupt=float(spoilt.mean()), **chosen)

    title, label = "Patching" if to is None else "Path patching", f"share {'restored' if denoise else 'destroyed'}"
    maps = position_maps(title, table, label, labels) if by_position else component_maps(title, table, label)
    caption = (
        f"An effect of 1 is the whole gap in {setting.metric.name} between clean and corrupt prompts, and 0 none of it."
    )
    views = [*maps, Table("Effects", by_size(table), caption), setting.token_table()]
    finding = _finding(table, summary["baseline"], summary["corrupt"], setting.metric.name, denoise, target)
    profile = setting.profile(table, label, moved / (clean - spoilt).mean())
    return Scores(title, finding, views, [*setting.warnings(clean), *doubts], summary, {}, table, profile=profile)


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


def _position_labels(setting: Setting, chosen: Sequence[int] | None) -> dict[tuple[bool, int], str]:
    """Each side's positions, with the first example's tokens. Prompts of several lengths are lined up at their ends."""
    feed, labels = Feed.of(setting.batch, setting.config), {}
    for side in (True, False) if setting.config.has_encoder else (False,):
        sizes = lengths(feed.side(side)) if side else feed.prompt_lengths
        every = range(feed.side(side).shape[1]) if len(sizes.unique()) == 1 else range(-int(sizes.max()), 0)
        for position in every if chosen is None else dict.fromkeys(chosen):
            if len(tokens := feed.side(side)[feed.mask(side, [position])]):
                labels[side, position] = setting.batch.codec.label(int(tokens[0]))
    return labels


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


def _command(subject: Subject, given: Namespace) -> dict[str, Scores]:
    chosen = {name: getattr(given, name) for name in ("site", "components", "by_position", "direction", "to", "screen")}
    return {
        "scores": patch(
            subject.model,
            subject.data(pairs=True),
            positions=command.positions(given),
            **chosen,
            **command.shared(given),
        )
    }


def main(argv: Sequence[str] | None = None) -> int:
    return command.run("patch", argv)


if __name__ == "__main__":
    sys.exit(main())
