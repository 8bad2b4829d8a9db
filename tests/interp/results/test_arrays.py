"""A result as an array, and its components' places as columns."""

import numpy as np
import pandas as pd
import pytest
from models import random_batch, random_model

import headwise as hw
from headwise import InputError
from interp.models.opening import open_model
from interp.report.views import Table
from interp.results.arrays import as_array, with_places


def setting(**fields):
    model = random_model(**fields)
    return model, random_batch(open_model(model).config, ragged=False)


def test_heads_by_layer_and_head(tmp_path):
    model, data = setting()
    scores = hw.ablate_heads(model, data)
    expected = [[scores[f"L{layer}H{head}"] for head in range(2)] for layer in range(2)]
    assert scores.to_array().tolist() == np.asarray(scores).tolist() == expected
    frame = scores.to_frame()
    assert (
        frame.pivot(index="layer", columns="head", values="low").to_numpy().tolist() == scores.to_array("low").tolist()
    )
    assert list(frame)[:4] == ["component", "effect", "low", "high"] and list(frame)[-2:] == ["layer", "head"]

    scores.save(tmp_path)
    assert hw.Scores.load(tmp_path).to_array().tolist() == expected
    assert list(pd.read_csv(tmp_path / "scores.csv")) == ["component", "effect", "low", "high"]
    assert not any("layer" in view.frame for view in scores.views if isinstance(view, Table))


def test_the_shape_is_the_models_and_what_was_not_measured_is_nan():
    model, data = setting(n_layers=3, n_heads=4, n_key_value_heads=2)
    one = hw.ablate(model, data, components="L1H2")
    assert one.to_array().shape == (3, 4) and np.argwhere(~np.isnan(one)).tolist() == [[1, 2]]
    assert hw.patch(model, data, site="v").to_array().shape == (3, 2)
    neuron = hw.ablate(model, data, components="L0N3").to_array()
    assert neuron.shape == (3, open_model(model).config.d_mlp) and np.argwhere(~np.isnan(neuron)).tolist() == [[0, 3]]

    screened = hw.ablate_heads(model, data, metric="logprob", screen=2)
    exact = screened.to_frame().exact.to_numpy().reshape(3, 4)
    assert not exact.all() and (~np.isnan(screened.to_array()) == exact).all()
    assert screened.to_array(estimates=True).ravel().tolist() == screened.to_frame().effect.tolist()


def test_positions_are_the_last_axis():
    model, data = setting()
    scores = hw.patch(model, data, site="resid_pre", by_position=True)
    array = scores.to_array()
    assert array.shape == (2, data.prompts.shape[1])
    assert all(array[row.layer, row.position] == row.effect for row in scores.to_frame().itertuples())


@pytest.mark.parametrize(
    ("positions", "expected"),
    [([1, 3], [np.nan, 5, np.nan, 7]), ([-3, -1], [5, np.nan, 7]), (["subject", "last"], [5, 7]), ([0, -1], [5, 7])],
)
def test_an_index_stays_an_index_and_names_keep_their_order(positions, expected):
    table = pd.DataFrame({"component": "L0.mlp", "position": positions, "effect": [5.0, 7.0]})
    np.testing.assert_array_equal(as_array(table, {"layer": 1}, "effect", None, None, False), [expected])


def test_experts_take_the_place_of_heads():
    table = pd.DataFrame({"component": ["L1E2", "L1.router", "L0.experts"], "effect": [5.0, 6.0, 7.0]})
    array = as_array(table, {"layer": 2, "expert": 4}, "effect", "expert", None, False)
    assert array.shape == (2, 4) and array[1, 2] == np.nansum(array) == 5
    assert with_places(table).expert.tolist() == [2, pd.NA, pd.NA]


def test_among_several_kinds_the_user_chooses():
    model, data = setting()
    direct = hw.attribute(model, data, total=False)
    assert direct.to_array()[1, 0] == direct["L1H0"]
    assert direct.to_array(site="mlp_out").tolist() == [direct["L0.mlp"], direct["L1.mlp"]]
    assert direct.to_frame().set_index("component")["head"].isna()[["embed", "L0.mlp", "L0H1"]].tolist() == [1, 1, 0]
    with pytest.raises(InputError, match='site="head" or site="mlp_out"'):
        direct.to_array(site="mlp")
    with pytest.raises(InputError, match="choose from effect, low, high"):
        direct.to_array("component")

    model, data = setting(architecture="encoder-decoder", n_encoder_layers=1)
    scores = hw.ablate_heads(model, data)
    with pytest.raises(InputError, match='stack="enc" or stack="dec" or stack="cross"'):
        scores.to_array()
    assert scores.to_array(stack="enc").shape == (1, 2) and scores.to_array(stack="cross")[1, 0] == scores["cross.L1H0"]


def test_edits_by_name_are_no_array():
    model, data = setting()
    scores = hw.measure(model, data, {"mine": hw.Edit("L0H0", hw.Zero())})
    assert "layer" not in scores.to_frame()
    with pytest.raises(InputError, match="use to_frame"):
        scores.to_array()
