"""Files of each published layout, and sae-lens's own objects, give the activations that sae-lens gives."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import zoo
from huggingface_hub import constants
from models import random_batch, random_model
from pretend_hub import http, pretend_hub
from saved_saes import FEATURES, HOOK, saved

import headwise as hw
from interp.models.describe import describe
from interp.models.opening import open_model

pytestmark = pytest.mark.lens

WIDTH = zoo.WIDTH
X = 2 * torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(1)) + 1


def drawn():
    generator = torch.Generator().manual_seed(0)
    shapes = {"W_enc": (WIDTH, FEATURES), "b_enc": (FEATURES,), "W_dec": (FEATURES, WIDTH), "b_dec": (WIDTH,)}
    weights = {key: 0.3 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    return weights | {"threshold": 2 * torch.rand(FEATURES, generator=generator)}


def as_linear_layers():
    weights = drawn()
    matrices = {"encoder.weight": weights["W_enc"].T.contiguous(), "decoder.weight": weights["W_dec"].T.contiguous()}
    return matrices | {"encoder.bias": weights["b_enc"], "decoder.bias": weights["b_dec"]}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            safetensors.torch.save_file(content, path)
    return folder


def gemma_scope():
    return {"params.npz": drawn()}


def gemma_scope_2(module=None, **fields):
    files = {"params.safetensors": {key.lower(): tensor for key, tensor in drawn().items()}}
    hooks = dict.fromkeys(("hf_hook_point_in", "hf_hook_point_out"), f"model.layers.1.{module}")
    config = {"architecture": "jump_relu", "model_name": "google/gemma-3-1b-pt", "type": "sae"} | hooks | fields
    return files | ({"config.json": config} if module else {})


def llama_scope(**fields):
    """With the mean norm from which the catalogue's factor for `l0r_8x` follows."""
    norm = {"in": WIDTH**0.5 / 58.935251798561154}
    config = {"d_model": WIDTH, "d_sae": FEATURES, "hook_point_in": HOOK, "hook_point_out": HOOK}
    config |= {"dataset_average_activation_norm": norm, "jump_relu_threshold": 2.5} | fields
    return {"hyperparams.json": config, "checkpoints/final.safetensors": as_linear_layers()}


def llama_scope_r1():
    config = {"d_model": WIDTH, "expansion_factor": 1, "hook_point_in": HOOK}
    tensors = as_linear_layers() | {"log_jumprelu_threshold": drawn()["threshold"].log()}
    return {"config.json": config, "sae_weights.safetensors": tensors}


def sparsify(**fields):
    tensors = {key: tensor for key, tensor in as_linear_layers().items() if key.startswith("encoder")}
    config = {"d_in": WIDTH, "expansion_factor": 32, "num_latents": FEATURES, "k": 5, "normalize_decoder": True}
    return {"cfg.json": config | fields, "sae.safetensors": tensors | {key: drawn()[key] for key in ("W_dec", "b_dec")}}


@pytest.fixture(scope="module")
def llama():
    return open_model(zoo.original(zoo.config("llama")))


@pytest.fixture(scope="module")
def gemma():
    return open_model(zoo.original(zoo.config("gemma2")))


@pytest.fixture
def loaders(monkeypatch):
    """sae-lens's readers, for SAEs of our small size. It takes some sizes from names, and asks the hub for others."""
    from sae_lens.loading import pretrained_sae_loaders as module

    def small(reader):
        sizes = {"d_in": WIDTH, "d_sae": FEATURES}
        return lambda cfg_overrides, **named: reader(cfg_overrides=cfg_overrides | sizes, **named)

    for key, reader in module.NAMED_PRETRAINED_SAE_LOADERS.items():
        monkeypatch.setitem(module.NAMED_PRETRAINED_SAE_LOADERS, key, small(reader))
    monkeypatch.setattr(module, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [WIDTH, FEATURES]})
    return module


def assert_same(ours, theirs, x=X):
    active = theirs.encode(x).to_dense()
    assert 0 < (active != 0).double().mean() < 0.9
    torch.testing.assert_close(ours.encode(x), active, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.reconstruct(x), theirs(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("release", "sae_id", "files", "component"),
    [
        ("gemma-scope-2b-pt-res-canonical", "layer_1/width_16k/canonical", gemma_scope(), "L1.resid_post"),
        ("gemma-scope-2b-pt-res-canonical", "embedding/width_4k/canonical", gemma_scope(), "L0.resid_pre"),
        ("gemma-scope-2b-pt-mlp-canonical", "layer_0/width_16k/canonical", gemma_scope(), "L0.mlp"),
        ("gemma-scope-2b-pt-att-canonical", "layer_1/width_16k/canonical", gemma_scope(), "L1.z"),
        ("gemma-scope-2-1b-pt-res-all", "layer_1_width_16k_l0_big", gemma_scope_2("output"), "L1.resid_post"),
        ("gemma-scope-2-1b-pt-mlp-all", "layer_1_width_16k_l0_big", gemma_scope_2(), "L1.mlp"),
        ("gemma-scope-2-1b-pt-att-all", "layer_1_width_16k_l0_big", gemma_scope_2("self_attn.o_proj.input"), "L1.z"),
        ("llama_scope_lxr_8x", "l0r_8x", llama_scope(), "L0.resid_post"),
        ("llama_scope_r1_distill", "l0r_800m_slimpajama", llama_scope_r1(), "L0.resid_post"),
    ],
)
def test_a_release_by_its_id_its_name_on_the_hub_or_its_folder(
    release, sae_id, files, component, gemma, loaders, tmp_path
):
    import sae_lens

    name = "/".join(loaders.get_repo_id_and_folder_name(release, sae_id))
    folder = write(tmp_path / "hub" / name, files)
    with pretend_hub(tmp_path / "hub", tmp_path / "cache"):
        theirs = sae_lens.SAE.from_pretrained(release, sae_id).requires_grad_(False)
        theirs.turn_off_forward_pass_hook_z_reshaping()
        given = [f"{release}/{sae_id}", theirs]
        if "r1" not in release:
            given += [name, folder, next((tmp_path / "cache").glob(f"*/snapshots/**/{list(files)[-1]}"))]
        loaded = [hw.load_sae(each, gemma) for each in given]
    for ours in loaded:
        assert ours.component == component
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("module", "component"),
    [("layers.1", "L1.resid_post"), ("layers.0.mlp", "L0.mlp"), ("layers.1.self_attn", "L1.attn")],
)
def test_sparsify(module, component, llama, loaders, tmp_path):
    import sae_lens

    folder = write(tmp_path / "hub/lab/saes" / module, sparsify())
    write(folder.parent, {"config.json": {"model": "lab/llama"}})
    theirs = sae_lens.SAE.load_from_disk(folder, dtype="float32", converter=loaders.sparsify_disk_loader)
    with pretend_hub(tmp_path / "hub", tmp_path / "cache"):
        loaded = hw.load_sae(folder, llama), hw.load_sae(f"lab/saes/{module}", llama)
    for ours in loaded:
        assert (ours.component, ours.model_name) == (component, "lab/llama")
        assert_same(ours, theirs.requires_grad_(False))


def test_a_folder_under_another_name(gemma, tmp_path):
    moved = write(tmp_path / "one", gemma_scope_2("post_feedforward_layernorm.output"))
    assert hw.load_sae(moved, gemma).component == "L1.mlp"
    moved = write(tmp_path / "other", gemma_scope())
    with pytest.raises(hw.InputError, match=r'names no hook.*site="L8\.resid_post"'):
        hw.load_sae(moved, gemma)
    assert [hw.load_sae(moved, gemma, site=site).component for site in ("L1.z", "L0.mlp")] == ["L1.z", "L0.mlp"]


@pytest.mark.parametrize(
    ("folder", "files", "cause"),
    [
        ("layers.0", sparsify(transcode=True), "is a transcoder"),
        ("layers.0", sparsify(activation="groupmax"), "groupmax"),
        ("layers.0", sparsify(signed=True), "signed"),
        ("layers.0.mlp", sparsify(), r"the hook 'model\.layers\.0\.mlp'"),  # Gemma's L0.mlp comes after a norm
        ("gemma-scope-2b-pt-transcoders/layer_1/width_16k/average_l0_9", gemma_scope(), "is a transcoder"),
        ("transcoder_all/layer_1_width_16k_l0_big", gemma_scope_2(), "is a transcoder"),
        ("sae", llama_scope(hook_point_out="blocks.0.hook_mlp_out"), "is a transcoder"),
        ("sae", llama_scope(dataset_average_activation_norm={}), "lacks a field: 'in'"),
        ("sae", {"config.json": {"model_type": "gpt2"}}, "is not an SAE's config"),
        ("sae", {"ae.pt": drawn()}, "never opened.*sae-lens"),
        ("embedding/width_4k/average_l0_6", {"params.npz": {"W_enc": np.array([{}])}}, "is damaged"),
    ],
)
def test_what_is_no_sae_that_we_read_is_refused(folder, files, cause, gemma, tmp_path):
    with pytest.raises(hw.InputError, match=cause):
        hw.load_sae(write(tmp_path / folder, files), gemma)


@pytest.mark.parametrize(
    ("name", "status", "code", "cause"),
    [
        ("lab/saes/layers.0", 401, "GatedRepo", "it is gated.*huggingface.co/lab/saes.*hf auth login"),
        ("lab/saes/layers.0", 404, "RepoNotFound", "no public repository lab/saes"),
        ("lab/saes/layers.0", 403, "", "access to lab/saes was refused"),
        ("lab/saes/layers.1", None, None, r"has no cfg\.json or"),
        (
            "gemma-scope-2b-pt-res-canonical/layer_1/width_16k",
            None,
            None,
            "name one as in .*layer_1/width_16k/canonical",
        ),
        ("gpt2-small-hook-z-kk/blocks.0.hook_z", None, None, r"pickles.*from_pretrained\('gpt2-small-hook-z-kk'"),
    ],
)
def test_a_name_that_cannot_be_had_says_why(name, status, code, cause, llama, tmp_path):
    write(tmp_path / "hub/lab/saes/layers.0", sparsify())

    def refuse(request, _):
        return status and http.Response(status, headers={"X-Error-Code": code}, request=request)

    with pretend_hub(tmp_path / "hub", tmp_path / "cache", refuse), pytest.raises(hw.InputError, match=cause):
        hw.load_sae(name, llama)


def test_offline_and_without_sae_lens(gemma, tmp_path, monkeypatch):
    name = "google/gemma-scope-2-1b-pt/resid_post_all/layer_1_width_16k_l0_big"
    release = "gemma-scope-2-1b-pt-res-all/layer_1_width_16k_l0_big"
    write(tmp_path / "hub" / name, gemma_scope_2("output"))
    with pretend_hub(tmp_path / "hub", tmp_path / "cache"), monkeypatch.context() as patch:
        expected = hw.load_sae(name, gemma).encode(X)
        shutil.rmtree(tmp_path / "hub")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.file_download.get_hf_file_metadata", offline)
        assert torch.equal(hw.load_sae(release, gemma).encode(X), expected)
        with pytest.raises(hw.InputError, match="not on this machine, and HF_HUB_OFFLINE is set"):
            hw.load_sae(release.replace("layer_1", "layer_0"), gemma)
        for module in ("from_sae_lens", "locating"):
            patch.setattr(f"interp.edits.sae.{module}.find_spec", lambda _: None)
        assert torch.equal(hw.load_sae(name, gemma).encode(X), expected)
        with pytest.raises(hw.InputError, match=r"catalogue needs sae-lens: pip install 'headwise\[saes\]'"):
            hw.load_sae(release, gemma)


def offline(*_, **__):
    """As the hub's own client does, which the pretend hub has replaced."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    raise OfflineModeIsEnabled("offline")


def in_memory(kind, **fields):
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata

    config = getattr(sae_lens, f"{kind}SAEConfig")(
        d_in=12, d_sae=FEATURES, metadata=SAEMetadata(hook_name=HOOK), **fields
    )
    sae, generator = getattr(sae_lens, f"{kind}SAE")(config), torch.Generator().manual_seed(0)
    for parameter in sae.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return sae.requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Gated", {}),
        ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("AbsTopK", {"k": 5, "rescale_acts_by_decoder_norm": True, "normalize_activations": "layer_norm"}),
        ("MatchingPursuit", {"max_iterations": 4}),
    ],
)
def test_an_object_of_any_kind_is_read_and_left_as_it_was(kind, fields):
    model, theirs = random_model(), in_memory(kind, **fields)
    before = copy.deepcopy(theirs.state_dict())
    ours = hw.load_sae(theirs, model)
    assert_same(ours, theirs, X[:, :12])
    batch = random_batch(describe(model))
    found = hw.features(model, batch, theirs, metric="logprob", screen=2)
    (name,) = found.top(1)
    kept = torch.arange(FEATURES) != int(name[1:])

    def without(x, hook):
        whole = theirs(x)
        return x - whole + theirs.decode(theirs.encode(x) * kept)

    with model.hooks([(HOOK, without)]):
        edited = hw.ablate(model, batch, components="L0H0", method="zero", metric="logprob").baseline
    assert found[name] == pytest.approx(found.baseline - edited, abs=1e-4)
    torch.testing.assert_close(theirs.state_dict(), before, atol=0, rtol=0)


def test_an_object_in_training_is_the_sae_that_it_would_save(tmp_path):
    import sae_lens

    training = in_memory("BatchTopKTraining", k=5)
    training.topk_threshold.fill_(0.4)
    ours = hw.load_sae(training, random_model())
    training.save_inference_model(tmp_path)
    assert_same(ours, sae_lens.SAE.load_from_disk(tmp_path).requires_grad_(False), X[:, :12])


def test_an_object_that_is_no_sae_of_single_tokens_is_refused(tmp_path):
    import sae_lens

    model = random_model()
    with pytest.raises(hw.InputError, match="is a transcoder"):
        hw.load_sae(
            sae_lens.Transcoder(
                sae_lens.TranscoderConfig(d_in=12, d_sae=FEATURES, d_out=12, apply_b_dec_to_input=False)
            ),
            model,
        )
    with pytest.raises(hw.InputError, match="temporal"):
        hw.load_sae(in_memory("Temporal", n_heads=2, bottleneck_factor=2), model)
    copied = saved(tmp_path, model_name="gpt2-small", sae_lens_training_version=None)
    with pytest.raises(hw.InputError, match=r"does not say whether.*centred"):
        hw.load_sae(copied, model)
