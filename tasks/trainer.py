"""The arithmetic of training: initial weights, one step, one evaluation, and all the state that a restart needs."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from interp.data import PAD, Batch, Feed, trimmed
from interp.engine import forward
from interp.engine.weights import State, Weights, shapes
from interp.errors import InputError
from interp.executor import Executor
from interp.metrics import ACCURACY, LOSS
from interp.sweep import sweep
from tasks.optimizers import make_optimizers
from tasks.runs import Spec

_EVALUATED = 1000


class DivergedError(InputError):
    def __init__(self, step: int) -> None:
        super().__init__(f"training diverged: the loss is not finite at step {step}; try a lower lr")


def initial_state(spec: Spec) -> State:
    """From our own generator, so that a seed means the same under every version of torch and TransformerLens."""
    rng, recipe, state = np.random.default_rng([spec.seed, 4]), spec.recipe, {}
    for name, shape in shapes(spec.config).items():
        part = name.rpartition(".")[2]
        if not part.startswith("W_"):
            state[name] = torch.full(shape, float(part == "w"))
            continue
        inputs = shape[0] * shape[1] if part == "W_O" else shape[-2]
        std = recipe.embed_std if part in ("W_E", "W_pos") else recipe.init_std or inputs**-0.5
        state[name] = torch.from_numpy(rng.normal(0, std, shape)).float()
    return spec.task.initialise(state, rng)


class Trainer:
    """Which examples a step sees depends only on the seed and the step, so a restart takes the same path."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.device, self.step = spec, device, 0
        fused = Weights.from_state(spec.config, initial_state(spec)).tensors
        tensors = {name: tensor.to(device).contiguous().clone().requires_grad_() for name, tensor in fused.items()}
        self.weights = Weights(spec.config, tensors)
        self._optimizers = make_optimizers(spec.recipe, tensors)
        pool = spec.task.data("train", spec.recipe.pool, spec.seed)
        pool.check_fits(spec.config)
        self._feed, self._answers = Feed.of(pool, spec.config, device), pool.answers.to(device)
        self._watched: dict[str, Batch] = {
            "train": pool[:_EVALUATED],
            "validation": spec.task.data("validation", _EVALUATED),
        }
        self._order: tuple[int, Tensor] | None = None

    def advance(self) -> float:
        """Take one step, and return the loss before it."""
        recipe, rows, pool = self.spec.recipe, self._rows(), self._feed
        source = None if pool.source is None else trimmed(pool.source[rows])
        tokens, answers = trimmed(pool.tokens[rows]), trimmed(self._answers[rows])
        width = tokens.shape[1] if self.spec.config.architecture == "classifier" else answers.shape[1]
        feed = Feed(tokens, pool.scored[rows, :width], pool.prompt_lengths[rows], source)
        logits = forward.unembed(self.weights, forward.hidden(self.weights, feed), feed)
        loss = functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), ignore_index=PAD)
        tensors = list(self.weights.tensors.values())
        for tensor, gradient in zip(tensors, torch.autograd.grad(loss, tensors), strict=True):
            tensor.grad = gradient.contiguous()
        norm = torch.nn.utils.clip_grad_norm_(tensors, recipe.clip or math.inf, foreach=True)
        if not (loss + norm).isfinite():
            raise DivergedError(self.step)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate(self.step)
            optimizer.step()
        self.step += 1
        return loss.item()

    def evaluate(self) -> dict[str, float]:
        """A row of the history."""
        row: dict[str, float] = {"step": self.step}
        executor = Executor(self.spec.config, self.device, weights=self.weights)
        for name, batch in self._watched.items():
            try:
                with torch.no_grad():
                    loss, accuracy = sweep(executor, batch, [], [LOSS, ACCURACY]).clean.mean(1).tolist()
            except InputError as error:
                raise DivergedError(self.step) from error
            row |= {f"{name}_loss": loss, f"{name}_accuracy": accuracy}
        return row

    def state(self) -> State:
        return {name: tensor.cpu() for name, tensor in self.weights.to_state().items()}

    def snapshot(self) -> dict[str, Tensor]:
        """The weights and the optimizers' moments."""
        tensors = {f"weights/{name}": tensor for name, tensor in self.weights.tensors.items()}
        for which, optimizer in enumerate(self._optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"{which}/{index}/{name}": tensor for name, tensor in moments.items()}
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    def restore(self, step: int, snapshot: dict[str, Tensor]) -> None:
        self.step = step
        with torch.no_grad():
            for name, tensor in self.weights.tensors.items():
                tensor.copy_(snapshot[f"weights/{name}"])
        for which, optimizer in enumerate(self._optimizers):
            moments: dict[int, dict[str, Tensor]] = {}
            for key, tensor in snapshot.items():
                if key.startswith(f"{which}/"):
                    _, index, name = key.split("/")
                    moments.setdefault(int(index), {})[name] = tensor.clone()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def _rows(self) -> Tensor:
        count = len(self._answers)
        size = min(self.spec.recipe.batch_size, count)
        epoch, place = divmod(self.step, count // size)
        if self._order is None or self._order[0] != epoch:
            order = np.random.default_rng([self.spec.seed, 5, epoch]).permutation(count)
            self._order = epoch, torch.from_numpy(order).to(self.device)
        return self._order[1][place * size : (place + 1) * size]
