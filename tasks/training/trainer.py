"""The arithmetic of training: initial weights, one step, one evaluation, and all the state that a restart needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from interp.backends.engine import forward
from interp.backends.engine.layout import Callback
from interp.backends.engine.weights import Weights
from interp.backends.on_engine import Engine
from interp.data.batch import Batch
from interp.devices import keep_freed_memory
from interp.errors import InputError
from interp.measure.metrics import ACCURACY, LOSS
from interp.measure.sweep import sweep
from interp.models.feed import Feed
from interp.models.sites import Site, sites
from interp.models.tokens import PAD, lengths, trimmed
from interp.models.weight_names import State, shapes
from tasks.training.optimizers import make_optimizers
from tasks.training.runs import Spec

EVALUATED = 1000
"""How many examples of each split a row of the history is measured on."""
_LOGITS_AT_ONCE = 1_500_000
"""More than this are taken in parts, which stay in the processor's cache, and with no padding."""


class DivergedError(InputError):
    def __init__(self, step: int) -> None:
        super().__init__(f"training diverged: the loss is not finite at step {step}; try a lower lr")


def initial_state(spec: Spec) -> State:
    """From our own generator, so that a seed means the same under every version of torch and TransformerLens."""
    rng = np.random.default_rng([spec.seed, 4])
    recipe = spec.recipe
    state = {}
    for name, shape in shapes(spec.config).items():
        part = name.rpartition(".")[2]
        if not part.startswith("W_"):
            state[name] = torch.full(shape, float(part == "w"))
            continue
        inputs = shape[0] * shape[1] if part == "W_O" else shape[-2]
        std = recipe.init_std or inputs**-0.5
        if part in ("W_E", "W_pos"):
            std = recipe.embed_std
        state[name] = torch.from_numpy(rng.normal(0, std, shape)).float()
    return spec.task.initialise(state, rng)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sums are split among threads, so a run keeps the number that it began with."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _is_bias(name: str) -> bool:
    return name.rpartition(".")[2] in ("bias", "b")


class Trainer:
    """Which examples a step sees depends only on the seed and the step, so a restart takes the same path."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.step = 0
        keep_freed_memory()
        fused = Weights.from_state(spec.config, initial_state(spec), fused=True).tensors
        tensors = {name: tensor.to(device).contiguous().clone().requires_grad_() for name, tensor in fused.items()}
        if spec.recipe.tied:
            del tensors["unembed.weight"]
            tensors["embed.W_E"].data /= spec.config.d_model**0.5
        self._tensors = tensors
        self._trained = {name: tensor for name, tensor in tensors.items() if spec.recipe.biases or not _is_bias(name)}
        self._optimizers = make_optimizers(spec.recipe, self._trained)
        pool = spec.task.data("train", spec.recipe.pool, spec.seed)
        pool.check_fits(spec.config)
        self._feed = pool.feed(spec.config, device)
        self._answers = pool.answers.to(device)
        self._watched: dict[str, Batch] = {
            "train": pool[:EVALUATED],
            "validation": spec.task.data("validation", EVALUATED),
        }
        self._order: tuple[int, Tensor] | None = None

    @property
    def weights(self) -> Weights:
        """A tied embedding is trained at the scale of the unembedding, where a step moves it far enough."""
        config = self.spec.config
        tensors = self._tensors
        if self.spec.recipe.tied:
            table = tensors["embed.W_E"]
            tensors = tensors | {"embed.W_E": table * config.d_model**0.5, "unembed.weight": table[: config.outputs]}
        return Weights(config, tensors)

    def advance(self) -> float:
        """Take one step, and return the loss before it."""
        recipe = self.spec.recipe
        loss = self._loss(*self._next_batch())
        tensors = list(self._trained.values())
        gradients = [each.contiguous() for each in torch.autograd.grad(loss, tensors, materialize_grads=True)]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        loss_value, norm_value = torch.stack([loss.detach(), norm]).tolist()
        if not math.isfinite(loss_value + norm_value):
            raise DivergedError(self.step)
        if recipe.clip:
            shrink = recipe.clip / (norm + 1e-6)
            if shrink < 1:
                gradients = [gradient * shrink for gradient in gradients]
        for optimizer in self._optimizers:
            optimizer.step(dict(zip(tensors, gradients, strict=True)), recipe.rate(self.step))
        self.step += 1
        return loss_value

    def evaluate(self) -> dict[str, float]:
        """A row of the history."""
        row: dict[str, float] = {"step": self.step}
        backend = Engine.of_weights(self.weights, self.device)
        for name, batch in self._watched.items():
            try:
                with torch.no_grad():
                    loss, accuracy = sweep(backend, batch, [], [LOSS, ACCURACY]).clean.mean(1).tolist()
            except InputError as error:
                raise DivergedError(self.step) from error
            row |= {f"{name}_loss": loss, f"{name}_accuracy": accuracy}
        return row

    def state(self) -> State:
        return {name: tensor.cpu() for name, tensor in self.weights.to_state().items()}

    def snapshot(self) -> dict[str, Tensor]:
        """The weights and the optimizers' moments."""
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._kept().items()}

    @torch.no_grad()
    def restore(self, step: int, snapshot: dict[str, Tensor]) -> None:
        """A snapshot from before the first step need hold no moments."""
        self.step = step
        for name, tensor in self._kept().items():
            tensor.copy_(snapshot[name] if step or name.startswith("weights/") else torch.zeros(()))

    def _kept(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": tensor for name, tensor in self._tensors.items()}
        for which, optimizer in enumerate(self._optimizers):
            for index, moments in enumerate(optimizer.moments.values()):
                tensors |= {f"{which}/{index}/{name}": tensor for name, tensor in moments.items()}
        return tensors

    def _next_batch(self) -> tuple[Feed, Tensor]:
        """What this step feeds the model, and its answers."""
        pool = self._feed
        drawn = partial(torch.index_select, dim=0, index=self._rows())
        source = None if pool.source is None else trimmed(drawn(pool.source))
        tokens = trimmed(drawn(pool.tokens))
        answers = trimmed(drawn(self._answers))
        width = answers.shape[1]
        if self.spec.config.architecture == "classifier":
            width = tokens.shape[1]
        return Feed(tokens, drawn(pool.scored)[:, :width], drawn(pool.prompt_lengths), source), answers

    def _loss(self, feed: Feed, answers: Tensor) -> Tensor:
        weights = self.weights
        config = self.spec.config
        hidden = forward.hidden(weights, feed, *self._dropout())
        smoothing = self.spec.recipe.label_smoothing
        cross_entropy = partial(functional.cross_entropy, ignore_index=PAD, label_smoothing=smoothing)
        if answers.numel() * config.outputs <= _LOGITS_AT_ONCE or not config.generates:
            return cross_entropy(forward.unembed(weights, hidden, feed).flatten(0, 1), answers.flatten())
        real = answers != PAD
        size = max(1, _LOGITS_AT_ONCE // config.outputs)
        parts = zip(hidden[real].split(size), answers[real].split(size), strict=True)
        losses = (cross_entropy(weights.linear("unembed", x), y, reduction="sum") for x, y in parts)
        return sum(losses) / real.sum()

    def _dropout(self) -> tuple[Callback | None, set[Site] | None]:
        rate = self.spec.recipe.dropout
        config = self.spec.config
        if not rate:
            return None, None
        rng = np.random.default_rng([self.spec.seed, 6, self.step])

        def dropped(site: Site, value: Tensor) -> Tensor:
            kept = torch.from_numpy(rng.integers(2**16, size=value.shape, dtype=np.uint16) >= rate * 2**16)
            return value * (kept.to(self.device) / (1 - rate))

        embeddings = [site for site in sites(config, "resid_pre") if site.layer == 0]
        return dropped, {*embeddings, *sites(config, "attn_out"), *sites(config, "mlp_out")}

    def _rows(self) -> Tensor:
        count = len(self._answers)
        size = min(self.spec.recipe.batch_size, count)
        epoch, place = divmod(self.step, count // size)
        if self._order is None or self._order[0] != epoch:
            rng = np.random.default_rng([self.spec.seed, 5, epoch])
            order = rng.permutation(count)[: count // size * size]
            if self.spec.recipe.bucket:
                longer = lengths(self._feed.tokens).maximum(lengths(self._feed.side(True))).cpu().numpy()[order]
                alike = order[np.argsort(longer + 2 * rng.random(len(order)))].reshape(-1, size)
                order = rng.permutation(alike).ravel()
            self._order = epoch, torch.from_numpy(order).to(self.device)
        return self._order[1][place * size : (place + 1) * size]
