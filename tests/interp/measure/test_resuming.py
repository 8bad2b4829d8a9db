"""A command that is interrupted and run again gives the result of a fresh run, whatever has changed in between."""

import json
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from command_inputs import COMMANDS, write_inputs
from fragile import environment

import headwise as hw
from headwise.__main__ import main
from interp.content import UnreadableContent, content_hash
from interp.measure import journal
from interp.measure.reader import Reader
from interp.models.adapters.hooked_module import HookedModule
from interp.models.adapters.model_state import ModelState


@pytest.fixture(scope="module")
def inputs(family, tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), family("llama"))


@pytest.fixture
def _own_copy(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("interp.report.page.get_plotlyjs", str)


@pytest.fixture
def command(_own_copy, monkeypatch):
    """Runs a command, and gives its status and its work: how many rows of logits it scored."""
    scores = Reader.scores

    def run(name, out, *, stop_at=None, stop=None):
        work = 0

        def counted(reader, logits, clean):
            nonlocal work
            work += len(logits)
            if stop_at is not None and work >= stop_at:
                stop()
            return scores(reader, logits, clean)

        monkeypatch.setattr(Reader, "scores", counted)
        technique, *flags = COMMANDS[name].split()
        return main([technique, "model", "--data", "data.csv", *flags, "--out", out]), work

    monkeypatch.setattr(journal, "SECONDS", 1e9)  # so whatever is saved, the interruption saved
    return run


def ctrl_c():
    raise KeyboardInterrupt


def change_table(change):
    table = pd.read_csv("data.csv")
    change(table)
    table.to_csv("data.csv", index=False)


def change_tensor(file, name, change):
    tensors = safetensors.torch.load(Path(file).read_bytes())
    Path(file).write_bytes(safetensors.torch.save(tensors | {name: change(tensors[name])}, {"format": "pt"}))


def other_labels():
    change_table(lambda table: table.update({"side": ["left", "left", "right", "right"] * 6}))


def other_positions():
    change_table(lambda table: table.update({"who": [5] * 24}))


def other_cell():
    change_table(lambda table: table.update({"wrong": pd.Series({23: " the"})}))


def other_rope():
    config = json.loads(Path("model/config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 3.0
    Path("model/config.json").write_text(json.dumps(config))


def other_weights():
    change_tensor("model/model.safetensors", "model.layers.1.mlp.down_proj.weight", lambda weight: weight.flip(1))


def other_threshold():
    change_tensor("sae/sae_weights.safetensors", "threshold", lambda threshold: threshold + 4)


OWN_CHANGES = {"ablate": other_positions, "steer": other_labels, "probe": other_labels, "features": other_threshold}


def tables(folder):
    return {path.name: pd.read_csv(path) for path in Path(folder).glob("*.csv")}


def assert_same(found, expected):
    assert tables(found).keys() == tables(expected).keys()
    for name, table in tables(expected).items():
        pd.testing.assert_frame_equal(tables(found)[name], table, atol=1e-4, rtol=1e-3, obj=name)
    assert not Path(found, ".progress").exists()


def differ(first, second):
    return not tables(first)["scores.csv"].equals(tables(second)["scores.csv"])


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_an_interrupted_command_gives_a_fresh_result_whatever_changes(name, command, monkeypatch, capsys):
    rng = random.Random(name)
    status, whole = command(name, "before")
    assert status == 0
    stop_at = whole * rng.uniform(0.7, 0.95)
    assert command(name, "resumed", stop_at=stop_at, stop=ctrl_c)[0] == 130
    shutil.copytree("resumed", "changed")

    status, work = command(name, "resumed")
    assert status == 0 and work < 0.8 * whole and "Continuing" in capsys.readouterr().err
    assert_same("resumed", "before")

    monkeypatch.setattr(journal.Entry, "confirm", lambda *_: None)  # the key alone must notice
    OWN_CHANGES.get(name, rng.choice([other_cell, other_rope, other_weights]))()
    assert command(name, "changed")[0] == command(name, "after")[0] == 0
    assert_same("changed", "after")
    assert differ("before", "after")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_every_change_at_any_moment(name, command, monkeypatch):
    monkeypatch.setattr(journal.Entry, "confirm", lambda *_: None)
    rng = random.Random(name)
    _, whole = command(name, "fresh")
    for change in (other_labels, other_positions, other_cell, other_rope, other_weights, other_threshold):
        assert command(name, "cut", stop_at=whole * rng.uniform(0.1, 0.8), stop=ctrl_c)[0] == 130
        change()
        status, whole = command(name, "fresh")
        assert status == command(name, "cut")[0] == 0
        assert_same("cut", "fresh")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["patch", "circuit", "das"])
def test_saved_values_are_measured_again_in_case_the_key_misses_a_change(name, command, monkeypatch, capsys):
    for adapter in (HookedModule, ModelState):
        monkeypatch.setattr(adapter, "content", lambda model: None)
    _, whole = command(name, "before")
    command(name, "cut", stop_at=0.9 * whole, stop=ctrl_c)
    other_weights()
    assert command(name, "cut")[0] == command(name, "after")[0] == 0
    assert "no longer holds" in capsys.readouterr().err
    assert_same("cut", "after")


LIST_KEYS = """
import shlex, sys
from headwise.__main__ import main
from interp.measure.journal import Journal
entry = Journal.entry
Journal.entry = lambda *arguments: print("key", (found := entry(*arguments)).name or "none", words) or found
for words in sys.argv[1:]:
    assert main([*shlex.split(words), "model", "--data", "data.csv", "--out", "out"]) == 0
"""


@pytest.mark.slow
@pytest.mark.usefixtures("_own_copy")
def test_another_process_finds_the_same_work_under_the_same_keys():
    """Each orders its sets in another way."""
    others = ["ablate --prune", "ablate --executor hooks", "ablate --screen 2", "patch --to L1H0.q,L1H1.k"]
    others += ["trace --subject who --draws 2", "knockout --to who", "report"]
    commands = [f"{words} --examples 16" for words in (*COMMANDS.values(), *others)]

    def keys(seed):
        own = environment() | {"PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "-c", LIST_KEYS, *commands], env=own, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith("key ")]

    first = keys("1")
    assert len(first) > len(commands) and not any(line.startswith("key none") for line in first)
    assert first == keys("2")


def test_sigterm_saves_and_damaged_progress_or_other_code_is_not_used(command, monkeypatch):
    _, whole = command("patch", "whole")
    handler = signal.getsignal(signal.SIGTERM)
    assert command("patch", "cut", stop_at=0.9 * whole, stop=lambda: signal.raise_signal(signal.SIGTERM))[0] == 143
    assert signal.getsignal(signal.SIGTERM) is handler
    for copy in ("damaged", "upgraded"):
        shutil.copytree("cut", copy)
    assert command("patch", "cut")[1] < 0.6 * whole

    for path in Path("damaged/.progress").rglob("*.safetensors"):
        content = path.read_bytes()
        path.write_bytes(content[:-200] + bytes(100) + content[-100:])
    assert command("patch", "damaged") == (0, whole)
    assert_same("damaged", "whole")

    monkeypatch.setattr(journal, "our_code", lambda: "a later version")
    assert command("patch", "upgraded") == (0, whole)


def test_a_kill_loses_only_the_work_since_the_last_save(command, monkeypatch):
    """On a clock by which reading the weights takes a minute, and each trial a second."""
    clock = {"now": 0.0}
    content = HookedModule.content

    def slowly(model):
        clock["now"] += 60
        return content(model)

    def tick():
        clock["now"] += 1
        if clock["now"] == 69:
            shutil.copytree("cut", "killed")  # all that a kill would leave

    monkeypatch.setattr(journal, "time", type("Clock", (), {"monotonic": lambda: clock["now"]}))
    monkeypatch.setattr(journal, "SECONDS", 1.0)
    monkeypatch.setattr(HookedModule, "content", slowly)
    _, whole = command("patch", "cut", stop_at=0, stop=tick)
    assert command("patch", "killed")[1] < 0.7 * whole
    assert_same("killed", "cut")


@dataclass
class Holder:
    values: object
    _cache: dict = field(default_factory=dict)

    @cached_property
    def size(self):
        return len(self.values)


def adder(amount):
    return lambda x: x + amount


def test_the_hash_tells_all_contents_apart():
    matrix = torch.arange(6.0).view(2, 3)
    table = pd.DataFrame({"label": ["a", "b"]})
    values = [
        *(None, 0, 0.0, False, "0", b"0", [], (), {}, set(), [[]], ["a", "b"], ["ab"], [["a"], "b"]),
        *({"a": 1, "b": 2}, {"a": 2, "b": 1}, {1, 2}, {1, 3}),
        *(matrix, matrix.T, matrix.view(3, 2), matrix.flip(0), matrix.double(), matrix.bfloat16(), matrix[0, 1]),
        *(matrix.numpy(), matrix.numpy().T, np.array(["a", None]), np.array(["b", None])),
        *(table, table[::-1], table.rename(columns={"label": "other"}), table.assign(label=["a", "c"])),
        *(hw.Scale(2.0), hw.Scale(3.0), hw.Add(matrix[0]), hw.Add(matrix[1]), Holder([1]), Holder([2])),
        *(adder(1), adder(2), lambda x: x + 1, lambda x: x - 1, partial(max, 1), partial(max, 2), partial(min, 1)),
    ]
    assert len(set(map(content_hash, values))) == len(values)


def test_the_hash_ignores_identity_layout_and_caches():
    matrix = torch.arange(6.0).view(2, 3)
    used = Holder([1])
    used._cache["size"] = used.size
    assert content_hash(used, adder(1)) == content_hash(Holder([1]), adder(1))
    assert content_hash(matrix, matrix) == content_hash(matrix.T.contiguous().T, matrix.clone())
    assert content_hash({"a": 1, "b": 2}) == content_hash({"b": 2, "a": 1})
    assert content_hash(matrix[:, 0]) == content_hash(torch.tensor([0.0, 3.0]))
    with pytest.raises(UnreadableContent):
        content_hash(x for x in range(3))


def test_the_hash_is_that_which_stored_runs_hold():
    assert content_hash([[("W", torch.ones(2))], True, None]) == "f9b84643891bc514d1a28e0f1bbbf750"
