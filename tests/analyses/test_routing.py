"""Which experts each token is sent to, against what Hugging Face's experts are given."""

from statistics import fmean

import pandas as pd
import pytest
import zoo
from plain_experts import PlainExperts
from zoo_table import CLEAN, LOCAL_EXPERTS

import headwise as hw
from analyses.cli.run import run_command

DATA = hw.Batch.from_tokens(CLEAN, [[7], [16], [23], [38]])


@pytest.fixture(scope="module")
def model():
    return zoo.original(zoo.config("mixtral", **LOCAL_EXPERTS))


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_the_table_and_the_shares_are_the_models_own(model, executor):
    scores = hw.routing(model, DATA, executor=executor)
    given = [PlainExperts(model).arguments(row, 1)[1:] for row in CLEAN]
    for row, (chosen, weights) in enumerate(given, 1):
        own = scores.tables["routing"].query(f"row == {row} and layer == 1")
        assert list(own.component) == [f"L1E{expert}" for expert in chosen.flatten()]
        assert list(own.weight) == pytest.approx(weights.flatten().tolist(), abs=1e-5)
    assert scores["L1E2"] == pytest.approx(fmean(float((chosen == 2).any(1).float().mean()) for chosen, _ in given))
    assert "2 of a layer's 4 experts" in scores.finding
    drawn = scores.figures  # every view is made
    assert not scores.warnings
    assert len(drawn) == 4
    assert scores.views[1].texts.main[1] == [f"E{expert}" for expert in given[0][0][:, 0]]


def test_an_example_that_lacks_the_position_does_not_count(model):
    scores = hw.routing(model, DATA, positions=7)
    chosen = [PlainExperts(model).arguments(row, 0)[1][7] for row in CLEAN[1:3]]
    assert [scores[f"L0E{n}"] for n in range(4)] == [fmean(n in each for each in chosen) for n in range(4)]
    assert set(scores.tables["routing"].row) == {2, 3}


def test_a_dense_model_is_refused():
    with pytest.raises(hw.InputError, match="no mixture of experts"):
        hw.routing(zoo.original(zoo.config("llama")), DATA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags", "first"),
    [
        ("routing", [], "L0E0"),
        ("ablate", ["--components", "experts"], "L0E0"),
        ("patch", ["--site", "router"], "L0.router"),
    ],
)
def test_the_commands_take_experts_and_routers(model, tmp_path, command, flags, first):
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "data.csv").write_text("clean,corrupt,answer\n3 9 4,3 8 5,7\n8 21 6,9 20 6,16\n12 5 33,11 4 30,23\n")
    assert not run_command(
        command, [f"{tmp_path}/model", "--data", f"{tmp_path}/data.csv", *flags, "--out", f"{tmp_path}/out"]
    )
    assert first in set(pd.read_csv(tmp_path / "out" / "scores.csv").component)
    assert len(hw.Scores.load(tmp_path / "out").figures)
