"""Estimates from the gradient, against edits so small that they must agree; and how a result keeps the two apart."""

import numpy as np
import pandas as pd
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp.backends import backend as backends
from interp.backends.choice import choose_backend
from interp.edits.edit import BoundEdit
from interp.measure.candidates import Trials
from interp.measure.estimates import estimate
from interp.measure.metrics import ACCURACY, KL, LOGIT_DIFF, LOGPROB
from interp.measure.surrogates import with_gradient
from interp.measure.sweep import Sweep, sweep
from interp.models.describe import describe
from interp.models.sites import components, parse

SMALL_STEP = hw.Scale(1 + 1e-5)


def prepared(executor="engine", rows=6, answer=1, **fields):
    model = random_model(act_fn="gelu", **fields).to(torch.float64)
    batch = random_batch(describe(model), rows=rows, answer=answer)
    return choose_backend(model, batch, executor), batch


def estimated_and_exact(backend, batch, trials, metric, **options):
    exact = sweep(backend, batch, trials, [metric], **options)
    job = Sweep(backend, batch, trials, with_gradient(metric), **options)
    return estimate(job, Trials(trials), by_example=True).by_example, exact.edited[0] - exact.clean[0]


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("fields", [{"n_heads": 4, "n_key_value_heads": 2}, {"architecture": "encoder-decoder"}])
@pytest.mark.parametrize(("metric", "answer", "positions"), [(LOGIT_DIFF, 2, None), (LOGPROB, 1, (-2,))])
def test_an_estimate_is_the_derivative_at_every_kind_of_site(executor, fields, metric, answer, positions):
    backend, batch = prepared(executor, answer=answer, **fields)
    kinds = ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "mlp_out")
    parts = [part for kind in kinds for part in components(backend.config, kind)[::3]]
    trials = [[BoundEdit(group, SMALL_STEP, positions)] for group in (*((part,) for part in parts), (*parts[-3:],))]
    found, expected = estimated_and_exact(backend, batch, trials, metric)
    assert expected.abs().max() > 1e-7
    torch.testing.assert_close(found, expected, atol=2e-9, rtol=1e-3)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("to", ["", "L2H0.q", "L1H1.k,L2H0.v,L2H1.q"])
def test_along_direct_paths_too(executor, to):
    backend, batch = prepared(executor, n_layers=3)
    trials = [[BoundEdit((part,), SMALL_STEP)] for part in parse("L0H0,L0H1,L0.mlp,L1H0", backend.config)]
    found, expected = estimated_and_exact(
        backend, batch, trials, LOGIT_DIFF, to=parse(to, backend.config) if to else ()
    )
    assert expected.abs().max() > 1e-8
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=1e-3)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("name", ["L0H1", "L0H0.k", "L1H0.pattern", "L0.mlp", "L0N3"])
def test_the_halfway_estimate_is_the_derivative_with_half_the_edit_made(executor, name):
    backend, batch = prepared(executor)
    trials = [[BoundEdit(parse(name, backend.config), hw.Scale(by), (-2, -1))] for by in (0, 0.5 - 1e-5, 0.5 + 1e-5)]
    _, below, above = sweep(backend, batch, trials, [LOGPROB]).edited[0].mean(1)
    found = estimate(Sweep(backend, batch, trials[:1], [LOGPROB]), Trials(trials[:1]))
    assert float(found.halfway) == pytest.approx(float(above - below) / 2e-5, rel=1e-4)
    assert float(found.halfway) != pytest.approx(float(found.effect), rel=1e-3)


def test_kl_is_estimated_to_second_order_without_bias():
    backend, batch = prepared(rows=600)
    trials = [[BoundEdit((part,), hw.Scale(1.01))] for part in components(backend.config, "z")]
    found, expected = estimated_and_exact(backend, batch, trials, KL)
    torch.testing.assert_close(found.mean(1), expected.mean(1), atol=0, rtol=0.3)


def test_accuracy_is_estimated_from_the_margin():
    backend, batch = prepared(rows=400)
    batch = hw.Batch.from_tokens(
        [row[row >= 0] for row in batch.prompts], backend.run(backend.feed(batch)).outcome.logits.argmax(2)
    )
    trials = [[BoundEdit((part,), hw.Scale(0.8))] for part in components(backend.config, "z")]
    found, expected = estimated_and_exact(backend, batch, trials, ACCURACY)
    assert expected.sum() < -20 and (found != expected).sum() < -0.3 * expected.sum()


@pytest.mark.parametrize("options", [{}, {"executor": "hooks"}, {"metric": "pair_accuracy"}, {"metric": "kl"}])
@pytest.mark.parametrize("analysis", [hw.ablate, hw.patch])
def test_the_top_effects_are_exact_and_the_rest_are_marked(analysis, options):
    model = random_model(n_heads=4)
    batch = random_batch(describe(model), rows=41, seed=2)
    whole, screened = analysis(model, batch, **options), analysis(model, batch, screen=3, **options)
    expected, found, estimates = whole.to_frame(), screened.to_frame(), screened.tables["estimates"]
    assert screened.baseline == pytest.approx(whole.baseline, abs=1e-6)
    same = {"atol": 1e-5, "check_dtype": False}
    judged = ["class"] * (analysis is hw.ablate)  # the screen's verdicts allow for its choice of rows
    pd.testing.assert_frame_equal(
        found[found.exact].drop(columns=["exact", *judged]), expected[found.exact].drop(columns=judged), **same
    )
    assert found.exact.sum() == 3 and found.low.notna().equals(found.exact)
    assert found["ablated" if analysis is hw.ablate else "patched"].notna().equals(found.exact)
    assert np.all(np.diff(estimates.measured.dropna().abs()) <= 1e-9) and estimates.measured[:3].notna().all()
    assert [screened[name] for name in estimates.component] == pytest.approx(
        list(estimates.measured.fillna(estimates.estimate))
    )
    assert "the largest 3 were judged" in screened.finding
    assert not any(name in screened.finding for name in found.component[~found.exact])
    heatmap = next(iter(screened.figures.values()))
    assert len(heatmap.layout.shapes) == 3 and np.sum(np.array(heatmap.data[0].hovertext) == " (estimate)") == 5


@pytest.mark.parametrize("options", [{}, {"groups": ["L0H0,L1H1", "L0H1,L0H2,L1H3"]}], ids=["heads", "groups"])
def test_an_estimate_is_marked_in_every_file_and_never_judged(options, tmp_path):
    model = random_model(n_heads=12)
    batch = random_batch(describe(model), rows=12)
    scores = hw.ablate(model, batch, screen=2, **options)
    scores.save(tmp_path)
    files = {
        name: pd.read_csv(tmp_path / f"{name}.csv") for name in ["scores", "classes", *["members"] * bool(options)]
    }
    assert files["scores"].low.notna().equals(files["scores"].exact)
    for table in (scores.to_frame(), files["classes"], files.get("members", files["classes"])):
        assert table["class"].notna().equals(table.exact) and table.ablated.notna().equals(table.exact)
    rows = pd.concat([files["scores"], files.get("members")]).set_index("component")
    assert rows.exact.sum() == 2
    for table in (scores.per_example, scores.by([0, 1] * 6)):
        assert table.exact.tolist() == rows.exact[table.component].tolist()


@pytest.mark.parametrize("analysis", [hw.ablate, hw.patch])
def test_an_example_that_lacks_the_position_is_left_out_of_estimates_and_measurements(analysis):
    model = random_model(n_heads=12, n_layers=1)
    batch = random_batch(describe(model), rows=30)
    long = (batch.prompts[:, 4] >= 0).nonzero()[:, 0]
    options = {"positions": 4, "screen": 2} | ({"method": "zero"} if analysis is hw.ablate else {})
    every, only = analysis(model, batch, **options), analysis(model, batch[long], **options)
    assert 1 < len(long) < 30 and set(every.to_frame().examples) == {len(long)}
    pd.testing.assert_frame_equal(every.tables["estimates"], only.tables["estimates"], atol=1e-5)
    pd.testing.assert_frame_equal(every.to_frame().drop(columns="examples"), only.to_frame(), atol=1e-4)


@pytest.mark.parametrize("components", ["heads", "neurons"])
def test_chunks_change_nothing(components, monkeypatch):
    """With the second budget, the estimates take several chunks and the measurements one."""
    model = random_model(n_heads=8, n_layers=3)
    batch = random_batch(describe(model), rows=12)
    options = {"components": components, "method": "resample", "screen": 3}
    expected = hw.ablate(model, batch, **options).tables["estimates"]
    for floats in (6_000, 30_000):
        monkeypatch.setattr(backends, "CACHE_FLOATS", floats)
        pd.testing.assert_frame_equal(hw.ablate(model, batch, **options).tables["estimates"], expected, atol=1e-4)


def test_a_metric_with_no_gradient_is_measured_whole():
    model = random_model()
    batch = random_batch(describe(model))

    def first(logits, batch):
        return logits[:, 0, 0].detach()

    screened = hw.ablate(model, batch, metric=first, screen=1)
    pd.testing.assert_frame_equal(screened.to_frame(), hw.ablate(model, batch, metric=first).to_frame())
    assert "first has no gradient to screen by, so every edit was measured." in screened.warnings


def test_rough_effects_cannot_pass_for_total_effects():
    model = random_model()
    batch = random_batch(describe(model))
    whole = hw.ablate(model, batch, components="all")
    assert hw.attribute(model, batch, total=whole).to_frame().total[1] == whole["L0H0"]
    with pytest.raises(hw.InputError, match="'screen': None"):
        hw.attribute(model, batch, total=hw.ablate(model, batch, components="all", screen=2))
