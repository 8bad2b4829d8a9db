"""An SAE's features go through the same screen as heads and neurons."""

import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp.backends.choice import choose_backend
from interp.edits.sae import SAE
from interp.measure.bind import bind
from interp.measure.candidates import Features
from interp.measure.estimates import estimate
from interp.measure.metrics import LOGPROB
from interp.measure.sweep import Sweep
from interp.models.describe import describe
from interp.models.sites import Site

FEATURES = 80


def random_sae(site, head, width, **fields):
    generator = torch.Generator().manual_seed(0)
    shapes = [(width, FEATURES), (FEATURES,), (FEATURES, width), (width,)]
    return SAE("random", site, head, "standard", *(0.3 * torch.randn(s, generator=generator) for s in shapes), **fields)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_the_largest_features_are_those_of_measuring_all(metric, executor):
    model = random_model(act_fn="gelu")
    batch, sae = random_batch(describe(model), answer=2), random_sae(Site("resid_post", 0), None, 12)
    whole = hw.features(model, batch, sae, components=range(FEATURES), metric=metric).to_frame()
    screened = hw.features(model, batch, sae, screen=5, metric=metric, executor=executor)
    expected = whole.loc[whole.effect.abs().nlargest(5).index]
    assert list(screened.to_frame().component) == list(expected.component)
    assert screened.to_frame().effect.tolist() == pytest.approx(expected.effect.tolist(), abs=1e-4)
    assert screened.summary["features_measured"] < FEATURES


@pytest.mark.parametrize(
    ("site", "head", "width"), [(Site("resid_pre", 1), None, 12), (Site("z", 0), None, 8), (Site("z", 0), 1, 4)]
)
def test_the_halfway_estimates_add_up_to_the_derivative_with_every_feature_half_removed(site, head, width):
    model = random_model(act_fn="gelu").double()
    batch, sae = random_batch(describe(model)), random_sae(site, head, width, normalisation="layer_norm")
    backend = choose_backend(model, batch)
    features = Features(*bind(backend, batch, [sae.remove(0)]), sae)
    found = estimate(Sweep(backend, batch, features.covering, [LOGPROB]), features)

    def logprob(share):
        def removed(z, hook):
            edited = z.clone()
            read = edited if head is None else edited[:, :, head]
            active, scale, _ = sae.parts(read.flatten(2))
            read -= share * (active @ sae.W_dec.double() * scale).view_as(read)
            return edited

        hook = "blocks.0.attn.hook_z" if site.kind == "z" else "blocks.1.hook_resid_pre"
        with model.hooks([(hook, removed)]):
            return hw.measure(model, batch, hw.Edit("L0H0", hw.Scale(1)), metric="logprob").baseline

    assert float(found.halfway.sum()) == pytest.approx((logprob(0.495) - logprob(0.505)) / 0.01, rel=1e-3)
