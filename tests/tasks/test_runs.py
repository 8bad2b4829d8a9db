import json
import math
import shutil
import sys

import pandas as pd
import pytest
import safetensors.torch
import torch
from fragile import Fragile, contents

import tasks
from interp.errors import InputError
from tasks.__main__ import main
from tasks.training.run_files import HISTORY, RESUME, RUN, WEIGHTS, checkpoint_name


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tasks.train(Fragile, out=folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_run_is_the_same_trained_in_memory_or_to_disk_and_saved_again(original, tmp_path):
    run = tasks.train(Fragile)
    run.save(tmp_path / "saved")
    loaded = tasks.load(tmp_path / "saved")
    loaded.save(tmp_path / "again")
    assert contents(original) == contents(tmp_path / "saved") == contents(tmp_path / "again")
    assert set(contents(original)) == {".run.headwise", RUN, WEIGHTS, HISTORY, *map(checkpoint_name, (0, 10, 20, 30))}
    assert loaded.spec.to_json() == run.spec.to_json()
    pd.testing.assert_frame_equal(loaded.history, run.history, check_exact=True)


@pytest.mark.lens
def test_saving_takes_the_weights_of_the_model_as_it_now_is(original, tmp_path):
    run, tokens = tasks.load(original), torch.tensor([[3, 1, 4, 1]])
    before = run.model(tokens)
    with torch.no_grad():
        run.model.W_E[1] = 0
    run.save(tmp_path)
    assert torch.equal(tasks.load(tmp_path).model(tokens), run.model(tokens))
    assert not torch.allclose(run.model(tokens), before)


def test_a_checkpoint_is_the_run_that_stopped_there(tmp_path):
    tasks.train(Fragile, out=tmp_path / "long", schedule="constant")
    short = tasks.train(Fragile, out=tmp_path / "short", schedule="constant", steps=20)
    earlier = tasks.load(tmp_path / "long").at(20)
    assert earlier.steps == short.steps == [0, 10, 20]
    assert earlier.history.step.tolist() == [0, 8, 16]
    assert tasks.evaluate(earlier).wrong == tasks.evaluate(short).wrong != tasks.evaluate(earlier.at(0)).wrong
    earlier.save(tmp_path / "earlier")
    assert contents(tmp_path / "earlier")[WEIGHTS] == contents(tmp_path / "short")[WEIGHTS]
    with pytest.raises(InputError, match="checkpoint 15; choose from 0, 10, 20"):
        earlier.at(15)


def test_saving_over_a_run_must_be_asked_for(folder, original):
    other = tasks.train(Fragile, steps=5)
    with pytest.raises(InputError, match="already holds a run"):
        other.save(folder)
    assert contents(folder) == contents(original)
    other.save(folder, overwrite=True)
    assert tasks.load(folder).steps == [0, 5]


def record_with(change):
    def damage(folder):
        record = json.loads((folder / RUN).read_text())
        change(record)
        (folder / RUN).write_text(json.dumps(record))

    return damage


def weights_with(change):
    def damage(folder):
        state = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        change(state)
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(state))

    return damage


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


DAMAGE = {
    "no folder": (shutil.rmtree, "not a run folder"),
    "no record": (lambda folder: (folder / RUN).unlink(), "no run.json"),
    "unfinished": (lambda folder: (folder / RUN).rename(folder / RESUME), "unfinished"),
    "cut record": (rewritten(RUN, lambda data: data[:50]), "run.json is damaged"),
    "binary record": (rewritten(RUN, lambda data: b"\x80\xff\x00"), "run.json is damaged"),
    "record is a list": (rewritten(RUN, lambda data: b"[]"), "run.json is damaged"),
    "newer format": (record_with(lambda r: r.update(format=2)), "format 2"),
    "no config": (record_with(lambda r: r.pop("config")), "lacks 'config'"),
    "no width": (record_with(lambda r: r["config"].pop("d_model")), "d_model"),
    "other width": (record_with(lambda r: r["config"].update(d_model=8)), "model.safetensors is damaged"),
    "other vocabulary": (record_with(lambda r: r["config"].update(d_vocab=11)), "10 tokens"),
    "bad recipe": (record_with(lambda r: r["recipe"].update(lr="fast")), "lr='fast'"),
    "endless seed": (record_with(lambda r: r.update(seed=math.inf)), "run.json is damaged"),
    "unknown task": (record_with(lambda r: r["task"].update(name="chess")), "unknown task 'chess'"),
    "unknown setting": (record_with(lambda r: r["task"]["settings"].update(colour=1)), "'colour'"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "model.safetensors"),
    "cut weights": (rewritten(WEIGHTS, lambda data: data[:-8]), "model.safetensors is damaged"),
    "pickled weights": (lambda folder: torch.save({}, folder / WEIGHTS), "model.safetensors is damaged"),
    "missing weight": (weights_with(lambda state: state.pop("embed.W_E")), "embed.W_E"),
    "extra weight": (weights_with(lambda state: state.update(spare=torch.ones(1))), "spare"),
    "nan weight": (weights_with(lambda state: state["embed.W_E"].fill_(math.nan)), "not finite"),
    "no history": (lambda folder: (folder / HISTORY).unlink(), "history.csv"),
    "empty history": (rewritten(HISTORY, lambda data: data.splitlines()[0]), "history.csv is damaged"),
    "cut history": (rewritten(HISTORY, lambda data: data + b"48,0.5"), "history.csv is damaged"),
    "ragged history": (rewritten(HISTORY, lambda data: data + b"1,2,3,4,5,6,7\n"), "history.csv is damaged"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_folder_gives_one_message(kind, folder, capsys):
    damage, expected = DAMAGE[kind]
    damage(folder)
    assert main(["evaluate", str(folder)]) == 2
    printed = capsys.readouterr()
    assert expected in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_a_damaged_checkpoint_spoils_only_itself(folder):
    (folder / checkpoint_name(10)).write_bytes(b"")
    run = tasks.load(folder)
    assert run.at(20).step == 20
    with pytest.raises(InputError, match=r"step-0000010\.safetensors is damaged"):
        run.at(10)


def test_opening_a_folder_imports_no_code_unasked(folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "a_strangers_task.py").write_text("from fragile import Fragile as Theirs\n")
    monkeypatch.syspath_prepend(tmp_path)
    record_with(lambda record: record["task"].update(name="a_strangers_task:Theirs"))(folder)
    for arguments in (["evaluate", str(folder)], ["generate", str(folder), "1 2"]):
        assert main(arguments) == 2
        assert "--task a_strangers_task:Theirs" in capsys.readouterr().err
    assert main(["train", "max-list", "--out", str(folder)]) == 2
    assert "a_strangers_task" not in sys.modules
    assert main(["evaluate", str(folder), "--task", "a_strangers_task:Theirs"]) == 0
    assert sys.modules.pop("a_strangers_task")
