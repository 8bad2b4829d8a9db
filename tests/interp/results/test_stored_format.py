"""The stored format is its own thing: strict JSON with named fields, checked when it is read."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from paths import STORED

import interp
from interp.report import figures
from interp.report.presenter import Presenter
from interp.results import schema, stored
from interp.results.effects import Effects
from interp.results.encoding import decode, encode

FORMAT_2 = STORED / "results-2"


@pytest.fixture(autouse=True)
def _no_plotly_script(monkeypatch):
    monkeypatch.setattr("interp.report.page.get_plotlyjs", str)


def opened(path):
    tensors = safetensors.numpy.load_file(path)
    return json.loads(tensors.pop("json").tobytes(), parse_constant=pytest.fail), tensors


def write(folder, document, tensors):
    text = np.frombuffer(json.dumps(document).encode(), np.uint8)
    safetensors.numpy.save_file(tensors | {"json": text}, folder / "scores.safetensors")


def record_types(value):
    if isinstance(value, schema.Record):
        return {type(value)} | record_types(list(vars(value).values()))
    if isinstance(value, list):
        return set().union(*map(record_types, value))
    return set()


def test_the_files_of_format_2_hold_every_record_so_that_no_field_can_be_renamed_unnoticed():
    records = [stored.read(path) for path in FORMAT_2.glob("*.safetensors")]
    assert record_types(records) == set(schema.Record.__subclasses__())


@pytest.mark.parametrize("name", ["ablation", "circuit"])
def test_a_file_is_written_again_as_it_was(name, tmp_path):
    interp.Scores.load(FORMAT_2, name).save(tmp_path)
    before, tensors_before = opened(FORMAT_2 / f"{name}.safetensors")
    after, tensors_after = opened(tmp_path / "scores.safetensors")
    assert after["format"] == 2
    for document, tensors in ((before, tensors_before), (after, tensors_after)):
        result = decode(document["result"], tensors)
        document["result"] = [result["summary"], result["presentation"]["finding"], result["table"].to_csv()]
        document["values"] = result["effects"]["terms"][0]["values"].tobytes()
    assert after == before


def test_awkward_values_come_back_through_strict_json():
    table = pd.DataFrame({"text": [[("a", 1.5)], None], 7: [np.nan, 1.0], "$tensor": [True, False]}, index=[4, 2])
    value = {
        "limits": [float("inf"), -float("inf")],
        "keys": {1: "a", "$float": "b"},
        "file": b"\0\xff",
        "pair": (1, 2),
    }
    tensors = {}
    text = json.dumps(encode([value, table], tensors), allow_nan=False)
    value_again, table_again = decode(json.loads(text), tensors)
    assert value_again == value
    pd.testing.assert_frame_equal(table_again, table)


@pytest.mark.parametrize("kind", [{}, {"of_accuracy": True}, {"of_share": True}])
def test_each_kind_of_interval_is_kept(kind, tmp_path):
    effects = replace(Effects.of([[1, 0, 0, 1, 1], [0, 0, 0, 0, 1]], ["L0H0", "L0H1"], **kind), chosen_from=9)
    effects = replace(effects, described=effects.examples.assign(clean=list("abcde"), answer="x"))
    scores = interp.Scores("Test", effects.means(), effects, Presenter(label="effect"), {})
    scores.save(tmp_path)
    loaded = interp.Scores.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.to_frame(), scores.to_frame())
    assert loaded.effects.chosen_from == 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document, _: document.update(format=3), "has format 3.*upgrade Headwise"),
        (lambda document, _: document.update(format="2"), "damaged.*its format is '2'"),
        (lambda document, _: document["result"].pop("title"), r"damaged.*result\.title: Field required"),
        (lambda document, _: document["result"].update(colour="red"), r"damaged.*result\.colour"),
        (lambda document, _: document["result"].update(table=[1]), r"damaged.*result\.table"),
        (lambda document, _: document["result"]["presentation"]["views"].append({"kind": "film"}), "damaged.*film"),
        (lambda document, _: document["result"]["files"].update({"../up": {"$bytes": "0"}}), r"damaged.*\.\./up"),
        (lambda _, tensors: tensors.pop("0"), "damaged.*it lacks '0'"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_with_the_reason(damage, message, tmp_path):
    document, tensors = opened(FORMAT_2 / "ablation.safetensors")
    damage(document, tensors)
    write(tmp_path, document, tensors)
    with pytest.raises(interp.InputError, match=message):
        interp.Scores.load(tmp_path)


def test_values_of_the_wrong_shape_are_refused(tmp_path):
    document, tensors = opened(FORMAT_2 / "ablation.safetensors")
    name = document["result"]["effects"]["terms"][0]["values"]["$tensor"]
    tensors[name] = tensors[name][:, :1].copy()
    write(tmp_path, document, tensors)
    with pytest.raises(interp.InputError, match="values has the shape"):
        interp.Scores.load(tmp_path)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "scores.safetensors").write_bytes((FORMAT_2 / "ablation.safetensors").read_bytes()[:-40])
    with pytest.raises(interp.InputError, match="damaged"):
        interp.Scores.load(tmp_path)


def test_a_heat_map_of_format_1_becomes_the_one_that_we_would_make_today():
    scores = interp.Scores.load(STORED / "results-1", "screened")
    table = scores.to_frame().set_index("component")
    names = [["L0H0", "L0H1"], ["L1H0", "L1H1"]]
    fresh = figures.heatmap(
        "Effect of ablation",
        [table.effect[row] for row in names],
        x=[0, 1],
        y=[0, 1],
        x_title="head",
        y_title="layer",
        value_title="drop in logit_diff",
        limit=table.effect.abs().max(),
        names=names,
        estimated=[~table.exact[row] for row in names],
    )
    np.testing.assert_equal(vars(scores.views[0]), vars(fresh))
