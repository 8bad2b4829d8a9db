"""The engine equals hooks, on any config and any edit."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import answer_length, configs, random_batch, random_model, random_state, trials

from interp import InputError
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.backends.engine import forward, kernels, replay
from interp.edits.edit import BoundEdit
from interp.edits.operations import Mean, Resample, Zero
from interp.measure.means import measure_means
from interp.measure.metrics import ACCURACY, KL, LOGIT_DIFF, LOGPROB
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.hooks import HOOKS
from interp.models.sites import components

pytestmark = pytest.mark.lens
KINDS = [kind for kind in HOOKS if kind != "neurons"]


def both(model, batch, edits, metrics, **options):
    engine, hooks = (
        sweep(choose_backend(model, batch, name), batch, edits, metrics, **options) for name in ("engine", "hooks")
    )
    for part in ("clean", "corrupt", "edited"):
        torch.testing.assert_close(getattr(engine, part), getattr(hooks, part), atol=1e-4, rtol=1e-4)
    return engine


@st.composite
def cases(draw):
    config, seed = draw(configs()), draw(st.integers(0, 99))
    answer = answer_length(config, draw(st.sampled_from([1, 3])))
    batch = random_batch(config, seed=seed, ragged=draw(st.booleans()), answer=answer)
    metrics = draw(st.sampled_from([[LOGIT_DIFF], [LOGPROB, KL], [LOGIT_DIFF, LOGPROB]]))
    positions = draw(st.sampled_from([None, None, (1,), (-1,), (0, -2)]))
    return config, build(config, random_state(config, seed)), batch, metrics, positions


@given(cases(), st.sampled_from(["zero", "mean", "corrupt", "donor"]), st.booleans())
def test_ablation(case, method, with_persistent):
    config, model, batch, metrics, positions = case
    parts = components(config, "z") + components(config, "mlp_out")
    source = batch.corrupted() if method == "corrupt" else batch[torch.arange(len(batch)).roll(1)]
    whole = BoundEdit(tuple(parts), {"zero": Zero(), "mean": Mean()}.get(method, Resample(source)), positions)
    if method == "mean":
        means = measure_means(choose_backend(model, batch), batch, {positions: {p.site for p in parts}}, batch)
        whole = replace(whole, means=means[positions])
    edits = [[whole.only([part])] for part in parts] + [[whole.only(parts[::2])]]
    both(model, batch, edits, metrics, persistent=[whole.only(parts[1::3])] if with_persistent else [])


@given(cases(), st.booleans())
def test_patching_at_every_kind_of_site(case, denoise):
    config, model, batch, metrics, positions = case
    parts, corrupt = [part for kind in KINDS for part in components(config, kind) if not part.head], batch.corrupted()
    edits = trials(parts, Resample(batch if denoise else corrupt), positions)
    both(model, batch, edits, metrics, corrupt=corrupt, edit_corrupt=denoise)


@settings(max_examples=30)
@given(cases(), st.sampled_from(["q", "k", "v", None]))
def test_path_patching(case, kind):
    config, model, batch, metrics, positions = case
    to = tuple(components(config, kind)[1::2] or components(config, kind)) if kind else ()
    senders = components(config, "z")[::2] + components(config, "mlp_out")
    both(model, batch, trials(senders, Resample(batch.corrupted()), positions), metrics, to=to)


def test_the_answer_does_not_depend_on_chunks_or_neighbours(monkeypatch):
    model = random_model()
    batch = random_batch(describe(model), rows=12, answer=3)
    edits = trials(components(describe(model), "z"), Zero())
    together = both(model, batch, edits, [LOGIT_DIFF]).edited
    assert together.std(1).min() > 1e-3
    monkeypatch.setattr(replay, "CHUNK_FLOATS", 1)
    alone = torch.cat([both(model, batch[row], edits, [LOGIT_DIFF]).edited for row in range(len(batch))], 2)
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)


def test_an_edit_that_changes_nothing_costs_nothing(monkeypatch):
    model = random_model()
    batch = random_batch(describe(model))
    monkeypatch.setattr(replay.EngineRun, "_replay", None)
    edits = trials(components(describe(model), "z"), Resample(batch))
    measured = sweep(choose_backend(model, batch), batch, edits, [LOGPROB])
    assert (measured.edited == measured.clean[:, None]).all()


def test_the_users_hooks_are_obeyed_and_kept():
    model = random_model()
    batch = random_batch(describe(model))
    edit = [BoundEdit(tuple(components(describe(model), "z")[:2]), Zero())]
    expected = sweep(choose_backend(model, batch), batch, [edit], [LOGPROB]).edited[:, 0]
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * 0)
    executor = choose_backend(model, batch)
    assert (executor.name, executor.reason) == ("hooks", "the model has hooks attached")
    torch.testing.assert_close(sweep(executor, batch, [edit], [LOGPROB]).clean, expected, atol=1e-5, rtol=0)
    assert len(model.hook_dict["blocks.0.attn.hook_z"].fwd_hooks) == 1
    with pytest.raises(InputError, match="hooks attached"):
        choose_backend(model, batch, "engine")


def test_a_model_that_the_engine_gets_wrong_runs_on_hooks():
    model = random_model()
    batch = random_batch(describe(model))
    forward = model.forward
    model.forward = lambda tokens: forward(tokens) * 1.001
    executor = choose_backend(model, batch)
    assert executor.name == "hooks"
    assert "differ from the model's own" in executor.reason


def test_the_model_is_left_as_found_after_an_interrupt():
    model = random_model().train()
    batch = random_batch(describe(model))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    calls = []

    def interrupt(value, hook):
        calls.append(hook)
        if len(calls) == 4:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.hook_resid_post", interrupt)
    edits = trials(components(describe(model), "z"), Zero())
    with pytest.raises(KeyboardInterrupt):
        sweep(choose_backend(model, batch), batch, edits, [ACCURACY])
    assert sum(len(point._forward_hooks) for point in set(model.hook_dict.values())) == 1
    assert model.training
    assert all(torch.equal(before[name], weight) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("executor", ["auto", "hooks"])
def test_a_non_finite_output_is_an_error(executor):
    config = describe(random_model())
    state = random_state(config)
    state["blocks.0.mlp.b_out"][0] = torch.nan
    batch = random_batch(config)
    with pytest.raises(InputError, match="not finite"):
        sweep(choose_backend(build(config, state), batch, executor), batch, [], [ACCURACY])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_cuda_equals_cpu(architecture):
    model = random_model(architecture=architecture)
    batch = random_batch(describe(model), answer=3)
    edits = trials(components(describe(model), "z"), Resample(batch.corrupted()))
    expected = both(model, batch, edits, [LOGIT_DIFF]).edited
    found = both(model.to("cuda"), batch, edits, [LOGIT_DIFF]).edited
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_hooks_batch_edits_and_unembed_only_what_is_scored_unless_the_user_has_hooks(family, monkeypatch):
    model, seen = family("gpt2").model, []
    batch = random_batch(describe(model), ragged=False)
    edits = trials(components(describe(model), "z"), Zero())
    with model.unembed.register_forward_hook(lambda _, inputs, logits: seen.append(logits.shape[:2])):
        sweep(choose_backend(model, batch, "hooks"), batch, edits, [LOGPROB])
        assert seen[-1] == (8 * 6, 1)
        with model.hooks([("blocks.0.attn.hook_z", lambda z, hook: None)]):
            sweep(choose_backend(model, batch), batch, edits, [LOGPROB])
        assert seen[-1] == (6, 5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_layers_of_a_replay_never_wait_for_the_gpu(monkeypatch):
    model, block = random_model().to("cuda"), forward.block
    batch = random_batch(describe(model))

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return block(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    executor = choose_backend(model, batch, "engine")
    monkeypatch.setattr(forward, "block", strict)
    edits = trials(components(describe(model), "z"), Zero())
    assert sweep(executor, batch, edits, [LOGPROB]).edited.isfinite().all()


@pytest.mark.parametrize(("inputs", "outputs", "transposed"), [(128, 200, False), (192, 128, True), (8, 300, False)])
def test_a_product_and_its_gradients_are_torchs_own_on_either_kernel(inputs, outputs, transposed, monkeypatch):
    monkeypatch.setattr(kernels, "_default_skips_avx512", lambda: True)
    monkeypatch.setattr(kernels, "_WORTH_DIFFERENTIATING", 10_000)
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 7, inputs), (outputs, inputs), (outputs,), (3, 7, outputs)
    x, weight, bias, seed = (torch.randn(shape, generator=generator) for shape in shapes)
    given = [each.requires_grad_() for each in (x, weight.T.contiguous().T if transposed else weight, bias)]
    ours, theirs = kernels.linear(*given), torch.nn.functional.linear(*given)
    found, expected = ([y, *torch.autograd.grad(y, given, seed)] for y in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
