"""A one-token modular model in the Fourier basis of its operation's group (Nanda et al. 2023).

Sums and differences live in the cycle 0, 1, ..., p - 1. Products and quotients live in the cycle 1, g, g², ... of a
generator g, where a number's place is its discrete logarithm; zero has none, and is left as it is by every edit here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.backends.engine import forward
from interp.backends.engine.weights import Weights
from interp.backends.on_engine import Engine
from interp.errors import InputError
from interp.models.sites import Site
from interp.results.effects import Effects
from tasks.modular import Modular, least_factor
from tasks.training.runs import Run, backend_for

Logits = Float[Tensor, "a b token"]
Part = Literal["restricted", "excluded"]
"""Only the key frequencies and the constant, or everything but the key frequencies."""


@dataclass(frozen=True, eq=False)
class Cycle:
    order: Int[Tensor, " place"]
    """The number at each place."""
    sign: int
    """The answer's place is that of `a`, plus `sign` times that of `b`."""
    generator: int | None = None

    @classmethod
    def of(cls, task: Modular) -> "Cycle":
        p = task.p
        sign = -1 if task.op in ("sub", "div") else 1
        if task.form != "numbers":
            raise InputError(f"the Fourier analysis needs form=numbers, not {task.form}")
        if task.op in ("add", "sub"):
            return cls(torch.arange(p), sign)
        if task.op not in ("mul", "div"):
            raise InputError(
                f"op={task.op} is no group operation, so has no Fourier basis; choose add, sub, mul or div"
            )
        if least_factor(p) < p:
            raise InputError(f"discrete logarithms need a prime modulus, not p={p}")
        generator = next(g for g in range(2, p) if len({pow(g, k, p) for k in range(p - 1)}) == p - 1)
        return cls(torch.tensor([pow(generator, k, p) for k in range(p - 1)]), sign, generator)

    def __len__(self) -> int:
        return len(self.order)

    @property
    def frequencies(self) -> range:
        return range(1, len(self) // 2 + 1)

    def spectrum(self, rows: Float[Tensor, "token feature"]) -> Float[Tensor, " frequency"]:
        """The share of the variance over numbers that each frequency holds, from 1 up."""
        power = torch.fft.fft(rows[self.order].double(), dim=0).abs().square().sum(1)
        folded = power.new_zeros(len(self) // 2 + 1).index_add(0, self._folded(), power)[1:]
        return folded / folded.sum()

    def neuron_spectra(self, neurons: Float[Tensor, "a b neuron"]) -> Float[Tensor, "neuron frequency"]:
        """The share of each neuron's variance in waves of one frequency in `a`, in `b`, or in both. NaN if constant."""
        values = neurons[self.order][:, self.order]
        power = torch.fft.fft2(values - values[0, 0], dim=(0, 1)).abs().square()
        power[0, 0] = 0
        across, down = torch.meshgrid(self._folded(), self._folded(), indexing="ij")
        single = (across == down) | (across == 0) | (down == 0)
        sums = power.new_zeros(len(self) // 2 + 1, power.shape[2])
        sums = sums.index_add(0, across.maximum(down)[single], power[single])
        return (sums[1:] / power.sum((0, 1))).T

    def filtered_rows(self, rows: Float[Tensor, "token feature"], keys: Sequence[int], part: Part) -> Tensor:
        """An embedding with only some frequencies. The rows of other tokens stay."""
        key = torch.isin(self._folded(), torch.tensor(keys, dtype=torch.long))
        kept = key | (self._folded() == 0) if part == "restricted" else ~key
        waves = torch.fft.fft(rows[self.order], dim=0) * kept[:, None]
        return rows.index_copy(0, self.order, torch.fft.ifft(waves, dim=0).real)

    def filtered_logits(self, logits: Logits, keys: Sequence[int], part: Part) -> Logits:
        """Logits with only, or without, the key frequencies' waves in the place of the answer."""
        places = torch.arange(len(self))
        answers = (places[:, None] + self.sign * places) % len(self)
        values = logits[self.order][:, self.order]
        means = values.new_zeros(len(self), values.shape[2]).index_add(0, answers.flatten(), values.flatten(0, 1))
        means /= len(self)  # such waves are constant over the inputs that share an answer, so lie within these means
        kept = Cycle(places, self.sign).filtered_rows(means, keys, part)
        filtered = kept[answers]
        if part == "excluded":
            filtered = filtered + (values - means[answers])
        result = logits.clone()
        result[self.order[:, None], self.order] = filtered
        return result

    def _folded(self) -> Int[Tensor, " place"]:
        """The frequency of each term of a transform: terms k and n - k are one cosine and sine."""
        terms = torch.arange(len(self))
        return terms.minimum(len(self) - terms)


def weights_of(run: Run) -> Weights:
    backend = backend_for(run, run.task.data("test", 1), torch.device("cpu"))
    assert isinstance(backend, Engine)
    return backend.weights


def readout(weights: Weights) -> Float[Tensor, "token neuron"]:
    """What each neuron of the last layer adds to each logit."""
    return weights.tensors["unembed.weight"] @ weights.tensors[f"blocks.{weights.config.n_layers - 1}.mlp.out.weight"]


def key_frequencies(cycle: Cycle, weights: Weights) -> list[int]:
    """From the weights alone: those with more than an even share of the map from neurons to logits."""
    shares = cycle.spectrum(readout(weights))
    return [frequency for frequency, share in zip(cycle.frequencies, shares, strict=True) if share >= 1 / len(shares)]


def filtered_weights(cycle: Cycle, weights: Weights, keys: Sequence[int], part: Part) -> Weights:
    """The same model, but for the embeddings of numbers."""
    embedding = cycle.filtered_rows(weights.tensors["embed.W_E"], keys, part)
    return Weights(weights.config, weights.tensors | {"embed.W_E": embedding}, weights.unfused)


def logit_table(task: Modular, weights: Weights) -> Logits:
    return _over_table(task, weights, None)


def neuron_table(task: Modular, weights: Weights) -> Float[Tensor, "a b neuron"]:
    """The last layer's activations at `=`."""
    return _over_table(task, weights, Site("neurons", weights.config.n_layers - 1))


def score(task: Modular, logits: Logits, split: Literal["train", "test"]) -> tuple[float, Effects]:
    """The mean loss, and the accuracy with each example's part in it."""
    batch = task.data(split, task.p**2)
    a, b = task.operands(batch.prompts.numpy())
    chosen = logits[a, b].double()
    answers = batch.answers[:, 0]
    return functional.cross_entropy(chosen, answers).item(), Effects.of(chosen.argmax(1) == answers, of_share=True)


@torch.no_grad()
def _over_table(task: Modular, weights: Weights, site: Site | None) -> Tensor:
    found = []

    def record(_: Site, value: Tensor) -> Tensor:
        found.append(value[:, -1].clone())
        return value

    for cells in np.array_split(np.arange(task.p**2), 1 + task.p**2 // 2048):
        feed = task.questions(task.laid_out(*np.divmod(cells, task.p))).feed(weights.config)
        if site is None:
            found.append(forward.unembed(weights, forward.hidden(weights, feed), feed)[:, 0])
        else:
            forward.hidden(weights, feed, record, {site})
    return torch.cat(found).unflatten(0, (task.p, task.p))
