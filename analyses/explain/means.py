"""What replaces a head. One prompt has no mean, so it is taken over other text."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from analyses.explain.question import Question
from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.ids import padded
from interp.measure.recording import finite_activations, outcomes, zero_at_padding
from interp.models.sites import Site, sites
from interp.models.text import TokenizerCodec

PASSAGES = (
    "The ferry left the harbour an hour late, and most of the passengers slept until the coast came into view.",
    "Stir the flour into the melted butter, add 250 ml of milk, and let the sauce thicken over a low heat.",
    '"Did you remember the keys?" she asked. "I thought that you had them," he said, and they both laughed.',
    "The council voted 7 to 4 on Tuesday to repair the old bridge, which has been closed since March 2019.",
    "Plants take in water through their roots and lose it through small openings in their leaves.",
    "def total(prices):\n    return sum(price for price in prices if price > 0)\n",
    "Thanks for your message! We're away this week, but I will send the signed form as soon as I get back.",
    "Neither team scored in the first half. After the break, however, the visitors began to control the game.",
)
_TASK_EXAMPLES = 64
_RANDOM_ROWS = 16


def reference_for(backend: Backend, question: Question, given: Batch | None, seed: int) -> tuple[Batch, str]:
    """The examples to average over, and what to call them."""
    batch = question.batch
    if given is not None:
        return for_model(given, backend.model), "the reference examples"
    if isinstance(backend.model.codec, TokenizerCodec):
        return _passages(backend, backend.model.codec), "a small built-in text"
    if hasattr(batch.codec, "data"):
        examples = batch.codec.data("train", _TASK_EXAMPLES, seed)
        return for_model(examples, backend.model), "training examples of the task"
    shape = (_RANDOM_ROWS, batch.inputs.shape[1])
    tokens = torch.randint(backend.config.d_vocab, shape, generator=torch.Generator().manual_seed(seed))
    copies = replace(batch[[0] * _RANDOM_ROWS], extras=None)
    random = replace(copies, prompts=tokens) if batch.source is None else replace(copies, source=tokens)
    return random, "random tokens, since the model has no tokenizer"


def head_means(backend: Backend, reference: Batch, skip_first: bool) -> dict[Site, Float[Tensor, "head feature"]]:
    """Over all the reference's tokens, but with `skip_first` not those at position 0 of a longer example."""
    heads = sites(backend.config, "z")
    totals: dict[Site, Tensor] = {}
    counts = dict.fromkeys(heads, 0)
    for _, feed, outcome in outcomes(backend, reference, heads):
        for site in heads:
            counted = feed.mask(site.on_source)
            if skip_first:
                counted[:, 0] = counted.sum(1) == 1
            values = zero_at_padding(outcome.activations[site], counted)
            totals[site] = totals.get(site, 0) + values.sum((0, 1), dtype=torch.float64)
            counts[site] += int(counted.sum())
    return {site: finite_activations(totals[site] / counts[site]) for site in heads}


def _passages(backend: Backend, codec: TokenizerCodec) -> Batch:
    """Each is read by itself, as a plain prompt is. An encoder-decoder is given it as its output too."""
    config = backend.config
    rows = [codec.encode(text)[: config.n_ctx] for text in PASSAGES]
    if config.architecture == "masked":
        for row in rows:
            row[len(row) // 2] = codec.special("mask") or 0
    batch = Batch.unanswered(padded(rows), codec, config)
    room = config.n_ctx - batch.prompts.shape[1]
    answers = [codec.encode_answer(text, text)[:room] if config.has_encoder else [0] for text in PASSAGES]
    return replace(batch, answers=padded(answers))
