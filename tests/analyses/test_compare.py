"""`compare`, against SciPy's paired test."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from models import SMALL, random_batch, random_model

import headwise as hw
from interp.report.presenter import Presenter
from interp.results.effects import Effects

HEADS = [f"L{layer}H{head}" for layer in range(4) for head in range(5)]


def result_of(values):
    effects = Effects.of(values, HEADS)
    described = pd.DataFrame({"clean": list(map(str, effects.numbers)), "answer": "x"})
    effects = replace(effects, described=described)
    return hw.Scores("Ablation", effects.means(), effects, Presenter(label="drop"), {"metric": "logprob"})


def ends(comparison):
    maps = [figure.data[0] for figure in comparison.figures.values() if figure.data[0].type == "heatmap"]
    return [(trace.zmin, trace.zmax) for trace in maps]


@pytest.fixture(scope="module")
def data():
    return random_batch(hw.Config(**SMALL), rows=12, ragged=False)


def test_differences_are_paired_and_all_maps_have_one_scale(tmp_path):
    rng = np.random.default_rng(0)
    base = rng.normal(size=(20, 30)) * 3
    tuned = base + rng.normal(size=base.shape) * 0.1
    tuned[7] += 0.5  # far inside the spread of the examples, so that only pairing shows it
    both = hw.compare({"base": result_of(base), "tuned": result_of(tuned)})
    table = both.differences["tuned"].to_frame()
    test = scipy.stats.ttest_rel(tuned, base, axis=1)
    np.testing.assert_allclose([table.low, table.high], test.confidence_interval())
    changed = set(np.array(HEADS)[test.pvalue < 0.05 / 20])
    assert f"{len(changed)} of 20 effects clearly change" in both.finding and ": L1H2 (+0." in both.finding
    largest = max(np.abs(values.mean(1)).max() for values in (base, tuned))
    assert ends(both) == [pytest.approx((-largest, largest))] * 3
    both.save(tmp_path)
    assert set(pd.read_csv(tmp_path / "differences.csv").query("clear").component) == changed
    assert both.to_frame().result.unique().tolist() == ["base", "tuned"]


@pytest.mark.slow
def test_noise_has_no_winner_however_many_results_are_compared():
    rng = np.random.default_rng(1)
    claims = 0
    for _ in range(6):
        many = hw.compare({name: result_of(rng.normal(size=(20, 8))) for name in "abcde"})
        claims += many.tables["differences"].clear.any() or "has the largest" in many.finding
    assert claims <= 1  # uncorrected, four of the 80 differences would pass each time


def test_models_of_two_shapes_share_a_scale_but_are_not_subtracted(data):
    small, deep = (hw.ablate_heads(random_model(n_layers=layers), data) for layers in (2, 3))
    both = hw.compare({"small": small, "deep": deep})
    assert not both.differences and len(ends(both)) == 2 and len(set(ends(both))) == 1
    assert "different shapes" in hw.Report("Both", both).html()
    assert f"Unedited, logit_diff is {small.baseline:.4g} in small and {deep.baseline:.4g} in deep" in both.finding


def test_other_metrics_get_their_own_scale_and_other_examples_no_difference(data):
    model = random_model()
    first = hw.ablate_heads(model, data)
    mixed = hw.compare({"first": first, "again": first, "few": hw.ablate_heads(model, data[:4])})
    assert list(mixed.differences) == ["again"] and "no effect changes, on any example" in mixed.finding
    metrics = hw.compare({"first": first, "patched": hw.patch(model, data)})
    assert len(set(ends(metrics))) == 2 and "not all measured in the same way" in metrics.warnings[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "analysis",
    [
        lambda model, data: hw.patch(model, data, site="resid_pre", by_position=True),
        lambda model, data: hw.ablate(model, data, components="neurons", screen=3),
        lambda model, data: hw.ablate(model, data, components="all"),
        lambda model, data: hw.ablate_heads(model, data, screen=2),
        lambda model, data: hw.ablate_heads(model, data[:1], method="zero"),
        lambda model, data: hw.probe(model, data.with_columns(kind=np.arange(len(data)) % 2), "kind"),
        lambda model, data: hw.weights(model),
        lambda model, data: hw.explain(model, data[:1]),
        hw.prune_heads,
        hw.attribute,
        hw.attention,
        hw.lens,
    ],
)
def test_every_kind_of_result_can_be_compared(analysis, tmp_path):
    data = random_batch(hw.Config(**SMALL), rows=40, ragged=False)
    first, second = (analysis(random_model(seed), data) for seed in (0, 1))
    both = hw.compare({"<a>": first, "b": second})
    assert both.figures and len(set(ends(both))) <= 1
    assert "&lt;a&gt;" in both.save(tmp_path / "both.html").read_text()
    assert both.to_frame().effect.tolist() == pytest.approx(
        [*first.to_frame().effect, *second.to_frame().effect], nan_ok=True
    )


def test_what_is_not_two_named_results_is_refused():
    one = result_of(np.ones((20, 2)))
    for given, message in (
        ([one, one], "by name"),
        ({"a": one}, "two results or more"),
        ({"a": one, "b": "out/b"}, "Scores.load"),
        ({"a": one, "b": hw.Report("Title", one)}, r"results\[0\]"),
        ({1: one, "1": one}, "read the same"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.compare(given)
