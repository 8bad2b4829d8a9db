import multiprocessing
import socket
import subprocess
import sys

import pytest
from fragile import environment, perform

import interp.jobs
from interp.errors import InputError
from interp.jobs import run_jobs


def replies(jobs, **where):
    outcomes = sorted(run_jobs(perform, jobs, **where), key=lambda outcome: outcome.index)
    assert [outcome.job for outcome in outcomes] == jobs
    return [outcome.error or outcome.result for outcome in outcomes]


def test_a_failed_job_does_not_stop_the_rest():
    first, refused, crashed, last = replies([4, "refuse", 0, 6], workers=0)
    assert (first, refused, last) == (3, "not like that", 2) and crashed.startswith("ZeroDivisionError: ")


@pytest.mark.slow
def test_a_job_outlives_its_worker_unless_it_kills_every_one(tmp_path, monkeypatch):
    monkeypatch.setattr(interp.jobs, "ATTEMPTS", 2)
    (fuse := tmp_path / "fuse").touch()
    found = replies([fuse, "die", 4, "refuse", "threads"], workers=2)
    assert found == ["survived", "its worker died 2 times, perhaps for lack of memory", 3, "not like that", 1]
    assert not fuse.exists() and not multiprocessing.active_children()


@pytest.mark.slow
def test_workers_die_with_their_parent():
    """The worker shares its parent's output, which therefore ends only when both have gone."""
    script = (
        "import os, time; from interp.jobs import run_jobs\n"
        "outcomes = run_jobs(time.sleep, [3600, 0], workers=2)\n"
        "print(next(outcomes).index, flush=True); os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", script], env=environment(), stdout=subprocess.PIPE, timeout=600)
    assert (ended.returncode, ended.stdout) == (-9, b"1\n")


@pytest.mark.parametrize(
    ("where", "message"),
    [({"workers": -1}, "not -1"), ({"workers": 1, "scheduler": ""}, "not both"), ({"scheduler": " "}, "is empty")],
)
def test_a_bad_choice_of_workers_is_refused(where, message):
    with pytest.raises(InputError, match=message):
        run_jobs(perform, [1], **where)


def test_a_scheduler_without_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with socket.socket() as deaf, pytest.raises(InputError, match=r"headwise\[cluster\]"):
        deaf.bind(("127.0.0.1", 0))
        replies([1], scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_scheduler_with_no_workers_says_so_and_waits_for_one(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(interp.jobs, "IDLE_SECONDS", 0.05)
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp://", **local) as cluster:
        said = []
        monkeypatch.setattr(
            interp.jobs, "print", lambda line, **_: (said.append(line), cluster.scale(1)), raising=False
        )
        assert replies([4, "refuse"], scheduler=cluster.scheduler_address) == [3, "not like that"]
    assert len(said) == 1 and "has no workers" in said[0]
