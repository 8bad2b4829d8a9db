"""`edited` under the calls that users make themselves: padded batches, text, generation, gradients."""

import plain_hooks
import pytest
import torch
from models import random_model

import interp
import tasks
from analyses.ablate import ablated
from interp import Add, Batch, Edit, InputError, Knockout, Mean, Resample, Scale, Zero
from interp.models.lens import major_version
from interp.models.tokens import unpadded

pytestmark = pytest.mark.lens

ROWS = [[5, 9, 8, 7, 6], [5, 6, 4], [5, 9, 3, 3]]
DATA = Batch.from_tokens(ROWS, [1, 2, 3])


def some_edits(model, rows=3):
    vectors = 3 * torch.randn(rows, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    return [
        Edit("L0.resid_pre", Add(vectors), "last"),
        Edit("L0H1.k", Scale(-2), [1, 6]),
        Edit("L0.mlp", Resample(DATA[[1, 2, 0][:rows]]), -2),
        Edit("L1H0", Mean(DATA), [0, -1]),
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_are_each_rows_own_in_a_padded_batch(family, side):
    model = family("gpt2").model
    edits = some_edits(model)
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ROWS], True, padding_side=side)
    with torch.no_grad(), interp.edited(model, edits):
        logits = model(tokens, attention_mask=(tokens > 0).long())
    last = logits[:, -1] if side == "left" else logits[range(3), [4, 2, 3]]
    found = last.log_softmax(1)[range(3), [1, 2, 3]].double()
    torch.testing.assert_close(found, plain_hooks.logprobs(model, DATA, edits), atol=1e-4, rtol=0)


def test_padding_is_recognised_without_a_mask(family):
    model, texts = family("gpt2").model, ["the cat sat on the mat", "a dog"]
    with torch.no_grad(), interp.edited(model, Edit("L0.resid_post", Scale(-1), "last")):
        together, alone = model(model.to_tokens(texts, padding_side="right")), model(texts[1])
    assert alone.shape[1] < together.shape[1]
    torch.testing.assert_close(together[1, : alone.shape[1]], alone[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_models_own_generation(family, name, cache):
    model, one = family(name).model, DATA[:1]
    edits = [*some_edits(model, 1), Edit("L0.pattern", Knockout([0, -2]))]

    def generate():
        options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
        return model.generate(one.prompts, use_past_kv_cache=cache, **options)[:, 5:].tolist()

    with interp.edited(model, *edits):
        made = generate()
    single = [Edit([f"L0H{head}.pattern" for head in range(model.cfg.n_heads)], Knockout([0, -2]))]
    assert made == plain_hooks.greedy(model, one, [*edits[:-1], *single], 4)
    assert made != generate() == plain_hooks.greedy(model, one, [], 4)


@pytest.mark.skipif(major_version() > 3, reason="needs HookedTransformer's cache")
def test_last_stays_at_the_prompt_in_edited_and_follows_the_newest_token_in_ablated():
    from transformer_lens import TransformerLensKeyValueCache

    model, tokens = random_model(), torch.tensor([[1, 2, 3, 4, 5]])

    def in_steps():
        cache = TransformerLensKeyValueCache.init_cache(model.cfg, "cpu", 1)
        return torch.cat(
            [model(x, past_kv_cache=cache, attention_mask=x * 0 + 1) for x in tokens.split([3, 1, 1], 1)], 1
        )

    contexts = interp.edited(model, Edit("L0H0", Zero(), -1)), ablated(model, "L0H0", method="zero", positions=-1)
    for context, positions in zip(contexts, ([2], [2, 3, 4]), strict=True):
        with context:
            found = in_steps()
        with interp.edited(model, Edit("L0H0", Zero(), positions)):
            torch.testing.assert_close(found, model(tokens), atol=1e-5, rtol=0)


@pytest.mark.parametrize("beam", [1, 3])
def test_a_tasks_generation_and_beam_search(addition_run, beam):
    run, prompts = tasks.load(addition_run), ["491+112", "5+73"]
    plain = tasks.generate(run, prompts, beam=beam)
    push = run.model.unembed.W_U[:, run.task.tokens().index("7")].detach()
    with interp.edited(run.model, Edit(f"dec.L{run.model.cfg.n_layers - 1}.resid_post", Add(1e4 * push))):
        assert {*"".join(tasks.generate(run, prompts, beam=beam))} == {"7"}
    assert tasks.generate(run, prompts, beam=beam) == plain


def test_an_encoder_decoder_called_on_padded_rows():
    model = random_model(architecture="encoder-decoder")
    batch = Batch.from_tokens([[1], [1, 2], [2]], [1, 2, 3], source=ROWS)
    edits = [Edit("enc.L0.mlp", Zero(), "last"), Edit("cross.L1H0.pattern", Knockout("last"), "last")]
    with torch.no_grad(), interp.edited(model, *edits):
        logits = model(batch.source, batch.prompts)
    found = logits[range(3), [len(unpadded(row)) - 1 for row in batch.prompts]].log_softmax(1)[range(3), [1, 2, 3]]
    torch.testing.assert_close(found.double(), plain_hooks.logprobs(model, batch, edits), atol=1e-5, rtol=0)


def test_a_vector_can_be_trained_through_it():
    model, tokens, vector = random_model(), torch.tensor(ROWS[:1]), torch.zeros(12, requires_grad=True)
    with interp.edited(model, Edit("L0.resid_post", Add(vector), 2)):
        (found,) = torch.autograd.grad(model(tokens)[0, -1, 3], vector)
    with plain_hooks.hooked(model, "L0.resid_post", lambda x: x + vector * (torch.arange(5) == 2)[:, None]):
        (expected,) = torch.autograd.grad(model(tokens)[0, -1, 3], vector)
    torch.testing.assert_close(found, expected)


def test_the_model_is_left_as_found_and_mistakes_are_named(family):
    model, tokens = family("gpt2").model, torch.tensor(ROWS[:1])
    before, members = model(tokens), set(vars(model))
    with pytest.raises(InputError, match="each of the 1 examples, but has 3"), interp.edited(model, some_edits(model)):
        model(tokens)
    with pytest.raises(InputError, match=r"as in Mean\(data\)"), interp.edited(model, Edit("L0H0", Mean())):
        model(tokens)
    assert torch.equal(model(tokens), before)
    assert {"forward", "generate"}.isdisjoint(set(vars(model)) - members)


@pytest.mark.skipif(major_version() > 3, reason="TransformerLens 4 ignores edits to the patterns of T5")
def test_cross_attention_keys_are_counted_without_padding_in_every_beam(family):
    plain = family("t5").original
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2, "output_scores": True}
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ROWS], True, 2, padding_side="left")
    vectors = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))

    def scores(rows, inputs):
        edits = Edit("cross.L0.pattern", Knockout([0, -1])), Edit("dec.L1.resid_pre", Add(vectors[rows]))
        with interp.edited(plain, edits):
            made = plain.generate(inputs, attention_mask=inputs != 2, return_dict_in_generate=True, **settings)
        return made.sequences_scores

    alone = torch.cat([scores([row], torch.tensor([ROWS[row]])) for row in range(3)])
    torch.testing.assert_close(scores([0, 1, 2], tokens), alone, atol=1e-4, rtol=0)
