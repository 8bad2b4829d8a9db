import pytest
from models import random_batch, random_model

from analyses.ablate import ablate
from analyses.attribute import attribute
from analyses.patch import patch
from interp import InputError
from interp.models.describe import describe


@pytest.mark.parametrize("analysis", [ablate, patch])
def test_the_top_effects_are_exact_and_the_rest_are_marked(analysis):
    model = random_model(n_heads=4)
    batch = random_batch(describe(model), rows=12)
    whole, screened = analysis(model, batch), analysis(model, batch, screen=3)
    expected, found = whole.to_frame(), screened.to_frame()
    assert found.exact.sum() == 3
    assert expected.effect[found.exact].abs().min() > expected.effect[~found.exact].abs().max() - 0.005
    assert screened.baseline == whole.baseline
    errors = (found.effect - expected.effect).abs()
    assert errors[found.exact].max() < 1e-5 < errors[~found.exact].max() < 0.05
    assert found.low.notna().equals(found.exact)
    assert any("Only the 3 largest effects are exact" in warning for warning in screened.warnings)
    with pytest.raises(InputError, match="screening needs the engine"):
        analysis(model, batch, screen=3, executor="hooks")


def test_rough_effects_cannot_pass_for_total_effects():
    model = random_model()
    batch = random_batch(describe(model))
    whole = ablate(model, batch, components="all")
    assert attribute(model, batch, total=whole).to_frame().total[1] == whole["L0H0"]
    with pytest.raises(InputError, match="'screen': None"):
        attribute(model, batch, total=ablate(model, batch, components="all", screen=2))
