from dataclasses import replace

import numpy as np
import pytest
import torch
import wired
from models import random_batch, random_model

import headwise as hw
from analyses.circuit import edge_ranking
from interp import progress
from interp.measure import edge_masks
from interp.measure.edge_masks import at_fixed_size, shares_of
from interp.measure.journal import Journal
from interp.models.describe import describe

QUICK = {"steps": 2, "exact": 1, "removal_pairs": 0}


def test_shares_add_up_to_the_size_and_their_gradient_keeps_it():
    scores, weights, way = torch.randn(3, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    shares = shares_of(scores, 7.5, 1.0)
    assert shares.sum().item() == pytest.approx(7.5, abs=1e-5)
    above, below = (shares_of(scores + step * way, 7.5, 1.0) @ weights for step in (0.01, -0.01))
    assert (at_fixed_size(weights, shares) @ way).item() == pytest.approx((above - below).item() / 0.02, abs=1e-3)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_masks_find_the_planted_edges_from_a_start_that_ranks_them_at_random(seed, monkeypatch):
    start = -np.log(np.random.default_rng(seed).permutation(52) + 1.0)
    monkeypatch.setattr(edge_ranking, "_less_log_rank", lambda sizes: start)
    monkeypatch.setattr(edge_ranking, "_SIZES_TRAINED", (1, 10))
    found = hw.find_circuit(wired.model(), wired.pairs(60, seed), method="mask", mask_steps=100, seed=seed, **QUICK)
    assert set(found.circuit) == set(found.top(3)) == wired.PLANTED


@pytest.mark.parametrize("method", ["eap-ig", "mask"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_with_answers_shuffled_no_edge_is_stable(method, seed):
    pairs = wired.pairs(200, seed)
    order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(seed))
    shuffled = replace(pairs, answers=pairs.answers[order], wrong=pairs.wrong[order])
    found = hw.find_circuit(wired.model(), shuffled, method=method, mask_steps=10, seed=seed, **QUICK)
    assert found.summary["stable_edges"] == 0 and not found.tables["edges"].stable.any()
    assert "too few to call any edge stable" in found.finding


def test_a_handful_of_pairs_is_said_to_be_too_few():
    found = hw.find_circuit(wired.model(), wired.pairs(8, 0), **QUICK)
    assert set(found.circuit) == wired.PLANTED and found.summary["stable_edges"] == 0
    assert "too few to call any edge stable" in found.finding


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"architecture": "encoder-decoder", "summary": True}])
def test_masks_are_closer_to_the_model_than_their_start_and_reach_the_target_in_kl(fields):
    model = random_model(**fields)
    data, validation = (random_batch(describe(model), rows=60, seed=seed, ragged=False) for seed in (0, 1))
    options = {"validation": validation, "metric": "kl", "faithfulness": 0.8, **QUICK}
    learnt = hw.find_circuit(model, data, method="mask", mask_steps=75, **options)
    estimated = hw.find_circuit(model, data, **options)
    assert len(learnt.circuit) < len(estimated.circuit)
    assert learnt.tables["search"].set_index("top_edges").kl_faithfulness[learnt.summary["top_edges"]] >= 0.8
    assert learnt.summary["edges_low"] <= len(learnt.circuit) <= learnt.summary["edges_high"]


def test_interrupted_masks_go_on_from_their_last_step(tmp_path, monkeypatch):
    model = random_model()
    data = random_batch(describe(model), rows=8, ragged=False)
    moved, steps = edge_masks._moved, []

    def counted(*given):
        steps.append(int(given[0].steps))
        if len(steps) == 6:
            raise KeyboardInterrupt
        return moved(*given)

    def find(model):
        return hw.find_circuit(model, data, method="mask", mask_steps=8, **QUICK).to_frame().score.tolist()

    fresh = find(model)
    monkeypatch.setattr(edge_masks, "_moved", counted)
    first = Journal(tmp_path / "saved", model)
    with pytest.raises(KeyboardInterrupt):
        first.run(lambda: find(first.model))
    second = Journal(tmp_path / "saved", model)
    assert second.run(lambda: find(second.model)) == pytest.approx(fresh)
    assert steps == [0, 1, 2, 3, 4, 5, 5, 6, 7]


def test_short_stages_show_one_progress_that_only_rises(monkeypatch, capsys):
    for name in ("QUIET_SECONDS", "LINE_SECONDS", "_CATCHING_UP_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    hw.find_circuit(wired.model(), wired.pairs(8, 0), method="mask", mask_steps=3, exact=1)
    lines = capsys.readouterr().err.splitlines()
    shares = [int(line.removeprefix("Finding a circuit: ").partition("%")[0]) for line in lines]
    assert shares == sorted(shares) and shares[0] < 30 and shares[-1] > 90
    assert any("(learning masks)" in line for line in lines) and any("(estimating edges)" in line for line in lines)
