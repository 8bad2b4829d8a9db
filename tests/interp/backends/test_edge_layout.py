"""Edge patching runs the engine's forward pass, so it follows a change to that pass with no change of its own."""

import pytest
import torch
from models import SMALL, random_batch, random_state

from interp.backends.engine import attention, forward
from interp.backends.engine.edge_routes import Routes
from interp.backends.engine.edge_run import EdgeRun
from interp.backends.engine.weights import Weights
from interp.models.config import ExtendedConfig, Extras
from interp.models.graph import Graph
from interp.models.sites import parse

MODELS = {
    "decoder": {},
    "parallel": {"parallel_attn_mlp": True, "positional_embedding_type": "rotary"},
    "grouped-query": {"n_heads": 4, "n_key_value_heads": 2},
    "encoder-decoder": {"architecture": "encoder-decoder", "n_encoder_layers": 2},
    "summary": {"architecture": "encoder-decoder", "n_encoder_layers": 2, "summary": True},
    "post-norms": {"added": Extras(post_norms=True, qk_norm="head", score_cap=2, logit_cap=3, windows=(2, None))},
    "only-post-norms": {"added": Extras(post_norms=True, pre_norms=False, qk_norm="all")},
    "classifier": {"architecture": "classifier", "d_vocab_out": 2, "attention_dir": "bidirectional"},
}


def square_queries_and_keys(monkeypatch):
    original = attention.mixed_values

    def mixed_values(w, site, q, k, *rest):
        return original(w, site, *(x * x for x in (q, k)), *rest)

    monkeypatch.setattr(attention, "mixed_values", mixed_values)


def squash_the_mlp(monkeypatch):
    original = Weights.linear

    def linear(w, name, *args, **kwargs):
        x = original(w, name, *args, **kwargs)
        return x.tanh() if name.endswith("mlp.out") else x

    monkeypatch.setattr(Weights, "linear", linear)


def shift_the_stream_between_blocks(monkeypatch):
    original = forward.block

    def block(w, site, *rest):
        x = original(w, site, *rest)
        return x if site.stack == "enc" else x + torch.linspace(-1, 1, x.shape[-1])

    monkeypatch.setattr(forward, "block", block)


@pytest.mark.parametrize("change", [square_queries_and_keys, squash_the_mlp, shift_the_stream_between_blocks])
@pytest.mark.parametrize("model", MODELS)
def test_edges_follow_a_change_to_the_forward_pass(model, change, monkeypatch):
    """Cutting all of a sender's edges is a patch of that sender, and their attributions add up to its own."""
    config = ExtendedConfig(**SMALL | MODELS[model])
    w = Weights.from_state(config, {name: x.double() for name, x in random_state(config).items()})
    batch, graph = random_batch(config, ragged=False), Graph(config)
    clean, corrupt = batch.feed(config), batch.corrupted().feed(config)

    def logits(feed, callback=None):
        return forward.unembed(w, forward.hidden(w, feed, callback), feed)

    def patched(sender, amount):
        def patch(site, x):
            if site != sender.site:
                return x
            chosen = 1 if sender.head is None else (torch.arange(config.n_heads) == sender.head)[:, None]
            return x + amount * chosen * (cache[site] - x)

        return logits(clean, patch)

    original, cache = logits(clean), {}
    change(monkeypatch)
    assert not torch.allclose(logits(clean), original, atol=1e-2)

    run = EdgeRun(w, graph, clean, corrupt, None)

    def with_edges(mask):
        return run.logits(*run.hidden([Routes(graph, mask)]))

    scores, clean_logits = run.attribution(lambda x, _: x[..., 0].sum(), [1.0])
    torch.testing.assert_close(clean_logits, logits(clean))
    torch.testing.assert_close(run.corrupt_logits, logits(corrupt))
    torch.testing.assert_close(with_edges(graph.full & False), logits(corrupt, cache.setdefault))
    for index, name in enumerate(graph.senders):
        if not name.endswith("embed"):
            (sender,) = parse(name, config)
            others = graph.full & (torch.arange(len(graph.senders)) != index)
            torch.testing.assert_close(with_edges(others), patched(sender, 1))
            amount = torch.zeros((), dtype=torch.float64, requires_grad=True)
            patched(sender, amount)[..., 0].sum().backward()
            torch.testing.assert_close(scores[:, index].sum(), -amount.grad)


@pytest.mark.parametrize("model", MODELS)
def test_shares_of_0_and_1_are_a_circuit_and_their_gradient_is_the_slope(model):
    config = ExtendedConfig(**SMALL | MODELS[model])
    w = Weights.from_state(config, {name: x.double() for name, x in random_state(config).items()})
    batch, graph = random_batch(config, ragged=False), Graph(config)
    run = EdgeRun(w, graph, batch.feed(config), batch.corrupted().feed(config), None)
    shares, way = torch.rand(2, *graph.full.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mask = graph.full & (shares < 0.7)
    torch.testing.assert_close(run.weighted_logits(mask.double()), run.logits(*run.hidden([Routes(graph, mask)])))

    run.weighted_logits(shares.requires_grad_())[..., 0].sum().backward()
    above, below = (run.weighted_logits(shares + step * way)[..., 0].sum() for step in (1e-7, -1e-7))
    assert (shares.grad * way).sum().item() == pytest.approx((above - below).item() / 2e-7, rel=1e-4)
