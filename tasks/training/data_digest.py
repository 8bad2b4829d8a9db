"""Whether a task would still train the run that it once did. Its settings do not tell: its code can change."""

import hashlib
import json
import math
import random
from dataclasses import replace
from types import FunctionType

import numpy as np
import torch

from interp.content import UnreadableContent, content_hash
from interp.measure.metrics import LOSS
from interp.measure.sweep import sweep
from tasks.recipe import Recipe
from tasks.registry import TASKS
from tasks.task import Task
from tasks.training.runs import Run, Spec, backend_for, model_state
from tasks.training.trainer import EVALUATED, Trainer, initial_state, torch_threads
from tasks.translation import Translation

_SAMPLE = 64


def with_digest(spec: Spec) -> Spec:
    """With hashes of all that training takes from the user's code or files: data, initial weights and schedule.

    What comes out differently each time, because it ignores its `rng`, is stood for by the code that makes it.
    """
    if spec.data_digest or spec.code_digest:
        return spec
    task = spec.task
    if type(task) in TASKS.values():
        if not isinstance(task, Translation):
            return replace(spec, data_digest=_digest(spec, _SAMPLE))  # tells when a release draws other examples
        if task.data_:
            return replace(spec, data_digest=_digest(spec, spec.recipe.pool))
        return spec
    repeats = isinstance(task, Translation) or _digest(spec, _SAMPLE) == _digest(spec, _SAMPLE)
    schedule_code = True if type(spec.recipe) is Recipe else type(spec.recipe)  # stored hashes have True for none
    data_code = True if repeats else type(task)
    code = [_start(spec), schedule_code, data_code]
    data_digest = _digest(spec, spec.recipe.pool) if repeats else None
    return replace(spec, data_digest=data_digest, code_digest=_code_digest(code))


def same_data(run: Run, spec: Spec) -> bool:
    """A run that has no hash is asked for the validation loss that its history ends with."""
    if spec.data_digest is None or run.spec.data_digest is not None:
        return spec.data_digest in (None, run.spec.data_digest)
    return still_scores(run, spec)


def same_start(run: Run, spec: Spec) -> bool:
    """A run that has no hash is asked for its first checkpoint. Without one, only our own start is taken on trust."""
    if spec.code_digest is None or run.spec.code_digest is not None:
        return spec.code_digest in (None, run.spec.code_digest)
    if not _has_own_start(spec) or isinstance(_start(spec), FunctionType):
        return True
    if 0 not in run.steps:
        return False
    stored = model_state(run.at(0), torch.device("cpu")).tensors()
    fresh = Trainer(spec, torch.device("cpu")).state()
    return all(stored[name].allclose(tensor, atol=1e-6) for name, tensor in fresh.items())


def _has_own_start(spec: Spec) -> bool:
    return type(spec.task).initialise is not Task.initialise


def still_scores(run: Run, spec: Spec) -> bool:
    """Whether the run's validation loss, measured again, is the one that its history ends with."""
    batch = spec.task.data("validation", EVALUATED)
    loss = sweep(backend_for(run, batch, torch.device("cpu")), batch, [], [LOSS]).clean.mean()
    return math.isclose(float(loss), run.history.validation_loss.iloc[-1], rel_tol=1e-2, abs_tol=1e-4)


def _start(spec: Spec) -> object:
    """The initial weights, if they are the task's own; or its `initialise`, if they differ each time."""
    if not _has_own_start(spec):
        return None
    with torch.random.fork_rng(devices=[]), torch_threads(1):
        first = sorted(initial_state(spec).items())
        second = sorted(initial_state(spec).items())
    if content_hash(first) == content_hash(second):
        return first
    return type(spec.task).initialise


def _code_digest(code: object) -> str | None:
    """A generator that the code names is in another state each time, and is left out."""
    generators = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
    try:
        return content_hash(code, stand_in=lambda value: None if isinstance(value, generators) else value)
    except UnreadableContent:
        return None


def _digest(spec: Spec, pool: int) -> str:
    digest = hashlib.sha256(json.dumps(list(map(str, spec.task.tokens()))).encode())
    for batch in (spec.task.data("train", pool, spec.seed), spec.task.data("validation", min(pool, EVALUATED))):
        for rows in (batch.inputs, batch.answers):
            digest.update(str(tuple(rows.shape)).encode() + rows.numpy().astype("<i8").tobytes())
    return digest.hexdigest()
