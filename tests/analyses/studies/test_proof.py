"""The proof for max-list never counts a list that the model, run by TransformerLens in float32, gets wrong."""

import functools
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import random_state

from analyses.studies.max_list_proof import certify
from interp import Config, InputError
from interp.backends.build import build

VALUES = 6
CONFIG = Config(VALUES, 4, 8, 1, 1, 8, normalization_type=None)


def every_list(length):
    return torch.tensor(list(itertools.product(range(VALUES), repeat=length)))


@functools.cache
def trained(length, steps):
    model, lists = build(CONFIG, random_state(CONFIG)).requires_grad_(True), every_list(length)
    model.unembed.b_U.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(lists)[:, -1], lists.amax(1)).backward()
        optimizer.step()
    return {name: model.state_dict()[name].clone() for name in random_state(CONFIG)}


def checked(state, length):
    """The share proved, and the share right."""
    proof, lists = certify(CONFIG, state, length), every_list(length)
    with torch.no_grad():
        right = build(CONFIG, state)(lists)[:, -1].argmax(1) == lists.amax(1)
    covered = proof.covers(lists)
    assert right[covered].all()
    assert proof.counts() == lists.amax(1)[covered].bincount(minlength=VALUES).tolist() and proof.lists == len(lists)
    return float(covered.double().mean()), float(right.double().mean())


@given(
    st.integers(1, 4),
    st.sampled_from([0, 10, 30, 150]),
    st.sampled_from(sorted(random_state(CONFIG))),
    st.sampled_from([0, 0.1, 0.5, 2]),
    st.sampled_from([1, 1, 1, -1, 1e-4, 300, 1e12]),
    st.integers(0, 99),
)
def test_every_list_that_is_counted_is_answered_rightly(length, steps, damaged, noise, scale, seed):
    state = trained(length, steps)
    state = state | {damaged: scale * (state[damaged] + noise * random_state(CONFIG, seed)[damaged])}
    proved, right = checked(state, length)
    assert proved <= right


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_the_bound_is_nearly_tight_for_a_trained_model_and_not_empty_for_a_half_trained_one(length):
    assert checked(trained(length, 150), length)[0] > 0.98 and checked(trained(length, 10), length)[0] > 0.2


def test_a_margin_within_float32s_rounding_proves_nothing():
    """Every logit gains the same 1e9, which changes nothing in exact arithmetic and drowns the answer in float32."""
    state = {name: tensor.clone() for name, tensor in trained(2, 150).items()}
    state["unembed.W_U"] += 1e8 * torch.ones(8, 1)
    assert checked(state, 2)[0] == 0


def test_a_model_with_a_norm_is_refused():
    with pytest.raises(InputError, match="norm=none"):
        certify(config := Config(VALUES, 4, 8, 1, 1, 8), random_state(config), 3)
