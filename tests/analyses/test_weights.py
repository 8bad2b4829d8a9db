import pytest
import torch
from models import SMALL, random_model, random_state

from analyses.weights import ov_circuit, qk_circuit, weights
from interp import Batch, Config, InputError
from interp.backends.build import build


def without_positions(**fields):
    config = Config(**SMALL | fields)
    return build(config, random_state(config) | {"pos_embed.W_pos": torch.zeros(config.n_ctx, config.d_model)})


@pytest.mark.parametrize("norm", ["LN", "RMS", None])
def test_the_qk_circuit_gives_the_first_layers_scores(norm):
    model = without_positions(normalization_type=norm, attention_dir="bidirectional")
    scores = model.run_with_cache(torch.arange(11)[None])[1]["blocks.0.attn.hook_attn_scores"][0, 1]
    torch.testing.assert_close(qk_circuit(model, "L0H1").AB, scores, atol=1e-5, rtol=0)


def test_ov_copying_and_composition_equal_transformer_lens():
    model = random_model(normalization_type=None).requires_grad_(False)
    full = (model.W_E @ model.OV[1, 0].AB @ model.W_U).detach()
    full = full - full.mean(1, keepdim=True)
    torch.testing.assert_close(ov_circuit(model, "L1H0").AB, full, atol=1e-5, rtol=0)
    scores, eigenvalues = weights(model), torch.linalg.eigvals(full.double())
    assert scores["L1H0"] == pytest.approx(float(eigenvalues.sum().real / eigenvalues.abs().sum()), abs=1e-4)
    pairs = scores.tables["composition"].set_index(["sender", "receiver", "into"]).score
    for kind in "qkv":
        expected = model.all_composition_scores(kind.upper())[0, 1, 1, 0]
        assert pairs["L0H1", "L1H0", kind] == pytest.approx(float(expected), abs=1e-5)


def test_a_head_wired_to_copy_scores_one_and_its_opposite_minus_one():
    config = Config(d_vocab=6, n_ctx=4, d_model=6, n_layers=1, n_heads=2, d_head=6, normalization_type=None)
    unit = torch.eye(6)
    wired = {"embed.W_E": unit, "unembed.W_U": unit, "blocks.0.attn.W_V": torch.stack([unit, unit])}
    scores = weights(build(config, random_state(config) | wired | {"blocks.0.attn.W_O": torch.stack([unit, -unit])}))
    assert scores.to_frame().effect.tolist() == pytest.approx([1, -1], abs=1e-4)


def test_position_similarity_is_the_cosine():
    model = random_model()
    drawn = weights(model).figures["Position embeddings"].data[0].z
    assert drawn[2, 5] == pytest.approx(torch.cosine_similarity(model.W_pos[2], model.W_pos[5], 0).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: weights("gpt2"), "expected a TransformerLens model"),
        (lambda model: weights(model, "L0H0"), "expected a Batch"),
        (lambda model: weights(model, Batch.from_tokens([[1, 50]], [2])), "token 50"),
        (lambda model: weights(model, heads=3), "names of heads, such as L0H0, not 3"),
        (lambda model: weights(model, heads="L0.mlp"), "names of heads"),
        (lambda model: qk_circuit(model, None), "one head"),
        (lambda model: qk_circuit(model, "L5H0"), "no component 'L5H0'"),
        (lambda model: ov_circuit(model, ["L0H0", "L0H1"]), "one head"),
    ],
)
def test_a_mistaken_argument_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(random_model())


def test_uniform_cross_attention_scores_every_key_alike():
    model = random_model(architecture="encoder-decoder", cross_attention="mean")
    assert not qk_circuit(model, "cross.L0H0").AB.any()
    assert qk_circuit(model, "dec.L0H0").AB.any()
