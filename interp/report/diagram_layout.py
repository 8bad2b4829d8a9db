"""Where a circuit's nodes and edges go, and how they look. The page and the plotly figure both draw from this.

Each layer is a row. A node's edges leave it together, in a lane that has a place of its own in every row that it
passes, and turn only between rows. So no edge runs behind a node, and no two lanes cross.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # loads a submodule on first use

from interp.report.views import Diagram
from interp.report.words import counted

Link = Mapping[str, Any]

NODE_HEIGHT = 18
EDGES_AT_FIRST = 250
"""How many are drawn, unless the reader asks for more."""
HELPS = "#0072b2"
OPPOSES = "#d55e00"
PALE = {HELPS: "#8cc0dc", OPPOSES: "#ecb68c"}
THINNEST = 0.7
THICKEST = 5.0
_LANE = 8
_CHARACTER = 6.6
_LEAST_WIDTH = 520
_SMOOTHINGS = 30


@dataclass(frozen=True)
class Layout:
    """In pixels, from the top left."""

    width: float
    height: float
    node_width: float
    rows: list[float]
    """The height of each row's middle, from the embeddings up."""
    nodes: dict[str, tuple[int, list[float]]]
    """Each node's row, and its place across: in that row, and then that of its lane in each later one."""

    def centre(self, node: str) -> tuple[float, float]:
        row, places = self.nodes[node]
        return places[0], self.rows[row]

    def route(self, link: Link) -> list[tuple[float, float]]:
        """Points from the sender's top to the receiver's bottom. Each two are the ends of a turn between two rows."""
        first, places = self.nodes[link["from"]]
        last, (end, *_) = self.nodes[link["to"]]
        across = [*places[: last - first], end + port(link) * self.node_width]
        points = []
        for index, row in enumerate(range(first, last)):
            points.append((across[index], self.rows[row] - NODE_HEIGHT / 2))
            points.append((across[index + 1], self.rows[row + 1] + NODE_HEIGHT / 2))
        return points


def port(link: Link) -> float:
    """Where the edge enters, as a share of the node's width from its middle."""
    return {".q": -0.3, ".v": 0.3}.get(link["name"][-2:], 0.0)


def layout(layers: Sequence[Sequence[str]], links: Sequence[Link]) -> Layout:
    used = {"logits", *(link[end] for link in links for end in ("from", "to"))}
    rows = [names for layer in layers if (names := [name for name in layer if name in used])]
    node_width = 10 + _CHARACTER * max(map(len, used))
    places = _places(rows, links, node_width)
    every = [place for row in places for place in row.values()]
    width = max(_LEAST_WIDTH, max(every) - min(every) + node_width + 16)
    shift = (width - max(every) - min(every)) / 2
    gap = 46 if len(rows) > 12 else 72
    heights = [NODE_HEIGHT + gap * (len(rows) - 1 - row) for row in range(len(rows))]
    nodes = {
        name: (row, [round(each[name] + shift, 1) for each in places if name in each])
        for row, names in enumerate(rows)
        for name in names
    }
    return Layout(round(width), heights[0] + NODE_HEIGHT, node_width, list(map(float, heights)), nodes)


def _places(rows: Sequence[Sequence[str]], links: Sequence[Link], node_width: float) -> list[dict[str, float]]:
    """For each row, its nodes and the lanes that pass it, from left to right."""
    row_of = {name: row for row, names in enumerate(rows) for name in names}
    lane_ends = dict(row_of)
    sources = defaultdict(list)
    for link in links:
        lane_ends[link["from"]] = max(lane_ends[link["from"]], row_of[link["to"]] - 1)
        sources[link["to"]].append(link["from"])

    def spaced(row: int, wanted: Mapping[str, float]) -> dict[str, float]:
        """As near as may be to the wanted places, in their order, with no overlap."""
        widths = np.array([node_width + _LANE if row_of[name] == row else _LANE for name in wanted])
        packed = widths.cumsum() - widths / 2
        slack = scipy.optimize.isotonic_regression(np.array(list(wanted.values())) - packed).x
        return dict(zip(wanted, (packed + slack).tolist(), strict=True))

    places: list[dict[str, float]] = []
    for row, names in enumerate(rows):
        below = places[-1] if places else {}
        wanted = {name: place for name, place in below.items() if lane_ends[name] >= row}
        wanted |= {name: _mean([below[source] for source in sources[name]]) for name in names}
        places.append(spaced(row, dict(sorted(wanted.items(), key=lambda item: item[1]))))

    neighbours: dict[tuple[int, str], list[tuple[int, str]]] = defaultdict(list)
    turns = [((row, name), (row + 1, name)) for name in row_of for row in range(row_of[name], lane_ends[name])]
    branches = [((row_of[name] - 1, source), (row_of[name], name)) for name in row_of for source in set(sources[name])]
    for lower, upper in 3 * turns + sorted(branches):  # a straight lane counts for more than a short branch
        neighbours[lower].append(upper)
        neighbours[upper].append(lower)
    for _ in range(_SMOOTHINGS):
        for row, own in enumerate(places):
            wanted = {name: _mean([places[at][other] for at, other in neighbours[row, name]]) for name in own}
            places[row] = spaced(row, wanted)
    return places


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0


@dataclass(frozen=True)
class Style:
    """What the lines of one size of circuit show."""

    heading: str
    measure: str
    """The field of a link that sets its width and colour."""
    largest: float
    key: list[dict[str, Any]]
    """Each entry's `text`, and its line's `colour`, `width` and whether it is `dashed`."""
    note: str

    def line(self, link: Link) -> dict[str, Any]:
        effect = link.get(self.measure) or 0.0
        width = THINNEST + (THICKEST - THINNEST) * (abs(effect) / (self.largest or 1)) ** 0.5
        return _line(OPPOSES if effect < 0 else HELPS, round(width, 1), dashed=link.get("stable") is False)


def style(view: Diagram, index: int) -> Style:
    """The chosen circuit shows what removing each edge cost. Other sizes have only estimates."""
    step = view.steps[index]
    links = [view.links[edge] for edge in step["links"]]
    is_measured = index == view.chosen and any(link.get("removed") is not None for link in links)
    measure = "removed" if is_measured else "effect"
    largest = max((abs(link.get(measure) or 0.0) for link in links), default=0.0)
    heading = f"{counted(step['count'], 'edge')}, faithfulness {step['faithfulness']:.3f}"
    if step.get("kl_faithfulness") is not None:
        heading += f" ({step['kl_faithfulness']:.3f} in KL)"

    key = []
    note = "Edges enter a head at its left as queries, in the middle as keys, and at its right as values."
    if largest:
        what = "faithfulness lost without the edge" if is_measured else "estimated share of the gap"
        key.append({"text": "helps the answer", **_line(HELPS, 2.5)})
        key.append({"text": "works against it", **_line(OPPOSES, 2.5)})
        note = f"Width: {what}, up to {largest:.2g}.\n{note}"
    if any(link.get("stable") is False for link in links):
        key.append({"text": "not in the stable core", **_line(HELPS, 2.0, dashed=True)})
    return Style(heading, measure, largest, key, note)


def _line(colour: str, width: float, *, dashed: bool = False) -> dict[str, Any]:
    return {"colour": PALE[colour] if dashed else colour, "width": width, "dashed": dashed}


def page_data(view: Diagram) -> dict[str, Any]:
    """What the page's script needs to draw each size."""
    steps = []
    for index, step in enumerate(view.steps):
        links = [view.links[edge] for edge in step["links"]]
        looks = style(view, index)
        lines = [list(looks.line(link).values()) for link in links]
        words = {"heading": looks.heading, "measure": looks.measure, "key": looks.key, "note": looks.note}
        steps.append({**step, **words, "lines": lines, "layout": vars(layout(view.layers, links))})
    ports = {edge: {**link, "port": port(link)} for edge, link in view.links.items()}
    return {"links": ports, "steps": steps, "chosen": view.chosen, "nodeHeight": NODE_HEIGHT, "most": EDGES_AT_FIRST}
