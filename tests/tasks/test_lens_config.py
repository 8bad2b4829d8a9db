"""A task whose `config` is TransformerLens's own, under either version."""

import random
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import pytest
import torch
import transformer_lens as lens
from fragile import Fragile

import headwise as hw

pytestmark = pytest.mark.lens

IS_VERSION_3 = version("transformer-lens").startswith("3.")
LensConfig = lens.HookedTransformerConfig if IS_VERSION_3 else lens.TransformerBridgeConfig
SHAPE = {"d_vocab": 10, "n_ctx": 4, "d_model": 16, "n_layers": 2, "d_head": 4}
FIELDS = {}
"""What the task adds to `SHAPE`."""


@dataclass(frozen=True)
class WithLensConfig(Fragile):
    def config(self):
        return LensConfig(**(SHAPE | FIELDS))


@pytest.fixture
def train(monkeypatch):
    def with_fields(fields, **options):
        monkeypatch.setitem(globals(), "FIELDS", fields)
        return hw.train(WithLensConfig, steps=8, lr=0.05, progress=False, **options)

    return with_fields


def own_model(config):
    return lens.HookedTransformer(config) if IS_VERSION_3 else lens.TransformerBridge.boot_native(config)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"attn_only": True, "act_fn": "solu", "normalization_type": None, "n_heads": 3, "default_prepend_bos": False},
        {"act_fn": "gelu_new", "d_mlp": 24, "normalization_type": "LNPre", "eps": 0.1, "d_vocab_out": 12},
        {"act_fn": "silu", "gated_mlp": True, "normalization_type": "RMS", "final_rms": True, "n_key_value_heads": 2},
        {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True, "rotary_dim": 4, "attn_scale": 2.0},
        {"attention_dir": "bidirectional", "act_fn": "gelu", "normalization_type": "RMSPre", "device": "cpu"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_the_trained_model_is_the_one_that_transformer_lens_builds(fields, train):
    run = train(fields)
    theirs = own_model(run.task.config()).cpu()
    theirs.load_state_dict(run.model.state_dict(), strict=True)
    batch = run.task.data("validation", 1000)
    logits = theirs(batch.inputs)
    torch.testing.assert_close(run.model(batch.inputs), logits)
    loss = torch.nn.functional.cross_entropy(logits[:, -1], batch.answers[:, 0])
    assert loss.item() == pytest.approx(run.history.validation_loss.iloc[-1], abs=1e-4)  # which the engine measured


def test_the_run_is_saved_reopened_and_analysed(train, tmp_path):
    run = train({"d_mlp": 32}, out=tmp_path)
    opened = hw.load(tmp_path)
    assert opened.spec.config == hw.Config(**SHAPE, n_heads=4, d_mlp=32)
    assert train({"d_mlp": 32}, out=tmp_path).history.equals(run.history)
    assert opened.task_with(note="other").note == "other"
    heads = hw.ablate_heads(opened.model, opened.task.data("test", 100))
    assert len(heads.to_frame()) == 8
    assert heads.baseline == pytest.approx(hw.evaluate(run, examples=100).accuracy)
    with pytest.raises(hw.InputError, match="d_mlp=32, not 48"):
        train({"d_mlp": 48}, out=tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"use_attn_scale": False},
        {"attn_scale": 3.0},
        {"parallel_attn_mlp": True},
        {"final_rms": True},
        {"use_local_attn": True, "window_size": 2, "attn_types": ["local", "local"]},
        {"dtype": torch.float64},
        {"init_mode": "xavier_uniform"},
        {"initializer_range": 0.02},
        {"act_fn": "solu_ln"},
        {"d_mlp": 0},
        {"d_vocab": -1},
        {"attention_dir": "casual"},
        {"normalization_type": "BN"},
        {"positional_embedding_type": "shortformer"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, train):
    with pytest.raises(hw.InputError) as refusal:
        train(fields)
    assert all(name in str(refusal.value) for name in fields)


def test_rotary_positions_must_pair_adjacent_dimensions(train):
    with pytest.raises(hw.InputError, match="rotary_adjacent_pairs=True"):
        train({"positional_embedding_type": "rotary"})


def test_no_field_is_silently_ignored(monkeypatch):
    """Each field in turn is changed, and must then be refused or change the model."""
    task = WithLensConfig()
    plain = hw.train(task, steps=0, progress=False).spec.config
    ignored = set()
    for name, value in [*vars(task.config()).items(), ("a_later_field", None)]:
        if name in SHAPE:  # other fields' defaults follow from these
            config = LensConfig(**(SHAPE | {name: another_value(value)}), n_heads=4)
        else:
            config = LensConfig(**SHAPE)
            setattr(config, name, another_value(value))
        monkeypatch.setattr(WithLensConfig, "config", lambda _, config=config: config)
        try:
            if hw.train(task, steps=0, progress=False).spec.config == plain:
                ignored.add(name)
        except hw.InputError as error:
            assert name in str(error)
    assert ignored == {"n_params", "default_prepend_bos"}  # which do nothing to TransformerLens's own model either


def another_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * abs(value) + 10
    return 2 if value is None else "other"


def test_a_seed_is_refused_and_the_global_generators_are_left_alone(train):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = generators()
    with pytest.raises(hw.InputError, match=r"seed=7 \(give the seed to train\)"):
        train({"seed": 7})
    assert train({}).model.cfg.n_heads == 4
    assert generators() == before


def test_any_other_config_is_refused(monkeypatch):
    monkeypatch.setattr(WithLensConfig, "config", lambda _: SHAPE)
    with pytest.raises(hw.InputError, match=r"must give a headwise\.Config, HookedTransformerConfig or"):
        hw.train(WithLensConfig)
