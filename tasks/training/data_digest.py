"""Whether a task still gives the data that a run was trained on. Its settings do not tell: its code can change."""

import hashlib
import json
import math
from dataclasses import replace

import torch

from interp.measure.metrics import LOSS
from interp.measure.sweep import sweep
from tasks.registry import TASKS
from tasks.training.runs import Run, Spec, backend_for
from tasks.training.trainer import EVALUATED
from tasks.translation import Translation

_SAMPLE = 64


def with_digest(spec: Spec) -> Spec:
    """With a hash of the training and validation data, if they come from the user's code or files.

    A task that draws other data each time, because it ignores its `rng`, gets none.
    """
    task = spec.task
    if type(task) in TASKS.values() and not (isinstance(task, Translation) and task.data_):
        return spec
    if not isinstance(task, Translation) and _digest(spec, _SAMPLE) != _digest(spec, _SAMPLE):
        return spec
    return replace(spec, data_digest=_digest(spec, spec.recipe.pool))


def same_data(run: Run, spec: Spec) -> bool:
    """A run that has no hash is asked for the validation loss that its history ends with."""
    if spec.data_digest is None or run.spec.data_digest is not None:
        return spec.data_digest in (None, run.spec.data_digest)
    batch = spec.task.data("validation", EVALUATED)
    loss = sweep(backend_for(run, batch, torch.device("cpu")), batch, [], [LOSS]).clean.mean()
    return math.isclose(float(loss), run.history.validation_loss.iloc[-1], rel_tol=1e-2, abs_tol=1e-4)


def _digest(spec: Spec, pool: int) -> str:
    digest = hashlib.sha256(json.dumps(list(map(str, spec.task.tokens()))).encode())
    for batch in (spec.task.data("train", pool, spec.seed), spec.task.data("validation", min(pool, EVALUATED))):
        for rows in (batch.inputs, batch.answers):
            digest.update(str(tuple(rows.shape)).encode() + rows.numpy().astype("<i8").tobytes())
    return digest.hexdigest()
