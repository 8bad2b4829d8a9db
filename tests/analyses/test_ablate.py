"""Ablation against hook loops written as a TransformerLens user would write them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import random_batch, random_model

from analyses.ablate import ablate, ablate_heads, ablated, prune_heads
from analyses.common.ablation import donors
from interp import Batch, InputError
from interp.models.describe import describe
from interp.models.lens import major_version
from interp.models.tokens import lengths, unpadded

pytestmark = pytest.mark.lens
HEADS = [(layer, head) for layer in range(2) for head in range(2)]


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def even(model):
    return random_batch(describe(model), rows=10, ragged=False)


def z_name(layer):
    return f"blocks.{layer}.attn.hook_z"


def logit_diff(logits, batch):
    return (logits[:, -1].gather(1, batch.answers) - logits[:, -1].gather(1, batch.wrong)).mean().item()


def with_heads_replaced(model, tokens, heads, value, where=slice(None)):
    def hook_for(layer, head):
        def replace_head(z, hook):
            z = z.clone()
            z[:, where, head] = value(layer).expand_as(z)[:, where, head]
            return z

        return z_name(layer), replace_head

    with torch.no_grad():
        return model.run_with_hooks(tokens, fwd_hooks=[hook_for(*head) for head in heads])


def replacement(model, batch, method):
    cache = model.run_with_cache(batch.corrupt if method == "resample" else batch.prompts)[1]
    reduce = {"zero": torch.zeros_like, "mean": lambda z: z.mean(0), "resample": lambda z: z}[method]
    return lambda layer: reduce(cache[z_name(layer)])


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("positions", [None, [1, -1]])
@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_each_head(model, even, method, positions, executor):
    scores = ablate_heads(model, even, method=method, positions=positions, executor=executor)
    before, value = logit_diff(model(even.prompts), even), replacement(model, even, method)
    after = [with_heads_replaced(model, even.prompts, [head], value, positions or slice(None)) for head in HEADS]
    assert scores.baseline == pytest.approx(before, abs=1e-5)
    assert scores.to_frame().effect.tolist() == pytest.approx([before - logit_diff(x, even) for x in after], abs=1e-5)
    assert scores.to_frame().component.tolist() == ["L0H0", "L0H1", "L1H0", "L1H1"]


def test_a_group_is_ablated_at_once_and_an_mlp_by_its_output(model, even):
    before = logit_diff(model(even.prompts), even)
    both = with_heads_replaced(model, even.prompts, [(0, 1), (1, 0)], replacement(model, even, "mean"))
    assert ablate(model, even, groups="L0H1,L1H0")["L0H1+L1H0"] == pytest.approx(
        before - logit_diff(both, even), abs=1e-5
    )
    without = model.run_with_hooks(even.prompts, fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: x * 0)])
    assert ablate(model, even, components="mlps", method="zero")["L0.mlp"] == pytest.approx(
        before - logit_diff(without, even), abs=1e-5
    )


def test_ragged_rows_are_lined_up_at_their_ends_and_the_bos_is_neither_counted_nor_edited(family):
    model = family("gpt2").model
    batch = replace(Batch.from_tokens([[0, 9, 8, 7], [0, 6, 5]], [20, 21]), codec=model.headwise_codec)
    fed = [torch.tensor([unpadded(row)]) for row in batch.prompts]
    long, short = (model.run_with_cache(tokens)[1][z_name(0)][0, 1:] for tokens in fed)
    mean = (long + torch.cat([short.mean(0, keepdim=True), short])) / 2
    after = [
        with_heads_replaced(model, tokens, [(0, 2)], lambda _, own=own: torch.cat([own[:1], own]), slice(1, None))
        for tokens, own in zip(fed, (mean, mean[1:]), strict=True)
    ]
    scores = ablate_heads(model, batch, heads="L0H2")
    expected = np.mean([x[0, -1].log_softmax(0)[answer].item() for x, answer in zip(after, (20, 21), strict=True)])
    assert scores.baseline - scores["L0H2"] == pytest.approx(expected, abs=1e-5)


def test_means_can_come_from_other_examples_and_a_metric_from_the_user(model, even):
    def first_logit(logits, batch):
        return logits[:, 0, 0]

    other = random_batch(describe(model), seed=5, ragged=False)
    after = with_heads_replaced(model, even.prompts, [(1, 1)], replacement(model, other, "mean"))
    scores = ablate_heads(model, even, reference=other, metric=first_logit)
    assert scores.summary["metric"] == "first_logit"
    assert scores.baseline - scores["L1H1"] == pytest.approx(after[:, -1, 0].mean().item(), abs=1e-5)


def test_a_donor_is_another_example_of_the_same_length(model):
    batch = random_batch(describe(model), rows=30)
    chosen = donors(batch, seed=0)
    assert (chosen != torch.arange(30)).all()
    assert torch.equal(lengths(batch.prompts)[chosen], lengths(batch.prompts))


def test_the_context_manager_ablates_and_then_lets_go(model, even):
    untouched = model(even.prompts)
    expected = with_heads_replaced(model, even.prompts, [(0, 1), (1, 0)], replacement(model, even, "mean"))
    with pytest.raises(ZeroDivisionError), ablated(model, ["L0H1", "L1H0"], reference=even):
        model.run_with_cache(even.prompts)  # which clears every hook that is not permanent
        found = model(even.prompts)
        raise ZeroDivisionError
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert torch.equal(model(even.prompts), untouched)


@pytest.mark.skipif(major_version() > 3, reason="needs HookedTransformer's cache")
def test_the_context_manager_counts_positions_past_cached_keys(model, even):
    from transformer_lens import TransformerLensKeyValueCache

    cache = TransformerLensKeyValueCache.init_cache(model.cfg, "cpu", len(even))
    with ablated(model, "L0H0,L1.mlp", reference=even, positions=[1, 3]):
        whole = model(even.prompts)
        pieces = [model(x, past_kv_cache=cache, attention_mask=x * 0 + 1) for x in even.prompts.split([2, 1, 2], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-5, rtol=0)
    assert not torch.allclose(whole, model(even.prompts), atol=1e-2)


def test_pruning_is_greedy_on_validation_data_and_measured_on_the_rest(model, even):
    validation = random_batch(describe(model), rows=10, seed=7, ragged=False)
    value, order, expected = replacement(model, validation, "mean"), [], []

    def score(batch, heads):
        return logit_diff(with_heads_replaced(model, batch.prompts, heads, value), batch)

    while len(order) < 4:
        order.append(max((h for h in HEADS if h not in order), key=lambda h: score(validation, [*order, h])))
        expected.append(score(even, order))
    table, before = prune_heads(model, even, validation=validation).to_frame(), score(even, [])
    assert table.component.tolist() == [f"L{layer}H{head}" for layer, head in order]
    assert table.measured.tolist() == pytest.approx(expected, abs=1e-5)
    singly = before - np.cumsum([before - score(even, [head]) for head in order])
    assert table.predicted.tolist() == pytest.approx(singly, abs=1e-5)


def test_one_example_has_no_interval_and_a_model_near_chance_says_so(model, even):
    assert ablate_heads(model, even[0], method="zero").to_frame()[["low", "high"]].isna().all(axis=None)
    assert "near chance" in ablate_heads(model, even, metric="logprob").warnings[0]
    known = replace(even, answers=model(even.prompts)[:, -1:].argmax(2), wrong=None)
    assert not ablate_heads(model, known, metric="accuracy").warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "L2H0"}, "no component 'L2H0'; it has L0H0 to L1H1"),
        ({"components": "enc.L0H0"}, "no component"),
        ({"method": "median"}, "unknown method"),
        ({"metric": "bleu"}, "unknown metric"),
        ({"positions": [5]}, "no example has position 5"),
        ({"metric": lambda logits, batch: logits.sum()}, "one value per example"),
    ],
)
def test_mistakes_are_named(model, even, options, message):
    with pytest.raises(InputError, match=message):
        ablate(model, even, **options)
