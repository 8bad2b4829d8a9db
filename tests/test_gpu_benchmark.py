"""The benchmark of `make gpu`, at a tiny size, so that it works on the day that it meets a GPU."""

from contextlib import nullcontext

import pytest
from pretend_gpu import pretend_gpu

from benchmarks import gpu

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_headwise_is_exact_where_the_loop_is_not(device, capsys):
    with pretend_gpu() if device == "cuda" else nullcontext() as traffic:
        (race,) = gpu.report(gpu.LLAMA_8B | TINY, device, prompts=(3,))
    assert race.our_error < 2e-4 < race.loop_error < race.median_effect
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 3 |")
    assert device == "cpu" or traffic.tensor_core_products
