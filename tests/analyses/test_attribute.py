from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from models import answer_length, configs, random_batch, random_model, random_state

from analyses.ablate import ablate
from analyses.attribute import attribute
from interp import Batch
from interp.backends.build import build
from interp.models.describe import describe


def logit_diffs(logits, batch):
    return (logits.gather(1, batch.answers) - logits.gather(1, batch.wrong))[:, 0]


@settings(max_examples=20)
@given(configs())
def test_attributions_add_up_on_any_architecture(config):
    model, batch = build(config, random_state(config)), random_batch(config, answer=answer_length(config, 1))
    whole = ablate(model, batch, components="dec.L0H0" if config.has_encoder else "L0H0", executor="hooks").baseline
    assert attribute(model, batch, total=False).to_frame().effect.sum() == pytest.approx(whole, abs=1e-4)


def test_heads_neurons_and_the_lens_equal_transformer_lens():
    model = random_model(normalization_type="LNPre").requires_grad_(False)
    batch = random_batch(describe(model), ragged=False)
    cache, scores = model.run_with_cache(batch.prompts)[1], attribute(model, batch)
    along = (model.W_U[:, batch.answers[:, 0]] - model.W_U[:, batch.wrong[:, 0]]).T

    def direct(stack):
        return (cache.apply_ln_to_stack(stack, layer=-1, pos_slice=-1) * along).sum(2).mean(1).tolist()

    heads = [scores[f"L{layer}H{head}"] for layer in range(2) for head in range(2)]
    assert heads == pytest.approx(direct(cache.stack_head_results(pos_slice=-1)), abs=1e-5)
    neurons = direct(cache.stack_neuron_results(layer=2, pos_slice=-1))
    assert scores.tables["neurons"].effect.tolist() == pytest.approx(neurons, abs=1e-5)
    streams = [cache["resid_pre", 0], cache["resid_post", 0], cache["resid_post", 1]]
    lens = [logit_diffs(model.unembed(model.ln_final(x))[:, -1], batch).mean().item() for x in streams]
    assert scores.tables["lens"].effect.tolist() == pytest.approx(lens, abs=1e-5)


def test_direct_equals_total_where_nothing_comes_after():
    model = random_model(normalization_type=None, d_mlp=0)
    table = attribute(model, random_batch(describe(model)), method="zero").to_frame().set_index("component")
    assert table.total["L1H0"] == pytest.approx(table.effect["L1H0"], abs=1e-5)
    assert table.direct_lost["L0H0"] == pytest.approx(table.effect["L0H0"], abs=1e-5)
    assert abs(table.total["L0H0"] - table.effect["L0H0"]) > 1e-3


def test_longer_answers_are_explained_where_they_first_differ():
    model = random_model()
    scores = attribute(model, Batch.from_tokens([[1, 2]], [[3, 4, 5]], wrong=[[3, 6]]))
    logits = model(torch.tensor([[1, 2, 3]]))[0, -1]
    assert scores.baseline == pytest.approx((logits[4] - logits[6]).item(), abs=1e-5)
    assert "first token at which the right and wrong answers differ" in scores.finding


def test_without_a_wrong_answer_the_logit_is_centred():
    model = random_model()
    batch = replace(random_batch(describe(model), rows=1), wrong=None)
    logits = model(batch.prompts)[0, -1]
    expected = (logits[batch.answers[0, 0]] - logits.mean()).item()
    assert attribute(model, batch).to_frame().effect.sum() == pytest.approx(expected, abs=1e-5)


def test_under_a_soft_cap_the_total_is_labelled():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    shape = {"n_layers": 1, "d_model": 8, "n_ctx": 8, "d_head": 4, "d_vocab": 11, "attn_only": True}
    model = HookedTransformer(HookedTransformerConfig(**shape, output_logits_soft_cap=0.5, device="cpu"))
    batch = random_batch(describe(model), ragged=False)
    scores = attribute(model, batch, total=False)
    uncapped = 0.5 * (model(batch.prompts)[:, -1] / 0.5).double().atanh()
    assert scores.summary["metric"] == "logit_diff before soft-capping"
    assert scores.to_frame().effect.sum() == pytest.approx(logit_diffs(uncapped, batch).mean().item(), abs=1e-3)
