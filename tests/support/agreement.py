"""The check that the engine, hooks and a plain torch hook agree on an edit."""

import plain_hooks
import torch

from interp import Noise
from interp.backends.choice import choose_backend
from interp.measure.bind import bind
from interp.measure.metrics import LOGPROB
from interp.measure.sweep import sweep


def values(model, batch, edits, executor, metric=LOGPROB):
    """Of each list of edits, on each example."""
    backend = choose_backend(model, batch, executor)
    return sweep(backend, batch, [bind(backend, batch, trial) for trial in edits], [metric]).edited[0]


def assert_all_agree(model, batch, edits):
    engine, hooks = (values(model, batch, edits, executor) for executor in ("engine", "hooks"))
    torch.testing.assert_close(engine, hooks, atol=2e-4, rtol=2e-4)
    for found, trial in zip(hooks, edits, strict=True):
        if not any(isinstance(edit.operation, Noise) for edit in trial):
            torch.testing.assert_close(found, plain_hooks.logprobs(model, batch, trial), atol=2e-4, rtol=2e-4)
    return engine
