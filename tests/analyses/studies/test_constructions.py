"""The constructions against their closed forms."""

import math

import pandas as pd
import pytest
import torch

from analyses.studies.__main__ import main
from analyses.studies.attention_constructions import KEYS, error, noisy_norms, output

EXACT = torch.ones(1, KEYS, dtype=torch.float64)


@pytest.mark.parametrize("scale", [0.5, 3, 12])
def test_exact_keys(scale):
    e, n = math.exp(scale), KEYS
    assert float(error("copy", scale, EXACT)) == pytest.approx(math.sqrt(n * (n - 1)) / (e + n - 1))
    assert float(error("average", scale, EXACT)) == pytest.approx(math.sqrt(n * (n - 2) / 2) / (2 * e + n - 2))


def test_noisy_keys():
    norms = noisy_norms(0.2, 50, 0)
    a, b = (7 * norms[:, :2]).exp().T
    torch.testing.assert_close(output("average", 7, norms)[:, 0], a / (a + b + KEYS - 2))
    torch.testing.assert_close(output("two heads", 7, norms)[:, 0], (a / (a + KEYS - 1) + 1 / (b + KEYS - 1)) / 2)


def test_the_study_finds_one_head_swinging_and_two_steady(tmp_path):
    assert main(["attention-constructions", "--quick", "--out", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "noisy-keys.csv").set_index(["query scale", "noise", "construction"]).error
    assert table[20, 0.2, "one head"] > 0.3
    assert table[20, 0.2, "two heads"] < 1e-3
