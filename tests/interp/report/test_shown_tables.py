"""What the tables of a report show."""

import numpy as np
import pandas as pd
import pytest
import torch
from models import random_model

import headwise as hw
from interp.report.markup import table_context
from interp.report.views import Table


def test_a_neurons_examples_are_shaded_on_one_scale():
    texts = [[("a", 3.8)], [("b", -0.07), ("c", 1.9)], [("d", 0.5)]]
    rows = table_context(pd.DataFrame({"neuron": ["L0N1", "L0N1", "L0N2"], "text": texts}), 10)["rows"]
    opacities = [int(token.colour[-2:], 16) for _, text in rows for token in text.tokens]
    assert opacities == pytest.approx([190, 190 * 0.07 / 3.8, 95, 190], abs=0.5)


def test_a_probes_report_names_its_classes_and_lists_as_wrong_only_what_is():
    tokens = torch.randint(11, (40, 5), generator=torch.Generator().manual_seed(0))
    tokens[:, -1] = torch.arange(40) % 2
    parity = np.where(np.arange(40) % 2, "odd", "even")
    data = hw.Batch.from_tokens(tokens, [1] * 40).with_columns(parity=parity)
    scores = hw.probe(random_model(), data, "parity", components="embed")
    tables = {view.title: view for view in scores.views if isinstance(view, Table)}
    (examples,) = (view for title, view in tables.items() if "wrongly" in title)
    assert scores.to_frame().effect.tolist() == [1] and "\u201ceven\u201d and \u201codd\u201d" in scores.finding
    assert set(examples.frame.among) == {"right"} and "right on all of them" in examples.caption
    assert examples.frame.parity.tolist() == parity[examples.frame.row - 1].tolist()
    assert "used" in tables["Probes"].frame.columns[:5]
