"""An analysis whose examples are spread over workers gives the result of one process."""

import multiprocessing
import shutil
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pandas as pd
import pytest
import torch
from command_inputs import COMMANDS, write_inputs
from command_lines import run
from fragile import environment, fused_logprob
from models import random_batch, random_model
from pretend_gpu import pretend_gpu

import headwise as hw
from analyses.cli import run as cli
from interp import jobs
from interp.backends.engine import forward
from interp.measure import workers
from interp.measure.metrics import LOGIT_DIFF
from interp.measure.reader import Reader
from interp.measure.shipping import Port
from interp.measure.workers import Workers
from interp.models.describe import describe
from interp.models.opening import open_model
from tasks.training.runs import load, model_state

SPREAD = {name: COMMANDS[name] for name in ("ablate", "neurons", "circuit", "features")} | {
    "hooks": "ablate --method resample --executor hooks --components L0H1,L1H0",
    "texts": "ablate --metric contains_answer --components L0H0,L0H1,L1H0",
    "trace": "trace --subject who --draws 2",
}


class Three(jobs._ThisProcess):
    """Three workers with no processes. They have a model of their own, and all that they get and give is pickled."""

    size = 3
    rows = 0

    def _replies(self, function, pieces):
        self.rows += sum(map(len, pieces))
        return reversed(list(super()._replies(function, pieces)))


@pytest.fixture(autouse=True)
def _nothing_open(monkeypatch):
    monkeypatch.setattr(workers, "_OPEN", {})
    monkeypatch.setattr("interp.report.page.get_plotlyjs", str)


@pytest.fixture(scope="module")
def inputs(family, tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), family("llama"))


def assert_same(found, expected):
    tables = (table.sort_values("component", kind="stable", ignore_index=True) for table in (found, expected))
    pd.testing.assert_frame_equal(*tables, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["ablate", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SPREAD)[1:])])
def test_a_command(name, inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    technique, *flags = SPREAD[name].split()
    pool = Three()
    opened = []
    open_copy = cli._workers_copy
    monkeypatch.setattr(cli, "open_pool", lambda *_, **__: nullcontext(pool))
    monkeypatch.setattr(cli, "_workers_copy", lambda job: opened.append(job) or open_copy(job))
    for out, more in (("alone", []), ("spread", ["--workers", 3])):
        assert run(technique, "model", "--data", "data.csv", *flags, *more, "--out", out) == 0
    assert pool.rows and len(opened) == 1
    assert_same(pd.read_csv("spread/scores.csv"), pd.read_csv("alone/scores.csv"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_means_and_every_edit_are_measured_by_workers(device):
    model = random_model()
    batch = random_batch(describe(model), rows=10, answer=2)
    expected = hw.ablate(model, batch, metric="logit_diff").to_frame()
    pool = Three()
    with pretend_gpu() if device == "cuda" else nullcontext():
        spread = Workers(pool, model.to(device), lambda: random_model().to(device)).model
        found = hw.ablate(spread, batch, metric="logit_diff").to_frame()
    assert pool.rows >= 2 * len(batch)
    assert_same(found, expected)


def test_a_worker_runs_a_system_prompt_once_for_all_its_pieces():
    opener = partial(random_model, n_ctx=80)
    own = torch.randint(11, (6, 4), generator=torch.Generator().manual_seed(0))
    batch = hw.Batch.from_tokens(torch.cat([torch.arange(60).expand(6, -1) % 11, own], 1), [1] * 6)
    expected = hw.ablate(opener(), batch, positions=-1, executor="hooks").to_frame()
    with mock.patch.object(forward, "hidden", wraps=forward.hidden) as passes:
        found = hw.ablate(Workers(Three(), opener(), opener).model, batch, positions=-1).to_frame()
    whole = [call for call in passes.call_args_list if not call.kwargs.get("opening")]
    assert len(whole) == 2 < passes.call_count - 4  # once in the command, and once in the worker
    assert_same(found, expected)


def test_a_worker_with_other_weights_is_refused():
    model, other = random_model(), random_model()
    with torch.no_grad():
        next(other.parameters()).add_(1)
    with pytest.raises(hw.InputError, match="a worker has other weights"):
        hw.ablate(Workers(Three(), model, lambda: other).model, random_batch(describe(model)))


def test_an_edited_model_is_analysed_where_its_edit_is():
    model = random_model()
    batch = random_batch(describe(model))
    spread = Workers(Three(), model, random_model).model
    with hw.edited(model, hw.Edit("L0H0", hw.Scale(-3))):
        assert_same(hw.ablate(spread, batch).to_frame(), hw.ablate(model, batch).to_frame())


def test_a_workers_error_is_raised_as_it_is(monkeypatch):
    model = random_model()
    monkeypatch.setattr(Reader, "scores", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="In a worker"):
        hw.ablate(Workers(Three(), model, random_model).model, random_batch(describe(model)))


def test_constants_keep_their_identity_and_a_view_travels_alone():
    here, there = (Port(open_model(random_model())) for _ in range(2))
    packed = here.pack((LOGIT_DIFF, here.model, torch.ones(1000, 1000)[0]))
    metric, model, row = there.unpack(packed)
    assert metric is LOGIT_DIFF and model is there.model and row.sum() == 1000 and len(packed) < 10_000


@pytest.mark.parametrize(("device", "expected"), [("cuda", [1, 0, 1]), ("cuda:1", []), ("cpu", [])])
def test_local_workers_take_the_gpus_in_turn_after_the_commands_own(device, expected, monkeypatch):
    given = cli.parser_for("ablate").parse_args(["MODEL", "--device", device])
    taken = []
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(cli.OpenedModel, "open", lambda *_, **__: cli.OpenedModel(None, None, given))
    with pretend_gpu():
        for number in range(3):
            monkeypatch.setattr(jobs, "_worker_number", number)
            cli._workers_copy(cli.first_job("ablate", given, ""))
    assert taken == expected


@pytest.mark.slow
@pytest.mark.parametrize("where", ["processes", "cluster"])
def test_a_killed_workers_rows_are_done_again(where, addition_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    trained = load(addition_run)
    opener = partial(model_state, trained, torch.device("cpu"))
    data = trained.task.data("test", 24)
    fuse = tmp_path / "fuse"
    metric = partial(fused_logprob, fuse)
    expected = hw.ablate(opener(), data, metric=metric).to_frame()
    fuse.touch()
    cluster = nullcontext()
    if where == "cluster":
        local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
        local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
        cluster = pytest.importorskip("distributed").LocalCluster(n_workers=2, threads_per_worker=1, **local)
    with cluster as started:
        place = (1, None) if started is None else (None, started.scheduler_address)
        with jobs.open_pool(*place, one_task=True) as pool:
            found = hw.ablate(Workers(pool, opener(), opener).model, data, metric=metric).to_frame()
    assert not fuse.exists() and (where == "cluster" or not multiprocessing.active_children())
    assert_same(found, expected)
