"""On long prompts the engine gives what hooks give, and an edit late in one costs its own tokens only."""

from unittest import mock

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SMALL, random_state, trials
from torch.nn import functional
from zoo_table import TABLE

import headwise as hw
from interp import Batch, Config
from interp.backends import backend
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.backends.engine import distinct, grouping
from interp.backends.engine.weights import Weights
from interp.edits.edit import BoundEdit
from interp.edits.operations import Knockout, Resample, Zero
from interp.measure.generation import generate
from interp.measure.metrics import KL, LOGIT_DIFF, LOGPROB
from interp.measure.recording import recorded
from interp.measure.sweep import sweep
from interp.models.hooks import HOOKS
from interp.models.sites import components, sites

LONG = SMALL | {"n_ctx": 160, "n_layers": 3}
SHAPES = [
    {},
    {"n_heads": 1},
    {"n_heads": 4, "n_key_value_heads": 2, "positional_embedding_type": "rotary", "rotary_adjacent_pairs": True},
]


def long_batch(rows=4, shared=60, own=(3, 9), answer=1, seed=0, vocabulary=11):
    """A common opening, then tokens of each row's own. A corrupt prompt differs in its last three tokens."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(count, top=vocabulary):
        return torch.randint(top, (int(count),), generator=generator)

    opening = tokens(shared)
    prompts = [torch.cat([opening, tokens(size, 3)]) for size in torch.randint(*own, (rows,), generator=generator)]
    corrupt = [torch.cat([row[:-3], row[-3:] + 1]) for row in prompts]
    answers = [tokens(1 + row % answer) for row in range(rows)]
    return Batch.from_tokens(prompts, answers, wrong=[(row + 1) % vocabulary for row in answers], corrupt=corrupt)


def long_model(**fields):
    config = Config(**LONG | fields)
    return config, build(config, random_state(config))


def agree(model, batch, edits, metrics, **options):
    engine, hooks = (
        sweep(choose_backend(model, batch, name), batch, edits, metrics, **options) for name in ("engine", "hooks")
    )
    for part in ("clean", "corrupt", "edited"):
        torch.testing.assert_close(getattr(engine, part), getattr(hooks, part), atol=1e-4, rtol=1e-4)
    return engine


@pytest.mark.lens
@settings(max_examples=15)
@given(
    st.sampled_from(SHAPES),
    st.sampled_from([{}, {"shared": 0, "own": (50, 90)}, {"rows": 1}, {"own": (3, 4)}, {"answer": 3}]),
    st.sampled_from([None, (-1,), (-3, -2), (55,), (2,)]),
    st.sampled_from(["zero", "persistent", "denoise", "paths", "knockout"]),
    st.sampled_from([-1, 300]),
)
def test_the_engine_equals_hooks(shape, examples, positions, kind, gathering):
    (config, model), batch = long_model(**shape, d_model=24), long_batch(**examples)
    parts = [part for site in HOOKS if site != "neurons" for part in components(config, site) if not part.head]
    writers = components(config, "z") + components(config, "mlp_out")
    corrupt = batch.corrupted()
    edits, options = {
        "zero": (trials(parts, Zero(), positions), {}),
        "persistent": (trials(writers, Zero(), positions), {"persistent": [BoundEdit((writers[0],), Zero(), (-2,))]}),
        "denoise": (trials(parts, Resample(batch), positions), {"corrupt": corrupt, "edit_corrupt": True}),
        "paths": (trials(writers, Resample(corrupt), positions), {"to": components(config, "v")[1:]}),
        "knockout": (trials(components(config, "pattern"), Knockout([0, 30, -2]), positions and (-1,)), {}),
    }[kind]
    with mock.patch.object(distinct, "_GATHERING", gathering):
        agree(model, batch, edits, [LOGIT_DIFF] if kind == "denoise" else [LOGPROB, KL], **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_what_is_recorded_or_generated_after_an_opening_is_what_hooks_give(shape):
    (config, model), batch = long_model(**shape), long_batch()
    engine, hooks = (choose_backend(model, batch, name) for name in ("engine", "hooks"))
    for kinds in (["z"], ["neurons", "resid_post"], ["pattern"]):
        wanted = [site for kind in kinds for site in sites(config, kind)[:2]]
        ours, theirs = (recorded(each, batch, wanted) for each in (engine, hooks))
        torch.testing.assert_close(
            [ours[site] for site in wanted], [theirs[site] for site in wanted], atol=1e-4, rtol=0
        )
    edits = [BoundEdit((components(config, "z")[0],), Zero(), (-2,))]
    assert torch.equal(generate(engine, batch, 3, edits), generate(hooks, batch, 3, edits))


@pytest.fixture
def work(monkeypatch):
    """The number of tokens that each pass takes through the first layer's MLP and the last's, and attention's keys."""
    linear, attention = Weights.linear, functional.scaled_dot_product_attention
    found = {"first": [], "last": [], "keys": []}

    def counted(self, name, x, *rest, **options):
        for layer, number in (("first", 0), ("last", self.config.n_layers - 1)):
            found[layer] += [x[..., 0].numel()] * (name == f"blocks.{number}.mlp.in")
        return linear(self, name, x, *rest, **options)

    def attended(q, k, *rest, **options):
        found["keys"].append(len(k) * k.shape[2])
        return attention(q, k, *rest, **options)

    monkeypatch.setattr(Weights, "linear", counted)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attended)
    return found


def test_late_edits_of_all_layers_share_one_pass_and_one_set_of_keys(work):
    (config, model), batch = long_model(d_model=32), long_batch(rows=2, shared=0, own=(70, 140))
    engine = choose_backend(model, batch, "engine")
    for calls in work.values():
        calls.clear()
    sweep(engine, batch, trials(components(config, "z"), Zero(), (-1,)), [LOGPROB])
    assert work["first"][1:] == [2 * 2] and work["last"][1:] == [6 * 2]
    assert max(work["keys"]) <= 2 * (batch.prompts.shape[1] + 6)


def test_a_common_opening_is_run_once_however_the_examples_are_chunked(work, monkeypatch):
    (_, model), batch = long_model(), long_batch(rows=5, shared=100)
    expected = hw.ablate(model, batch, positions=-1, executor="hooks").effects.values
    monkeypatch.setattr(backend, "CACHE_FLOATS", 1)
    found = hw.ablate(model, batch, positions=-1, executor="engine").effects.values
    assert found == pytest.approx(expected, abs=1e-4)
    assert sum(tokens > 20 for tokens in work["first"]) == 1 < 10 < len(work["first"])


def test_a_result_after_an_opening_is_of_the_weights_as_they_now_are():
    (_, model), batch = long_model(), long_batch()
    before = hw.ablate(model, batch, method="zero", positions=-1).effects.values
    model.blocks[0].mlp.W_in.data *= 2
    after, expected = (
        hw.ablate(model, batch, method="zero", positions=-1, executor=name).effects.values
        for name in ("engine", "hooks")
    )
    assert after == pytest.approx(expected, abs=1e-4) and after != pytest.approx(before, abs=1e-2)


def test_corrupt_prompts_may_have_an_opening_of_their_own(work):
    (config, model), batch = long_model(), long_batch()
    rows = [row[row >= 0] for row in batch.prompts]
    corrupt = [torch.cat([(row[:1] + 1) % 11, row[1:]]) for row in rows]
    batch = Batch.from_tokens(rows, [1] * 4, wrong=[2] * 4, corrupt=corrupt)
    edits = trials(components(config, "z"), Resample(batch), (-1,))
    agree(model, batch, edits, [LOGIT_DIFF], corrupt=batch.corrupted(), edit_corrupt=True)
    assert sum(tokens >= 60 for tokens in work["first"]) == 2


@pytest.mark.parametrize("name", ["gemma2-capped", "gemma3", "olmo2"])
def test_windows_caps_and_norms_of_real_families(name, tmp_path, monkeypatch):
    model_type, switches, _ = TABLE[name]
    zoo.original(zoo.config(model_type, **switches | {"max_position_embeddings": 160})).save_pretrained(tmp_path)
    model, batch = hw.load_pretrained(tmp_path), long_batch(rows=3)
    monkeypatch.setattr("interp.backends.engine.attention._BLOCK", 16)
    monkeypatch.setattr(grouping, "_BRANCH_TOKENS", 12)
    config = choose_backend(model, batch, "engine").config
    measured = agree(model, batch, trials(components(config, "z"), Zero(), (-3,)), [LOGPROB])
    assert (measured.edited != measured.clean[:, None]).any()
