"""Long work is checked before it starts, saved as it goes, and fitted to the memory that there is."""

import random
import subprocess
import sys
import time
from dataclasses import replace

import command_lines
import pandas as pd
import pytest
import torch
from fragile import environment
from models import random_batch, random_model

import headwise as hw
import interp
import tasks
from analyses.attention import attention
from analyses.attribute import attribute
from interp import InputError
from interp.backends.engine.edge_run import EdgeRun
from interp.backends.engine.replay import EngineRun
from interp.backends.on_engine import Engine
from interp.backends.on_hooks import Hooks
from interp.measure import journal
from interp.measure.reader import Reader
from interp.models.describe import describe


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "run"
    tasks.train("max-digits", out=folder, steps=30, pool=256, checkpoint_every=15, progress=False)
    return folder


def tables(folder):
    return {path.relative_to(folder): pd.read_csv(path) for path in folder.rglob("*.csv")}


def assert_same_results(found, expected):
    assert tables(found).keys() == tables(expected).keys()
    for name, table in tables(expected).items():
        pd.testing.assert_frame_equal(tables(found)[name], table, atol=1e-5, rtol=1e-4)
    assert not (found / ".progress").exists()


class Killed(BaseException):
    pass


@pytest.fixture
def scorings(monkeypatch):
    """Counts the rows of logits that are scored, and ends the program after `fatal`. It saves at every chance."""
    state, scores = {"count": 0, "fatal": None}, Reader.scores

    def counted(*arguments):
        state["count"] += len(arguments[1])
        if state["fatal"] and state["count"] >= state["fatal"]:
            raise Killed
        return scores(*arguments)

    monkeypatch.setattr(Reader, "scores", counted)
    monkeypatch.setattr(journal, "SECONDS", 0)
    monkeypatch.setattr(journal, "_SHARE_OF_TIME", 1e9)
    monkeypatch.setattr("interp.measure.edges.CHUNK_FLOATS", 100_000)
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("ablate", "--prune --metric logprob"),
        ("ablate", "--checkpoints --metric logprob --components all"),
        ("patch", "--by-position"),
        ("circuit", "--steps 1 --exact 3"),
    ],
)
def test_the_same_command_goes_on_from_where_it_was_killed(command, flags, run, scorings, tmp_path):
    def main(out):
        scorings["count"] = 0
        assert (
            command_lines.command(command)([str(run), "--examples", "12", *flags.split(), "--out", str(tmp_path / out)])
            == 0
        )
        return scorings["count"]

    whole = main("whole")
    scorings["fatal"] = int(whole * random.Random(flags).uniform(0.6, 0.9))
    with pytest.raises(Killed):
        main("cut")
    scorings["fatal"] = None
    assert main("cut") < 0.7 * whole
    assert_same_results(tmp_path / "cut", tmp_path / "whole")


def test_progress_is_not_reused_for_other_weights(run, scorings, tmp_path):
    arguments = [str(tmp_path / "model"), "--examples", "12", "--by-position", "--out"]
    tasks.load(run).save(tmp_path / "model")
    scorings["fatal"] = 360
    with pytest.raises(Killed):
        command_lines.command("patch")([*arguments, str(tmp_path / "cut")])
    scorings["fatal"] = None
    assert list((tmp_path / "cut" / ".progress").rglob("*.safetensors"))
    tasks.load(run).at(15).save(tmp_path / "earlier")
    (tmp_path / "model").rename(tmp_path / "later")
    (tmp_path / "earlier").rename(tmp_path / "model")
    assert [command_lines.command("patch")([*arguments, str(tmp_path / out)]) for out in ("cut", "whole")] == [0, 0]
    assert_same_results(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.slow
def test_a_process_killed_at_a_random_moment(run, tmp_path):
    def command(out):
        return [sys.executable, "-m", "analyses.patch", run, "--by-position", "--examples", "6000", "--out", out]

    with subprocess.Popen(command(tmp_path / "cut")) as process:
        while not list(tmp_path.glob("cut/.progress/*/*.safetensors")):
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(random.Random(0).uniform(0, 0.5))
        process.kill()
    assert not (tmp_path / "cut" / "scores.csv").exists()
    assert "Continuing" in subprocess.run(command(tmp_path / "cut"), check=True, capture_output=True, text=True).stderr
    subprocess.run(command(tmp_path / "whole"), check=True)
    assert_same_results(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize("floats", [5000, 10**7])
@pytest.mark.parametrize("analysis", [hw.patch, hw.find_circuit])
def test_a_gap_of_zero_is_found_before_any_edit_is_run(analysis, floats, monkeypatch):
    model = random_model()
    batch = random_batch(describe(model), rows=20)
    monkeypatch.setattr("interp.backends.backend.CACHE_FLOATS", floats)
    monkeypatch.setattr("interp.measure.sweep._WORTH_CHECKING_FIRST", 0)  # as if the edits took long
    monkeypatch.setattr(EngineRun, "_reach", None)
    monkeypatch.setattr(EdgeRun, "__init__", None)
    with pytest.raises(InputError, match="gap so near zero"):
        analysis(model, replace(batch, corrupt=batch.prompts))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in other units elsewhere")
def test_memory_does_not_grow_with_the_number_of_edits():
    """Each position's edit multiplies another number of tokens, and oneDNN keeps a kernel for each."""
    script = """
import resource, torch, headwise as hw
from models import random_model
model = random_model(d_vocab=1000, n_ctx=128, d_model=64, d_head=16, n_heads=4, d_mlp=256)
ids = lambda width, seed: torch.randint(1000, (16, width), generator=torch.Generator().manual_seed(seed))
data = hw.Batch.from_tokens(ids(10, 0), ids(100, 1), wrong=ids(100, 2), corrupt=ids(10, 3))
for positions in ([0, 1, 2], None):
    hw.patch(model, data, components="L0H0", by_position=True, positions=positions)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True, check=True)
    few, all_109 = map(int, done.stdout.split())
    assert all_109 < 1.5 * few


def out_of_cpu_memory():
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1024 bytes.")


def out_of_gpu_memory():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("analysis", "fail"),
    [
        (lambda m, b: hw.ablate(m, b).to_frame(), out_of_gpu_memory),
        (lambda m, b: hw.ablate(m, b, executor="hooks").to_frame(), out_of_cpu_memory),
        (lambda m, b: hw.patch(m, b).to_frame(), out_of_cpu_memory),
        (lambda m, b: attribute(m, b).to_frame(), out_of_cpu_memory),
        (lambda m, b: attention(m, b).to_frame(), out_of_cpu_memory),
        (lambda m, b: hw.find_circuit(m, b, steps=1, exact=1).tables["nodes"].sort_index(), out_of_cpu_memory),
        (lambda m, b: pd.DataFrame(interp.activations(m, b, "L0H0", positions=-1)["L0H0"]), out_of_cpu_memory),
    ],
)
def test_running_out_of_memory_takes_smaller_chunks(analysis, fail, monkeypatch):
    model = random_model()
    batch = random_batch(describe(model), rows=11)
    expected = analysis(model, batch)
    most = 2
    edge_run = EdgeRun.__init__

    def check(feed):
        if len(feed.tokens) > most:
            fail()

    def checked(method):
        return lambda self, feed, *others, **options: check(feed) or method(self, feed, *others, **options)

    for backend in (Engine, Hooks):
        monkeypatch.setattr(backend, "run", checked(backend.run))
        monkeypatch.setattr(backend, "run_beside", checked(backend.run_beside))
    monkeypatch.setattr(EdgeRun, "__init__", lambda *arguments: check(arguments[3]) or edge_run(*arguments))
    pd.testing.assert_frame_equal(analysis(model, batch), expected, atol=1e-4, rtol=1e-3)
    most = 0
    with pytest.raises(InputError, match="too little"):
        analysis(model, batch)
