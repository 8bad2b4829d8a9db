"""Sparse autoencoders that sae-lens saved, against its own encoder and decoder and against plain hooks."""

import plain_hooks
import pytest
import safetensors.torch
import torch
from command_lines import run
from models import random_batch, random_model
from pretend_gpu import pretend_gpu
from saved_saes import FEATURES, HOOK, KINDS, SITE, reconfigured, saved

import headwise as hw
from interp.models.describe import describe

pytestmark = pytest.mark.lens


def without(theirs, feature):
    def change(x):
        active = theirs.encode(x)
        whole = theirs.decode(active)
        theirs.encode(x)  # its decoder uses up the scale that its encoder kept
        return x - whole + theirs.decode(active.index_fill(-1, torch.tensor(feature), 0))

    return change


@pytest.fixture(scope="module")
def small():
    model = random_model()
    return model, random_batch(describe(model), rows=5, answer=2)


@pytest.mark.parametrize("kind", KINDS)
def test_activations_reconstructions_and_effects_are_those_of_sae_lens(kind, small, tmp_path):
    (model, batch), theirs = small, saved(tmp_path, kind)
    ours, examples = hw.load_sae(tmp_path, model), [plain_hooks.Example(model, batch, row) for row in range(5)]
    x = torch.cat([example.activation(SITE) for example in examples])
    torch.testing.assert_close(ours.reconstruct(x), theirs(x), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ours.encode(x), active := theirs.encode(x), atol=1e-5, rtol=1e-5)

    def logprob(change):
        with plain_hooks.hooked(model, SITE, change):
            return sum(example.logprob() for example in examples) / 5

    for executor in ("engine", "hooks"):
        found = hw.features(model, batch, ours, metric="logprob", screen=4, executor=executor)
        assert found.baseline == pytest.approx(clean := logprob(lambda x: x), abs=1e-5)
        for name in found.top(4):
            assert found[name] == pytest.approx(clean - logprob(without(theirs, int(name[1:]))), abs=1e-4)
    assert found.summary["spliced"] == pytest.approx(logprob(theirs), abs=1e-4)
    assert found.summary["l0"] == pytest.approx(float((active > 0).sum(1).double().mean()))
    explained = 1 - (theirs(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert found.summary["variance_explained"] == pytest.approx(float(explained), rel=1e-4)
    assert "does not fit" in found.warnings[0]


def test_estimates_are_activation_times_gradient(small, tmp_path):
    (model, batch), theirs = small, saved(tmp_path)
    kept = torch.ones(FEATURES, requires_grad=True)
    with plain_hooks.hooked(model, SITE, lambda x: x + (theirs.encode(x) * (kept - 1)) @ theirs.W_dec):
        total = 0
        for example in (plain_hooks.Example(model, batch, row) for row in range(5)):
            logits = model(torch.tensor([example.fed]))[0, len(example.prompt) - 1 :]
            total = total + logits.log_softmax(1)[range(len(example.answer)), example.answer].sum() / 5
    table = hw.features(model, batch, tmp_path, metric="logprob").tables["estimates"].set_index("component")
    expected = torch.autograd.grad(total, kept)[0].tolist()
    assert table.estimate[[f"F{n}" for n in range(FEATURES)]].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("hook", "head", "width", "site"),
    [
        ("blocks.1.attn.hook_z", None, 8, None),
        ("blocks.0.attn.hook_z", 1, 4, "L0H1"),
        ("blocks.0.mlp.hook_post", None, 10, "L0.neurons"),
        ("blocks.0.hook_mlp_out", None, 12, "L0.mlp"),
        ("blocks.1.hook_resid_pre", None, 12, "L1.resid_pre"),
    ],
)
def test_other_sites(hook, head, width, site, small, tmp_path):
    (model, batch), theirs = small, saved(tmp_path, "topk", width, hook, hook_head_index=head)
    theirs.turn_off_forward_pass_hook_z_reshaping() if "hook_z" in hook else None
    examples = [plain_hooks.Example(model, batch, row) for row in range(5)]
    for executor in ("engine", "hooks"):
        found = hw.features(model, batch, tmp_path, metric="logprob", screen=2, executor=executor)
        change = without(theirs, int(found.top(1)[0][1:]))
        joined = model.hooks([(hook, lambda z, hook, change=change: change(z.flatten(2)).view_as(z))])
        with plain_hooks.hooked(model, site, change) if site else joined:
            edited = sum(example.logprob() for example in examples) / 5
        assert found[found.top(1)[0]] == pytest.approx(found.baseline - edited, abs=1e-4) != 0


@pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")
def test_a_centred_sae_sees_the_stream_that_transformer_lens_would_centre(small, tmp_path):
    (model, batch), centred = small, random_model()
    if not hasattr(centred, "load_and_process_state_dict"):
        pytest.skip("only TransformerLens 3 centres a model that it did not load")
    theirs = saved(tmp_path, model_from_pretrained_kwargs={"center_writing_weights": True})
    centred.load_and_process_state_dict(
        model.state_dict(), fold_ln=False, center_unembed=False, fold_value_biases=False, center_writing_weights=True
    )
    x = plain_hooks.Example(centred, batch, 0).activation(SITE)
    own = plain_hooks.Example(model, batch, 0).activation(SITE)
    torch.testing.assert_close(hw.load_sae(tmp_path, model).encode(own), theirs.encode(x), atol=1e-5, rtol=1e-5)
    assert not torch.allclose(hw.load_sae(tmp_path, model, centre=False).encode(own), theirs.encode(x), atol=1e-2)


def test_a_config_from_before_sae_lens_6(small, tmp_path):
    theirs, x = saved(tmp_path, "topk"), torch.randn(4, 12, generator=torch.Generator().manual_seed(0))
    old = {"d_in": 12, "hook_point": HOOK, "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}}
    torch.testing.assert_close(hw.load_sae(reconfigured(tmp_path, lambda _: old), small[0]).encode(x), theirs.encode(x))


def test_a_feature_is_added_or_removed_in_edited(small, tmp_path):
    (model, batch), theirs = small, saved(tmp_path)
    sae, example = hw.load_sae(tmp_path, model), plain_hooks.Example(model, batch, 0)
    for edit, change in ((sae.add("F3", 2), lambda x: x + 2 * theirs.W_dec[3]), (sae.remove(3), without(theirs, 3))):
        with plain_hooks.hooked(model, SITE, change):
            expected = example.logits()
        with hw.edited(model, edit):
            torch.testing.assert_close(example.logits(), expected, atol=1e-5, rtol=1e-5)


def test_the_command_on_a_pretrained_model_spares_the_bos_and_shades_tokens(family, ioi_file, tmp_path):
    gpt2 = family("gpt2")
    theirs = saved(tmp_path / "sae", "jumprelu", gpt2.model.cfg.d_model)
    assert run("features", gpt2.folder, "--data", ioi_file, "--sae", tmp_path / "sae", "--out", tmp_path / "out") == 0
    found, batch = hw.Scores.load(tmp_path / "out"), hw.read_prompts(ioi_file, gpt2.model)
    change = without(theirs, number := int(found.top(1)[0][1:]))
    examples = [plain_hooks.Example(gpt2.model, batch, row) for row in range(len(batch))]
    with plain_hooks.hooked(gpt2.model, SITE, lambda x: torch.cat([x[:1], change(x[1:])])):
        edited = [example.logits()[0] for example in examples]
    gaps = [logits[batch.answers[row, 0]] - logits[batch.wrong[row, 0]] for row, logits in enumerate(edited)]
    assert found[f"F{number}"] == pytest.approx(found.baseline - float(sum(gaps)) / len(gaps), abs=1e-4)
    top = found.tables["top-examples"].iloc[0]
    peak = max(float(theirs.encode(example.activation(SITE))[1:, number].max()) for example in examples)
    assert (top.component, top.activation) == (f"F{number}", pytest.approx(peak, abs=1e-4))
    assert 'style="background: #e69f00' in (tmp_path / "out" / "report.html").read_text()


def test_an_encoder_decoder_and_another_device(tmp_path):
    model = random_model(architecture="encoder-decoder")
    batch, theirs = random_batch(describe(model), rows=4), saved(tmp_path, hook="enc.L1.resid_post")
    found = hw.features(model, batch, tmp_path, metric="logprob", screen=1)
    (name,) = found.top(1)
    with plain_hooks.hooked(model, "enc.L1.resid_post", without(theirs, int(name[1:]))):
        edited = sum(plain_hooks.Example(model, batch, row).logprob() for row in range(4)) / 4
    assert found[name] == pytest.approx(found.baseline - edited, abs=1e-4)
    with pretend_gpu():
        moved = hw.features(model.to("cuda"), batch, tmp_path, metric="logprob", components=name)
    assert moved[name] == pytest.approx(found[name], abs=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architecture": "odd"}, "of the kind 'odd'"),
        ({"architecture": "gated"}, "also holds b_enc"),
        ({"d_in": 768}, "reads 768 features, but L0.resid_post of this model has 12"),
        ({"metadata": {"hook_name": "blocks.8.hook_resid_pre"}}, "blocks.8.hook_resid_pre.*end at blocks.1"),
        ({"metadata": {"hook_name": "blocks.0.attn.hook_q"}}, "hook_q"),
        ({"metadata": {}}, "names no hook"),
        ({"normalize_activations": "odd"}, "normalize_activations='odd'"),
        ({"architecture": "jumprelu"}, "lacks threshold"),
        ({"architecture": "topk"}, "has no k"),
    ],
)
def test_an_sae_for_something_else_is_refused_by_name(fields, message, small, tmp_path):
    saved(tmp_path)
    with pytest.raises(hw.InputError, match=message):
        hw.load_sae(reconfigured(tmp_path, lambda own: own | fields), small[0])


def test_damaged_weights_are_refused(small, tmp_path):
    saved(tmp_path)
    tensors = safetensors.torch.load_file(path := tmp_path / "sae_weights.safetensors")
    for content in (b"cut", safetensors.torch.save(tensors | {"b_dec": tensors["b_dec"] * torch.nan})):
        path.write_bytes(content)
        with pytest.raises(hw.InputError, match="is damaged"):
            hw.load_sae(tmp_path, small[0])
