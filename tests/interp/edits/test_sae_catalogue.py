"""Published SAEs and training checkpoints, whose centring and scale are not in `cfg.json`, against sae-lens."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from models import random_model
from pretend_hub import pretend_hub
from saved_saes import FEATURES, HOOK, reconfigured, saved

import headwise as hw
from interp.edits.sae.catalogue import RELEASES

pytestmark = [pytest.mark.lens, pytest.mark.filterwarnings("ignore:(?s).*model_from_pretrained_kwargs")]

X = 2 * torch.randn(16, 12, generator=torch.Generator().manual_seed(1)) + 1
OLD = {"d_in": 12, "d_sae": FEATURES, "dtype": "float32", "hook_point": HOOK, "model_name": "gpt2-small"}


@pytest.fixture(scope="module")
def model():
    return random_model()


def catalogue():
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    return get_pretrained_saes_directory()


def old_sae(folder, **fields):
    saved(folder)
    return reconfigured(folder, lambda _: OLD | fields)


def test_every_override_in_the_catalogue_is_known():
    expected = {}
    for release in catalogue().values():
        overrides = {key: value for key, value in (release.config_overrides or {}).items() if key != "dataset_path"}
        scales = {release.saes_map[name]: scale for name, scale in release.norm_scaling_factor.items()}
        if release.conversion_func in (None, "sae_lens") and (overrides or scales):
            expected[release.repo_id] = overrides, scales
    assert {name: (known.overrides, known.scales) for name, known in RELEASES.items()} == expected


@pytest.mark.parametrize(
    ("release", "normalisation"),
    [
        ("gpt2-small-res-jb", None),
        ("gpt2-small-mlp-tm", True),
        ("gemma-2b-res-jb", "expected_average_only_in"),
        ("gemma-2b-res-jb", "none"),
        ("mistral-7b-res-wg", True),
        ("gpt2-small-res_sce-ajt", False),
    ],
)
def test_a_published_sae_is_the_one_that_sae_lens_loads(release, normalisation, model, tmp_path):
    import sae_lens

    listed = catalogue()[release]
    sae_id = [*(listed.norm_scaling_factor or listed.saes_map)][-1]
    name = f"{listed.repo_id}/{listed.saes_map[sae_id]}"
    clone = old_sae(tmp_path / "hub" / name, normalize_activations=normalisation, model_name=listed.model)
    with pretend_hub(tmp_path / "hub", tmp_path / "cache"):
        theirs = sae_lens.SAE.from_pretrained(release, sae_id).requires_grad_(False)
        loaded = [hw.load_sae(each, model) for each in (name, f"{release}/{sae_id}", theirs)]
    loaded.append(hw.load_sae(next((tmp_path / "cache").glob("*/snapshots/*/*/cfg.json")).parent, model))
    if listed.repo_id in RELEASES:
        loaded.append(hw.load_sae(clone, model))
    centres = (theirs.cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights", False)
    mean = X.mean(1, keepdim=True) * centres
    for ours in loaded:
        torch.testing.assert_close(ours.encode(X), theirs.encode(X - mean), atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(ours.reconstruct(X), theirs(X - mean) + mean, atol=1e-5, rtol=1e-5)


def test_a_copy_of_unknown_origin_is_refused_until_its_centring_is_given(model, tmp_path):
    with pytest.raises(hw.InputError, match=r"does not say whether.*centre=True or centre=False"):
        hw.load_sae(old_sae(tmp_path), model)
    assert [hw.load_sae(tmp_path, model, centre=centre).centre for centre in (True, False)] == [True, False]
    said = old_sae(tmp_path, model_from_pretrained_kwargs={"center_writing_weights": False})
    assert not hw.load_sae(said, model).centre
    saved(tmp_path, model_name="gpt2")
    assert not hw.load_sae(tmp_path, model).centre


def test_a_scale_that_is_recorded_nowhere_is_refused_until_it_is_given(model, tmp_path):
    theirs = saved(tmp_path)
    reconfigured(tmp_path, lambda own: own | {"normalize_activations": "expected_average_only_in"})
    with pytest.raises(hw.InputError, match=r"trained on scaled activations.*add activation_scaler\.json"):
        hw.load_sae(tmp_path, model)
    (tmp_path / "activation_scaler.json").write_text('{"scaling_factor": 3}')
    torch.testing.assert_close(hw.load_sae(tmp_path, model).encode(X), theirs.encode(3 * X), atol=1e-5, rtol=1e-5)


def checkpoint(folder, kind, normalisation, **fields):
    """As sae-lens's trainer saves one. Gives the SAE in training, and its scaler."""
    import sae_lens
    from sae_lens.saes.sae import SAEMetadata
    from sae_lens.training.activation_scaler import ActivationScaler

    shape = {"d_in": 12, "d_sae": FEATURES, "metadata": SAEMetadata(hook_name=HOOK)}
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(normalize_activations=normalisation, **shape, **fields)
    sae, generator = getattr(sae_lens, f"{kind}TrainingSAE")(config), torch.Generator().manual_seed(0)
    for key, parameter in sae.named_parameters():
        drawn = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data = drawn.abs() if key == "threshold" else drawn
    scaler = ActivationScaler()
    estimate = scaler.estimate_whitening if normalisation == "covariance_whitening" else scaler.estimate_scaling_factor
    estimate(12, iter([3 * torch.randn(200, 12, generator=generator) + 1]), 1)
    sae.save_model(folder)
    scaler.save(str(folder / "activation_scaler.json"))
    return sae.requires_grad_(False), scaler


@pytest.mark.parametrize("normalisation", ["expected_average_only_in", "covariance_whitening"])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Standard", {}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("JumpReLU", {}),
        ("Gated", {"apply_b_dec_to_input": False}),
        ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_a_checkpoint_is_the_sae_that_training_would_end_with(kind, fields, normalisation, model, tmp_path):
    folder = tmp_path / "hub" / "lab" / "saes" / "step100"
    theirs, scaler = checkpoint(folder, kind, normalisation, **fields)
    reconstruction = scaler.unscale(theirs(scaler(X)))
    if whitening := scaler.whitening:
        theirs.fold_activation_whitening(whitening.mean, whitening.matrix, whitening.inverse_matrix)
    else:
        theirs.fold_activation_norm_scaling_factor(scaler.scaling_factor)
    with pretend_hub(tmp_path / "hub", tmp_path / "cache"):
        loaded = hw.load_sae(folder, model), hw.load_sae("lab/saes/step100", model)
    for ours in loaded:
        torch.testing.assert_close(ours.reconstruct(X), reconstruction, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.encode(X), theirs.encode(X), atol=1e-4, rtol=1e-4)


def test_a_damaged_checkpoint_is_refused(model, tmp_path):
    checkpoint(whole := tmp_path / "whole", "Standard", "covariance_whitening")
    damages = [
        ("activation_scaler.json", b"{", "should hold JSON"),
        ("activation_scaler.json", json.dumps({"scaling_factor": 0}).encode(), "no positive number"),
        ("activation_whitening.safetensors", None, "has no activation_whitening"),
        ("activation_whitening.safetensors", safetensors.torch.save({"mean": X[0]}), "is damaged"),
    ]
    for number, (file, content, cause) in enumerate(damages):
        folder = shutil.copytree(whole, tmp_path / str(number))
        (folder / file).unlink()
        if content:
            (folder / file).write_bytes(content)
        with pytest.raises(hw.InputError, match=cause):
            hw.load_sae(folder, model)
