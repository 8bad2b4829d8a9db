import numpy as np
import pandas as pd
import pytest
import torch

from analyses.circuit.diagram import diagram
from interp import Config
from interp.models.graph import Graph
from interp.report import diagram_figure, diagram_layout
from interp.report.diagram_layout import NODE_HEIGHT

GRAPH = Graph(Config(11, 8, 16, 8, 8, 2, 8))


def random_diagram(count, seed=0):
    ranked = torch.randperm(len(GRAPH), generator=torch.Generator().manual_seed(seed))
    kept = GRAPH.connected_top(ranked, count)
    known = {
        "effect": dict(enumerate(np.linspace(-1, 1, len(GRAPH)))),
        "stable": dict.fromkeys(kept[::2].tolist(), False),
    }
    sizes = pd.DataFrame({"faithfulness": [0.912], "kl_faithfulness": [0.9]})
    return diagram(GRAPH, [kept], sizes, known=known), kept


@pytest.mark.parametrize("seed", range(2))
def test_no_edge_of_the_figure_passes_behind_a_node_and_no_nodes_overlap(seed):
    view, kept = random_diagram(400, seed)
    assert len(kept) > 100
    figure = diagram_figure.to_plotly(view)
    boxes = np.array([[box.x0, box.x1, box.y0, box.y1] for box in figure.layout.shapes])
    left, right, top, bottom = boxes.T[:, :, None]
    for trace in figure.data:
        x, y = ((np.array(values[1:]) + np.array(values[:-1])) / 2 for values in (trace.x, trace.y))
        assert not ((x > left - 2) & (x < right + 2) & (y > top + 0.1) & (y < bottom - 0.1)).any()
    assert ((left < right.T) & (right > left.T) & (abs(top - top.T) < NODE_HEIGHT)).sum() == len(boxes)
    words = [each.text for each in figure.layout.annotations]
    assert "not in the stable core" in words and words[0].startswith(f"{len(kept)} edges, faithfulness 0.912")


def test_a_nodes_inputs_and_outputs_count_the_edges_that_are_not_drawn():
    view, kept = random_diagram(3000)
    (step,) = diagram_layout.page_data(view)["steps"]
    names = [GRAPH.names[number] for number in kept.tolist()]
    assert len(step["links"]) == 1000 < step["count"] == len(names)
    assert step["inputs"]["L5H1"] == sum("->L5H1." in name for name in names)
    assert step["outputs"]["L5H1"] == sum(name.startswith("L5H1->") for name in names)
