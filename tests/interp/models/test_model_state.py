"""Commands run a run's config and tensors. They must give what the whole TransformerLens model gives."""

from dataclasses import replace
from typing import get_args

import command_lines
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import configs, random_batch, random_state

import tasks
from analyses.ablate import ablate_heads
from analyses.attention import attention
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.models.adapters.model_state import ModelState
from interp.models.text import IdCodec
from tasks.is_sorted import Positions


@pytest.mark.lens
@pytest.mark.parametrize("positions", ["standard", "rotary"])
@settings(max_examples=10)
@given(configs(), st.integers(0, 99))
def test_plain_tensors_give_the_models_logits_and_scores(positions, config, seed):
    config = replace(config, positional_embedding_type=positions)
    state, batch = random_state(config, seed), random_batch(config, seed=seed, ragged=config.pads_freely)
    plain, model = ModelState(config, state, IdCodec()), build(config, state)
    backends = choose_backend(plain, batch), choose_backend(model, batch, "hooks")
    torch.testing.assert_close(*(each.run(each.feed(batch)).outcome.logits for each in backends), atol=1e-3, rtol=1e-3)
    ours, theirs = (attention(each, batch).to_frame().set_index("component").sort_index() for each in (plain, model))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("positions", get_args(Positions))
def test_a_command_agrees_with_hooks_under_every_scheme_of_positions(positions, tmp_path):
    run = tasks.train("is-sorted", positions=positions, steps=2, pool=256, out=tmp_path / "run", progress=False)
    words = [str(tmp_path / "run"), "--examples", "20", "--metric", "logprob", "--out", str(tmp_path / "out")]
    assert command_lines.command("ablate")(words) == 0
    on_hooks = ablate_heads(run.model, run.task.data("test", 20), metric="logprob", executor="hooks")
    found = pd.read_csv(tmp_path / "out" / "scores.csv").set_index("component").effect.to_dict()
    assert found == pytest.approx(on_hooks.to_frame().set_index("component").effect.to_dict(), abs=1e-4)
