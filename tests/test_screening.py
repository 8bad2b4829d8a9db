"""Estimates from the gradient, against edits so small that they must agree; and how a result keeps the two apart."""

import numpy as np
import pandas as pd
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from analyses.estimates import ranking_warnings
from interp.backends.backend import choose_backend
from interp.edits.edit import BoundEdit
from interp.measure.metrics import ACCURACY, KL, LOGIT_DIFF, LOGPROB
from interp.measure.screening import screened_sweep
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.sites import components, parse

SMALL_STEP = hw.Scale(1 + 1e-5)


def prepared(executor="engine", rows=6, answer=1, **fields):
    model = random_model(act_fn="gelu", **fields).to(torch.float64)
    batch = random_batch(describe(model), rows=rows, answer=answer)
    return choose_backend(model, batch, executor), batch


def estimated_and_exact(backend, batch, trials, metric, **options):
    exact, rough = (
        sweep(backend, batch, trials, [metric], **options),
        screened_sweep(backend, batch, trials, [metric], 1, **options),
    )
    return rough.estimated - exact.clean[0], exact.edited[0] - exact.clean[0]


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
    pd.testing.assert_frame_equal(found[found.exact].drop(columns="exact"), expected[found.exact], atol=1e-5)
    assert found.exact.sum() == 3 and found.low.notna().equals(found.exact)
    assert np.all(np.diff(estimates.estimate.abs()) <= 1e-9) and estimates.measured[:3].notna().all()
    assert [screened[name] for name in estimates.component] == pytest.approx(
        list(estimates.measured.fillna(estimates.estimate))
    )
    assert any("Only the 3 effects with the largest estimates are exact" in text for text in screened.warnings)
    assert not any(name in screened.finding for name in found.component[~found.exact])
    heatmap = next(iter(screened.figures.values()))
    assert len(heatmap.layout.shapes) == 3 and np.sum(np.array(heatmap.data[0].hovertext) == " (estimate)") == 5


def test_a_metric_with_no_gradient_is_measured_whole():
    model = random_model()
    batch = random_batch(describe(model))

    def first(logits, batch):
        return logits[:, 0, 0].detach()

    screened = hw.ablate(model, batch, metric=first, screen=1)
    pd.testing.assert_frame_equal(screened.to_frame(), hw.ablate(model, batch, metric=first).to_frame())
    assert "first has no gradient to screen by, so every edit was measured." in screened.warnings


@pytest.mark.parametrize(
    ("measured", "sign"),
    [
        ([9, -7, 6, 5, 3, 4, 2, 1], None),
        ([1, -2, 3, 1, 5, 2, 1, 2], "correlation"),
        ([8, -7, 6, 5, 4, 3, 7.5, 1], "G is number 2, but was estimated as number 7"),
        ([1], "off by more than half"),
    ],
)
def test_a_bad_ranking_gets_a_warning(measured, sign):
    table = pd.DataFrame({"component": list("ABCDEFGHI"), "estimate": [8, -7, 6, 5, 4, 3, 2, 1, 0.5]})
    warnings = ranking_warnings(table.assign(measured=pd.Series(measured, dtype=float)), "an edit")
    assert [sign in text for text in warnings] == [True] * bool(sign)


def test_rough_effects_cannot_pass_for_total_effects():
    model = random_model()
    batch = random_batch(describe(model))
    whole = hw.ablate(model, batch, components="all")
    assert hw.attribute(model, batch, total=whole).to_frame().total[1] == whole["L0H0"]
    with pytest.raises(hw.InputError, match="'screen': None"):
        hw.attribute(model, batch, total=hw.ablate(model, batch, components="all", screen=2))
