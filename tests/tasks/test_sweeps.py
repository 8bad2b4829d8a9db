import json
import signal
import socket
import statistics
import subprocess
import sys

import pandas as pd
import pytest
from fragile import TASK, contents, environment
from paths import ROOT

import tasks
from interp import jobs as runner
from tasks.__main__ import main
from tasks.training.grid import Grid, read_grid
from tasks.training.trainer import Trainer

GRID = f'task = "{TASK}"\nseeds = [0, 1]\n[grid]\noptimizer = ["adamw", "muon"]\n[set]\nlr = 0.01\n'


def sweep(folder, text, *options):
    (folder / "grid.toml").write_text(text)
    return main(["sweep", str(folder / "grid.toml"), "--out", str(folder / "out"), *(options or ["--workers", "0"])])


def results(folder):
    return pd.read_csv(folder / "out/results.csv", float_precision="round_trip")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    assert sweep(folder, GRID) == 0
    return folder


def test_each_row_is_the_run_that_train_gives(calm, tmp_path):
    table = results(calm)
    assert list(zip(table.optimizer, table.seed, strict=True)) == [("adamw", 0), ("adamw", 1), ("muon", 0), ("muon", 1)]
    for row in table.itertuples():
        run = tasks.train(TASK, seed=row.seed, out=tmp_path / row.run, optimizer=row.optimizer, lr=0.01)
        assert contents(tmp_path / row.run) == contents(calm / "out/runs" / row.run)
        assert (row.status, row.accuracy) == ("trained", tasks.evaluate(run).accuracy)
    muon, cell = table.accuracy[2:].tolist(), pd.read_csv(calm / "out/cells.csv").iloc[1].tolist()
    assert cell == pytest.approx(["muon", 2, statistics.mean(muon), statistics.stdev(muon), min(muon), max(muon)])
    assert json.loads((calm / "out/summary.json").read_text())["accuracy"] == pytest.approx(table.accuracy.mean())
    assert f"{table.accuracy.mean():.1%} over 4 runs" in (calm / "out/report.html").read_text()


def test_finished_runs_are_skipped_and_a_grid_can_grow(tmp_path, monkeypatch):
    assert sweep(tmp_path, GRID.replace("[0, 1]", "[0]")) == 0
    first, seeds, advance = results(tmp_path), set(), Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda trainer: seeds.add(trainer.spec.seed) or advance(trainer))
    assert sweep(tmp_path, GRID) == 0
    second = results(tmp_path)
    assert seeds == {1} and second.status.tolist() == ["skipped", "trained"] * 2
    kept = ["run", "accuracy", "cpu_seconds"]
    assert second[::2][kept].to_numpy().tolist() == first[kept].to_numpy().tolist()


def test_runs_of_other_settings_are_neither_counted_nor_overwritten_unasked(tmp_path, capsys):
    text = f'task = "{TASK}"\n[set]\nsteps = '
    assert sweep(tmp_path, text + "4") == 0
    assert sweep(tmp_path, text + "5") == 2
    assert "steps=4, not 5" in capsys.readouterr().err and results(tmp_path).accuracy.isna().all()
    assert sweep(tmp_path, text + "5", "--workers", "0", "--overwrite") == 0
    assert results(tmp_path).steps.tolist() == [5]


def test_a_failed_run_is_named_and_does_not_stop_the_rest(tmp_path, capsys):
    assert sweep(tmp_path, f'task = "{TASK}"\n[grid]\nlr = [1e30, 0.01]\nsteps = [6]\nclip = ["none"]') == 2
    message = capsys.readouterr().err
    assert "1 of 2 runs failed: clip-none_lr-1e+30_steps-6_seed-0 (training diverged" in message
    assert results(tmp_path).status.tolist() == ["failed", "trained"]
    assert "the means leave them out" in (tmp_path / "out/report.html").read_text()


def test_text_in_a_grid_stays_text(tmp_path):
    notes = ["../../<b>up</b>", "=1+1", "A", "a"]
    assert sweep(tmp_path, f'task = "{TASK}"\n[grid]\nnote = {json.dumps(notes)}\n[set]\nsteps = 1') == 0
    assert results(tmp_path).note.tolist() == ["../../<b>up</b>", "'=1+1", "A", "a"]
    assert len({path.name.lower() for path in (tmp_path / "out/runs").iterdir()}) == 4
    assert "<b>up</b>" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("task = ", "grid.toml: Invalid value"),
        ("", "must name a task"),
        ('task = "chess"', "unknown task 'chess'"),
        ('task = "modular"\nseed = 1', "unknown key 'seed'; choose from task, seeds, grid, set"),
        ('task = "modular"\nseeds = 3', "seeds must be a list"),
        ('task = "modular"\nseeds = [0.5]', "whole numbers"),
        ('task = "modular"\nseeds = [-1]', "seed must be a whole number of at least 0"),
        ('task = "modular"\nseeds = [1, 1]', "seed-1 twice"),
        ('task = "modular"\ngrid = [1]', "headed [grid]"),
        ('task = "modular"\n[grid]\np = 97', "p must be a list"),
        ('task = "modular"\n[grid]\np = []', "p must be a list"),
        ('task = "modular"\n[grid]\nlr = [1, 1.0]', "twice"),
        ('task = "modular"\n[grid]\nprime = [97]', "unknown setting 'prime'"),
        ('task = "modular"\n[grid]\np = [97]\n[set]\np = 5', "p cannot be in both"),
        ('task = "modular"\n[grid]\nop = ["add", "div"]\np = [97, 91]', "p=91 is 7 times 13"),
        (f'task = "modular"\nseeds = {list(range(101))}\n[grid]\nsteps = {list(range(100))}', "10,100 runs"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_file_is_refused_before_any_work(text, expected, tmp_path, capsys):
    assert sweep(tmp_path, text) == 2
    message = capsys.readouterr().err
    assert expected in message and message.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_the_example_is_the_24_run_sweep():
    grid = read_grid(ROOT / "examples/modular.toml")
    assert grid == Grid("modular", {"layers": [1, 2], "op": ["add", "sub"], "p": [97, 113]}, {}, [0, 1, 2])
    assert len(grid.points()) == 24


def test_a_scheduler_that_does_not_answer_is_one_message(tmp_path, monkeypatch, capsys):
    pytest.importorskip("distributed")
    monkeypatch.setattr(runner, "CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert sweep(tmp_path, GRID, "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}") == 2
    assert "cannot reach a Dask scheduler" in capsys.readouterr().err


def assert_as_if_nothing_happened(folder, calm):
    table = results(folder)
    assert sorted(table.status) == ["resumed", "trained", "trained", "trained"]
    assert table.cpu_seconds.isna().tolist() == (table.status == "resumed").tolist()
    assert table.accuracy.tolist() == results(calm).accuracy.tolist()
    assert contents(folder / "out/runs") == contents(calm / "out/runs")


@pytest.mark.slow
def test_a_local_worker_killed_midway_changes_nothing(calm, tmp_path, monkeypatch):
    (fuse := tmp_path / "fuse").touch()
    monkeypatch.setenv("FRAGILE_FUSE", str(fuse))
    assert sweep(tmp_path, GRID, "--workers", "2") == 0
    assert_as_if_nothing_happened(tmp_path, calm)


@pytest.mark.slow
def test_a_dask_worker_killed_midway_changes_nothing(calm, tmp_path):
    distributed = pytest.importorskip("distributed")
    (fuse := tmp_path / "fuse").touch()
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=0, protocol="tcp://", **local) as cluster:
        options = [
            "--host=127.0.0.1",
            "--dashboard-address=127.0.0.1:0",
            "--no-dashboard",
            "--no-nanny",
            "--nthreads=1",
        ]
        start = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *options]
        workers = [subprocess.Popen(start, env=environment(fuse), cwd=tmp_path) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=600)
            assert sweep(tmp_path, GRID, "--scheduler", cluster.scheduler_address) == 0
            assert {worker.poll() for worker in workers} == {-signal.SIGKILL, None}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert_as_if_nothing_happened(tmp_path, calm)
