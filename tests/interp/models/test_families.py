"""Each family of pretrained model, against Hugging Face's own forward pass."""

import json
import shutil

import families
import pytest
import torch
from families import logprobs

import interp
from analyses.ablate import ablate, ablate_heads
from analyses.attention import attention, attention_patterns
from analyses.attribute import attribute
from analyses.patch import patch
from analyses.patch.compute import SITES
from analyses.weights import weights
from interp import InputError
from interp.data.promptfile import Row
from interp.data.prompts import encode_rows
from interp.models.lens import major_version
from interp.models.tokens import unpadded

pytestmark = pytest.mark.lens
ON_ENGINE = ["gpt2", "neox", "neox-serial", "llama"]
ROWS = [
    Row(
        "1",
        "When Mary and John went to the park, John gave a pen to",
        "Mary",
        "When Mary and John went to the park, Mary gave a pen to",
        "John",
    ),
    Row("2", "Once Tom and Kate, Tom gave to", "Kate and Sam", "Once Tom and Kate, Kate gave to", "Tom"),
]


def output_projection(original, name):
    return {
        "gpt2": lambda: original.transformer.h[0].attn.c_proj,
        "neox": lambda: original.gpt_neox.layers[0].attention.dense,
        "llama": lambda: original.model.layers[0].self_attn.o_proj,
        "gemma2": lambda: original.model.layers[0].self_attn.o_proj,
        "t5": lambda: original.decoder.block[0].layer[1].EncDecAttention.o,
    }[name.split("-")[0]]()


@pytest.mark.parametrize("name", [*ON_ENGINE, "gemma2", "t5"])
def test_zero_ablation_equals_a_torch_hook_on_the_original(family, name):
    """So `z` is the original's too: no value bias was folded away."""
    made = family(name)
    batch, head = encode_rows(ROWS, made.model), "cross.L0H1" if name == "t5" else "L0H1"
    scores = ablate_heads(made.model, batch, method="zero", metric="logprob")
    assert scores.summary["executor"] == ("hooks" if name == "t5" else "engine")
    before = logprobs(made.original, batch).mean()
    kept = torch.arange(16) // 4 != 1
    with output_projection(made.original, name).register_forward_pre_hook(lambda _, inputs: (inputs[0] * kept,)):
        after = logprobs(made.original, batch).mean()
    assert scores.baseline == pytest.approx(float(before), abs=1e-4)
    assert scores[head] == pytest.approx(float(before - after), abs=1e-4)
    assert abs(scores[head]) > 1e-3


@pytest.mark.parametrize("name", ON_ENGINE)
def test_engine_equals_hooks_at_every_site(family, name):
    model = family(name).model
    batch = encode_rows(ROWS, model)
    for site in (site for site in SITES if site not in ("expert", "router")):
        if name == "neox" and site == "resid_mid":
            with pytest.raises(InputError, match="no resid_mid"):
                patch(model, batch, site=site)
            continue
        engine, hooks = (patch(model, batch, site=site, executor=which).to_frame() for which in ("engine", "hooks"))
        assert len(engine) == {"k": 4, "v": 4}.get(site, len(engine)) or name != "llama"
        assert engine.patched.tolist() == pytest.approx(hooks.patched.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", [*ON_ENGINE, "t5"])
def test_attributions_add_up_to_the_originals_logit_difference(family, name):
    made = family(name)
    batch = encode_rows([ROWS[0]], made.model)
    batch = interp.Batch.from_tokens(batch.prompts, [40], wrong=[50], source=batch.source)
    wrong = interp.Batch.from_tokens(batch.prompts, [50], source=batch.source)
    expected = float(logprobs(made.original, batch) - logprobs(made.original, wrong))
    scores = attribute(made.model, batch, total=False)
    assert scores.to_frame().effect.sum() == pytest.approx(expected, abs=1e-3)
    assert scores.tables["lens"].effect.iloc[-1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", [*ON_ENGINE, "t5"])
def test_patterns_are_the_originals(family, name):
    made = family(name)
    batch = encode_rows(ROWS, made.model)[1]
    tokens = torch.cat([batch.prompts, batch.answers[:, :-1]], 1)
    original = type(made.original).from_pretrained(made.folder, attn_implementation="eager")
    with torch.no_grad():
        if name == "t5":
            expected = original(batch.source, decoder_input_ids=tokens, output_attentions=True).cross_attentions
        else:
            expected = original(tokens, output_attentions=True).attentions
    head = "cross.L1H3" if name == "t5" else "L1H3"
    torch.testing.assert_close(
        attention_patterns(made.model, batch, heads=head)[head], expected[1][:, 3], atol=1e-5, rtol=0
    )
    assert len(weights(made.model).to_frame()) == (16 if name == "t5" else 8)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generation_is_the_originals_alone_or_in_a_batch(family, name):
    made, texts = family(name), ["When Mary and John went to", "Tom"]
    generated = attention(made.model, texts, max_tokens=4).summary["generated"]
    words = families.tokenizer()
    for text, found in zip(texts, generated, strict=True):
        prompt = torch.tensor([[0] * (name == "gpt2") + words.encode(text)])
        expected = made.original.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False
        )
        assert found == words.decode(expected[0, 1 if name == "t5" else prompt.shape[1] :])


def test_what_cannot_be_done_is_refused_by_name(family):
    bert, t5 = family("bert").model, family("t5").model
    with pytest.raises(InputError, match="attribution does not apply"):
        attribute(bert, encode_rows([Row("1", "Mary gave a [MASK] to John", "pen")], bert), total=False)
    with pytest.raises(InputError, match="weight analysis does not apply"):
        weights(bert)
    with pytest.raises(InputError, match="engine cannot run"):
        ablate(t5, encode_rows(ROWS, t5), executor="engine")


def test_t5_patches_or_says_that_it_cannot(family):
    model = family("t5").model
    batch = encode_rows(ROWS, model)
    assert patch(model, batch, components="enc.L0.resid_pre")["enc.L0.resid_pre"] == pytest.approx(1, abs=1e-3)
    everything = patch(model, batch, components="enc.L1.resid_mid").to_frame()
    assert everything.effect[0] == pytest.approx(1, abs=1e-3)
    if major_version() == 3:
        assert patch(model, batch, site="pattern").to_frame().effect.abs().max() > 0
    else:
        with pytest.raises(InputError, match="ignores edits"), pytest.warns(UserWarning):
            patch(model, batch, site="pattern")


def test_a_masked_model_is_scored_at_its_mask(family):
    made = family("bert")
    batch = encode_rows([Row("1", "Tom gave[MASK] to Mary", "When"), Row("2", "Tom[MASK]", "Once")], made.model)
    expected = []
    for prompt, answer in zip(batch.prompts, batch.answers, strict=True):
        tokens = unpadded(prompt)
        expected.append(made.original(torch.tensor([tokens])).logits[0, tokens.index(3)].log_softmax(0)[answer].item())
    assert ablate_heads(made.model, batch).baseline == pytest.approx(sum(expected) / 2, abs=1e-4)
    with pytest.raises(InputError, match="mask token exactly once"):
        ablate_heads(made.model, encode_rows([Row("1", "Tom gave", "When")], made.model))


def test_a_folder_without_a_tokenizer_takes_token_ids(tmp_path):
    original = families.original("llama", 30)
    original.save_pretrained(tmp_path)
    model = interp.load_pretrained(tmp_path)
    batch = encode_rows([Row("1", "4 5 6", "7")], model)
    found = ablate_heads(model, batch, method="zero").baseline
    assert found == pytest.approx(float(logprobs(original, batch)), abs=1e-4)


def test_pickled_weights_and_remote_code_are_refused(family, tmp_path):
    made = family("gpt2")
    shutil.copytree(made.folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(made.original.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        interp.load_pretrained(tmp_path / "pickled")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="custom code"):
        interp.load_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_gated_t5_is_the_original(tmp_path):
    original = families.save(tmp_path, "t5-gated")
    model = interp.load_pretrained(tmp_path)
    batch = encode_rows(ROWS, model)
    assert ablate_heads(model, batch, heads="enc.L0H0", metric="logprob").baseline == pytest.approx(
        float(logprobs(original, batch).mean()), abs=1e-4
    )
