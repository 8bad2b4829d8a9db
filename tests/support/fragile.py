"""A tiny task, and jobs, that fail on cue. Other processes import this file by name."""

import multiprocessing
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from paths import ROOT

import tasks
from interp.errors import InputError
from interp.models.config import Config

TASK = "fragile:Fragile"
FATAL_STEP = 27


def environment(fuse=None):
    """For a process that can import this file."""
    found = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, Path(__file__).parent))),
        "OMP_NUM_THREADS": "1",
    }
    return found | ({"FRAGILE_FUSE": str(fuse)} if fuse else {})


def blow(fuse):
    """The first process to get here after the fuse was laid is killed."""
    try:
        Path(fuse).unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


class FusedRecipe(tasks.Recipe):
    def rate(self, step):
        if step == FATAL_STEP and "FRAGILE_FUSE" in os.environ:
            blow(os.environ["FRAGILE_FUSE"])
        return super().rate(step)


@dataclass(frozen=True)
class Fragile(tasks.Task):
    """The least of four digits."""

    note: str = ""

    def tokens(self):
        return list("0123456789")

    def config(self):
        return Config(d_vocab=10, n_ctx=4, d_model=16, n_layers=1, n_heads=2, d_head=8, d_mlp=32)

    def recipe(self):
        return FusedRecipe(steps=40, batch_size=32, pool=200, warmup=5, eval_every=8, checkpoint_every=10)

    def draw(self, count, rng):
        return rng.integers(10, size=(count, 4))

    def solve(self, inputs):
        return np.min(inputs, axis=1, keepdims=True)


def fused_logprob(fuse, logits, batch):
    """A metric that kills the first worker to measure it, and spares the process that began the work."""
    if multiprocessing.parent_process():
        blow(fuse)
    return logits[:, 0].log_softmax(-1).gather(1, batch.answers[:, :1])[:, 0]


def perform(job):
    if isinstance(job, Path):
        blow(job)
        return "survived"
    if job == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "refuse":
        raise InputError("not like that")
    if job == "threads":
        return torch.get_num_threads()
    return 12 // job


def contents(folder):
    """Every file of a run folder but its lock and its timing, which may differ between equal runs."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", "timing.json"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
