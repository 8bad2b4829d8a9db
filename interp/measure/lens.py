"""The logit lens: the residual stream after each layer, put through the final norm afresh and unembedded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.engine import forward
from interp.backends.engine.nonlinearities import soft_capped
from interp.backends.engine.weights import Weights
from interp.backends.replayable import Replayable
from interp.data.batch import Batch
from interp.edits.writes import Write
from interp.errors import InputError
from interp.measure.chunked import Rows, Table, fill_table
from interp.measure.decomposition import Readout
from interp.measure.metrics import LOGPROB, Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Component, Site, output_stack
from interp.models.tokens import PAD, at_positions, unpadded

_LOGITS = 12_000_000
"""How many logits of one prompt are held at a time, so that memory does not grow with its length."""
_LOGITS_OF_A_PASS = 64_000_000
"""The same, where each lot takes a forward pass."""


def depths(config: Config) -> list[Component]:
    """The stream before the first layer, and after each."""
    stack = output_stack(config)
    after = [Component(Site("resid_post", layer, stack)) for layer in range(config.n_layers)]
    return [Component(Site("resid_pre", 0, stack), embed=True), *after]


@dataclass(frozen=True, eq=False)
class _Lens:
    """One forward pass, whose stream can be read at any depth."""

    backend: Backend
    feed: Feed
    run: Replayable
    weights: Weights | None
    """The final norm and the unembedding, if they alone give the model's output. If not, its own code is run."""

    @classmethod
    def of(cls, backend: Backend, feed: Feed) -> "_Lens":
        stream = [depth.site for depth in depths(backend.config)]
        run = backend.run(feed, record=stream)
        try:
            lens = cls(backend, feed, run, Readout.of(backend.model).weights)
        except InputError:
            return cls(backend, feed, run, None)
        actual = run.outcome.logits
        gap = (lens.scored(stream[-1]) - actual).abs().max()
        return lens if gap <= 2e-5 * actual.abs().max().clamp(min=0.5) else replace(lens, weights=None)

    def scored(self, site: Site) -> Float[Tensor, "row answer token"]:
        """What the model would give, were this its last layer."""
        if self.weights is None:
            return self._by_own_code(site, self.feed)
        return forward.unembed(self.weights, self._normalised(self.weights, site, self.feed.scored), self.feed)

    def at(self, positions: Int[Tensor, " place"]) -> Iterator[Float[Tensor, "cell token"]]:
        """The first row's logits, depth after depth and a few cells at a time. A classifier's are not pooled."""
        config = self.backend.config
        stream = [depth.site for depth in depths(config)]
        held = _LOGITS_OF_A_PASS if self.weights is None else _LOGITS
        step = max(1, int(self.backend.memory_budget * held) // config.outputs)
        if self.weights is None:
            for site, some in product(stream, positions.split(step)):
                yield self._by_own_code(site, replace(self.feed, scored=some[None]))[0]
            return
        cells = torch.cat([self._normalised(self.weights, site, positions[None])[0] for site in stream])
        for some in cells.split(step):  # several depths share a product, since reading W_U is most of its cost
            yield soft_capped(self.weights.linear("unembed", some), config.extras.logit_cap)

    def _normalised(self, weights: Weights, site: Site, positions: Tensor) -> Tensor:
        return weights.final_norm(at_positions(self.run.outcome.activations[site], positions).to(weights.like.dtype))

    def _by_own_code(self, site: Site, feed: Feed) -> Tensor:
        """A pass in which the stream of this depth takes the place of the last layer's."""
        last = depths(self.backend.config)[-1].site
        stream = self.run.outcome.activations
        if stream[site].shape != stream[last].shape:
            raise InputError(f"the logit lens cannot read this model: {Component(site)} is not as wide as its output")
        real = feed.mask(False)
        write = Write.of_values(last, None, stream[site], real, real)
        return self.backend.run(feed, persistent=[write]).outcome.logits


@torch.no_grad()
def prompt_lens(backend: Backend, batch: Batch, positions: Sequence[int] | None = None) -> pd.DataFrame:
    """For the first example, a row for each depth and position: the top `token` there, and how the answer stands.

    The answer is its first token, and at each position after the prompt, the token that is due there. `answer_rank`
    counts from 1.
    """
    batch = batch[0]
    feed = backend.feed(batch)
    lens = _Lens.of(backend, feed)
    places = torch.tensor(range(feed.tokens.shape[1]) if positions is None else positions, device=backend.device)
    due = (places - feed.prompt_lengths[0] + 1).clamp(min=0)
    answers = places.new_tensor(unpadded(batch.answers[0]))[due].repeat(len(depths(backend.config)))
    parts = []
    for logits in lens.at(places):
        parts.append(_standings(logits, answers[: len(logits)]))
        answers = answers[len(logits) :]
    top, probability, rank, logprob = finite(torch.cat(parts, 1))
    labels = {token: _output_label(backend.config, batch, token) for token in top.long().unique().tolist()}
    rows = pd.MultiIndex.from_product([list(map(str, depths(backend.config))), places.tolist()])
    return rows.to_frame(index=False, name=["component", "position"]).assign(
        token=[labels[token] for token in top.long().tolist()],
        probability=probability.numpy(),
        answer_rank=rank.long().numpy(),
        answer_logprob=logprob.numpy(),
    )


def _standings(logits: Float[Tensor, "place token"], answers: Int[Tensor, " place"]) -> Float[Tensor, "4 place"]:
    """The top token and its probability, and the answer's rank and log-probability."""
    logprobs = logits.log_softmax(1)
    top = logits.argmax(1)
    highest, own = logprobs.gather(1, torch.stack([top, answers], 1)).T
    found = [top, highest.exp(), _ranks(logits, answers), own]
    return torch.stack([values.double() for values in found])


def _ranks(logits: Tensor, answers: Tensor) -> Tensor:
    """Of tokens that tie, the one with the lower id comes first, as in greedy generation."""
    own = logits.gather(-1, answers[..., None])
    earlier = torch.arange(logits.shape[-1], device=logits.device) < answers[..., None]
    return torch.where(earlier, logits >= own, logits > own).count_nonzero(-1) + 1


def _output_label(config: Config, batch: Batch, token: int) -> str:
    return batch.codec.decode([token]) if config.architecture == "classifier" else batch.codec.label(token)


def lens_scores(backend: Backend, batch: Batch, metric: Metric) -> Table:
    """`[3, depth, example]`: the metric, the answer's log-probability, and the rank of its worst token."""
    metrics = [metric, LOGPROB]
    two_runs = needs_two_runs(batch, metrics)
    stream = [depth.site for depth in depths(backend.config)]

    @torch.no_grad()
    def measure(backend: Backend, rows: Rows, wanted: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        reader = Reader(backend, batch[rows], metrics, two_runs, rows)
        lens = _Lens.of(backend, reader.feed)
        answers = reader.answers[: len(rows) * reader.right_answers]
        for number in wanted:
            logits = lens.scored(stream[number])
            ranks = _ranks(logits[: len(answers)], answers.clamp(min=0)).masked_fill(answers == PAD, 1).amax(1)
            ranks = ranks.view(-1, len(rows)).amin(0)  # of several right answers, the best
            yield number, torch.cat([reader.scores(logits, lens.run.outcome.logits), ranks[None]])

    smaller = replace(backend, memory_budget=backend.memory_budget / (1 + two_runs))
    return fill_table(backend, measure, smaller.chunks(batch), (3, len(stream), len(batch)), "Logit lens")
