import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from models import configs, random_batch, random_model, random_state

from interp import InputError
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.edits.edit import Edit
from interp.edits.operations import Mean, Zero
from interp.measure.bind import bind
from interp.measure.generation import generate
from interp.measure.metrics import ACCURACY
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.sites import components
from interp.models.text import IdCodec
from interp.models.tokens import unpadded

END = 1


class Ending(IdCodec):
    def special(self, role):
        return END if role == "end" else None


def rows(tokens):
    return [unpadded(row) for row in tokens]


@pytest.mark.slow
@given(configs(), st.integers(0, 99), st.sampled_from([None, "zero", "mean"]))
def test_a_beam_of_one_is_greedy_and_a_row_ignores_its_batch(config, seed, method):
    assume(config.generates)
    batch = replace(random_batch(config, seed=seed), codec=Ending(), corrupt=None)
    executor, heads = choose_backend(build(config, random_state(config, seed)), batch), components(config, "z")[::2]
    edits = bind(executor, batch, [Edit(heads, Mean() if method == "mean" else Zero())] if method else [])
    made = generate(executor, batch, 5, edits)
    assert sweep(executor, replace(batch, answers=made, wrong=None), [edits], [ACCURACY]).edited.all()
    alone = [rows(generate(executor, batch[row], 5, edits, 3))[0] for row in range(len(batch))]
    assert rows(generate(executor, batch, 5, edits, 3)) == alone


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_a_beam_that_holds_everything_finds_the_best_by_enumeration(architecture, executor):
    model = random_model(architecture=architecture, d_vocab=4, seed=3)
    batch = replace(random_batch(describe(model)), codec=Ending())
    endings = [list(made) for size in (1, 2, 3) for made in itertools.product(range(4), repeat=size)]
    endings = [made for made in endings if END not in made[:-1] and (made[-1] == END or len(made) == 3)]

    def mean_logprob(row, made):
        tokens = torch.tensor([unpadded(batch.prompts[row]) + made[:-1]])
        logits = model(tokens) if batch.source is None else model(batch[row].source, tokens)
        return logits[0, -len(made) :].log_softmax(1)[range(len(made)), made].mean().item()

    best = [max(endings, key=lambda made: mean_logprob(row, made)) for row in range(len(batch))]
    assert rows(generate(choose_backend(model, batch, executor), batch, 3, beam=64)) == best


@pytest.mark.parametrize("beam", [0, 201])
def test_a_beam_out_of_range_is_refused(beam):
    model = random_model()
    batch = random_batch(describe(model))
    with pytest.raises(InputError, match="beam must be 1 to 200"):
        generate(choose_backend(model, batch), batch, 3, beam=beam)
