"""Two half-precision terms give float32's products, and their gradients, on tensor cores or emulated."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from pretend_gpu import pretend_gpu

from interp.models import tensor_cores
from interp.models.precision import contracted, widened_linear

gpu = nullcontext if torch.cuda.is_available() else pretend_gpu
ERROR = {torch.bfloat16: 2e-5, torch.float16: 2e-6}
"""Of a row, as a share of its length. One term gives 2e-3 and 2e-4."""
PRODUCTS = {
    "linear": ((5, 3, 48), (40, 48), lambda x, weight: widened_linear(x, weight, None), "rti,oi->rto"),
    "outputs": ((5, 3, 16), (40, 3, 16), lambda x, weight: contracted("thd,mhd->htm", x, weight), "thd,mhd->htm"),
    "inputs": ((3, 5, 48), (3, 16, 48), lambda x, weight: contracted("htm,hdm->thd", x, weight), "htm,hdm->thd"),
}


def error(found, expected):
    return float(((found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_product_and_its_gradient_are_those_of_float64(kind, dtype, size, device):
    x_shape, weight_shape, product, equation = PRODUCTS[kind]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(x_shape, generator=generator) * size
    weight = torch.randn(weight_shape, generator=generator).to(dtype)
    wide = x.double().requires_grad_()
    expected = torch.einsum(equation, wide, weight.double())
    slope = torch.randn(expected.shape, generator=generator) * size
    with gpu() if device == "cuda" else tensor_cores.two_terms(True):
        x = x.to(device).requires_grad_()
        found = product(x, weight.to(device)).mul_(1)  # an edit is made in place
        (gradient,) = torch.autograd.grad(found, x, slope.to(device))
        assert found.dtype == gradient.dtype == torch.float32
        assert error(found.detach(), expected.detach()) < ERROR[dtype]
        assert error(gradient, torch.autograd.grad(expected, wide, slope.double())[0]) < ERROR[dtype]


@pytest.mark.parametrize("dtype", ERROR)
def test_a_batch_of_gradients_is_one_product(dtype):
    weight = torch.linspace(-1, 1, 12).view(3, 4).to(dtype)
    x = torch.ones(1, 4, requires_grad=True)
    with tensor_cores.two_terms(True):
        output = widened_linear(x, weight, None)
    with mock.patch.object(tensor_cores, "_summed_in_float32", wraps=tensor_cores._summed_in_float32) as product:
        (found,) = torch.vmap(lambda slope: torch.autograd.grad(output, x, slope))(torch.eye(3)[:, None])
    torch.testing.assert_close(found[:, 0], weight.float())
    assert [call.args[0].shape for call in product.call_args_list] == [(6, 3)]


def test_rows_of_zeros_and_no_rows():
    with tensor_cores.two_terms(True):
        for rows in (0, 2):
            found = widened_linear(torch.zeros(rows, 4), torch.ones(3, 4, dtype=torch.float16), torch.ones(3))
            assert found.equal(torch.ones(rows, 3))


@pytest.mark.parametrize(("generation", "products"), [(6, 0), (7, 1), (8, 2)])
def test_only_a_card_that_has_tensor_cores_for_a_precision_uses_them(generation, products, monkeypatch):
    monkeypatch.setattr(tensor_cores, "_has_tensor_cores", tensor_cores._has_tensor_cores.__wrapped__)
    with pretend_gpu() as traffic, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        for dtype in ERROR:
            found = widened_linear(torch.ones(2, 4, device="cuda"), torch.ones(3, 4, device="cuda", dtype=dtype), None)
            assert found.tolist() == [[4] * 3] * 2
    assert len(traffic.tensor_core_products) == products
