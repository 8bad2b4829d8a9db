"""Attention patterns: one head's as a heat map, and as many as a budget allows."""

import re
from collections.abc import Sequence
from dataclasses import replace

from interp.report import figures
from interp.report.views import Attention, HeatMap, Panel

NAMED_ALLOWANCE = 2
"""The heads that a finding names may take this many times a budget of attention weights."""


def pattern_map(panel: Panel, head: str) -> HeatMap:
    return figures.heatmap(
        f"Attention of {head}",
        panel.pattern[list(panel.heads).index(head)],
        x=figures.token_labels(panel.keys),
        y=figures.token_labels(panel.queries),
        x_title="key (attended to)",
        y_title="query",
        value_title=f"attention of {head}",
        limit=1,
        signed=False,
    )


def first_map(view: Attention) -> HeatMap:
    """The pattern that the view opens on."""
    panel = next((panel for panel in view.panels if view.first in panel.heads), view.panels[0])
    return pattern_map(panel, view.first if view.first in panel.heads else panel.heads[0])


def heads_named(finding: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?:(?:enc|dec|cross)\.)?L\d+H\d+", finding)))


def within_budget(view: Attention, budget: int, named: Sequence[str], ranked: Sequence[str]) -> Attention:
    """Later examples are left out before any head of the first is. Heads that are `named` go last of all."""
    examples = list(dict.fromkeys(panel.example for panel in view.panels))
    order = {head: place for place, head in enumerate(dict.fromkeys([view.first, *named, *ranked]))}

    def priority(pattern: tuple[Panel, str]) -> tuple[int, int]:
        panel, head = pattern
        return examples.index(panel.example), order.get(head, len(order))

    every = sorted(((panel, head) for panel in view.panels for head in panel.heads), key=priority)
    kept: dict[Panel, list[str]] = {}
    weights = 0
    for panel, head in every:
        weights += panel.pattern[0].size
        is_named = head in named and panel.example == examples[0]
        if kept and weights > budget * (NAMED_ALLOWANCE if is_named else 1):
            panels = [_with_heads(panel, kept[panel]) for panel in view.panels if panel in kept]
            note = "To keep the notebook small, some patterns are left out; a saved report has them."
            return replace(view, panels=panels, caption=f"{view.caption} {note}".strip())
        kept.setdefault(panel, []).append(head)
    return view


def _with_heads(panel: Panel, heads: Sequence[str]) -> Panel:
    places = [place for place, head in enumerate(panel.heads) if head in heads]
    return replace(panel, heads=[panel.heads[place] for place in places], pattern=panel.pattern[places])
