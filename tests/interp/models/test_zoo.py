"""On every architecture, each analysis agrees with plain torch hooks on Hugging Face's model, or refuses."""

from functools import cache
from statistics import fmean

import pytest
import torch
import zoo
from zoo import HEAD_1
from zoo_table import (
    CLEAN,
    CORRUPT,
    TABLE,
)

import interp
from analyses.ablate import ablate
from analyses.attention import attention_patterns
from analyses.attribute import attribute
from analyses.circuit import check_circuit
from analyses.patch import patch
from analyses.weights import ov_circuit, qk_circuit, weights
from interp import Batch, InputError
from interp.models.describe import describe
from interp.models.graph import Graph

pytestmark = pytest.mark.lens


RIGHT, WRONG = [[7], [16], [23], [38]], [[10, 4, 8, 15, 16, 23], [11, 3, 5, 7, 9, 12], [24], [5, 6]]
PAIRS = Batch.from_tokens(CLEAN, RIGHT, corrupt=CORRUPT)


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def patched(model, name):
    return patch(model, PAIRS, components=name, metric="logprob").to_frame().patched.item()


def mean_patched(reference, *where):
    return fmean(reference.patched(*row, *where) for row in zip(CLEAN, CORRUPT, RIGHT, strict=True))


def check_ablate(model, reference):
    def difference(**edits):
        rows = zip(CLEAN, RIGHT, WRONG, strict=True)
        return fmean(reference.logprob(p, a, **edits) - reference.logprob(p, w, **edits) for p, a, w in rows)

    scores = ablate(model, Batch.from_tokens(CLEAN, RIGHT, wrong=WRONG), components="L0H1,L1.mlp", method="zero")
    before, others = difference(), torch.arange(zoo.WIDTH) // 8 != 1
    assert scores.baseline == close(before)
    assert scores.summary["executor"] == ("hooks" if "circuit" in reference.refused else "engine")
    assert scores["L0H1"] == close(before - difference(inputs=[(reference.heads(0), lambda z: z * others)]))
    assert scores["L1.mlp"] == close(before - difference(outputs=[(reference.mlp(1), torch.zeros_like)]))


def check_patch(model, reference):
    assert patched(model, "L1H1") == close(mean_patched(reference, reference.heads(1), HEAD_1))


def check_query(model, reference):
    assert patched(model, "L0H1.q") == close(mean_patched(reference, *reference.query_of_head_1(0), "outputs"))


def check_resid_mid(model, reference):
    """All that follows reads this one stream, so patching it restores the clean run."""
    assert patched(model, "L0.resid_mid") == close(fmean(map(reference.logprob, CLEAN, RIGHT)))


def check_attribute(model, reference):
    def difference(logits):
        return close(fmean(float(row[7] - row[9]) for row in logits))

    scores = attribute(model, Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4), total=False)
    assert scores["L1H1"] == difference(reference.direct_logits(row, reference.heads(1), HEAD_1) for row in CLEAN)
    assert scores.to_frame().effect.sum() == difference(reference.uncapped_logits(row) for row in CLEAN)
    if hasattr(reference.mlp(1), "weight"):  # a mixture of experts has no one layer of neurons
        neuron = scores.tables["neurons"].set_index("component").effect["L1N3"]
        assert neuron == difference(reference.direct_logits(row, reference.mlp(1), 3) for row in CLEAN)


def check_attention(model, reference):
    found = attention_patterns(model, PAIRS, heads="L1H1")["L1H1"]
    for pattern, row in zip(found, CLEAN, strict=True):
        expected = reference.run(row, output_attentions=True).attentions[1][0, 1]
        torch.testing.assert_close(pattern[: len(row), : len(row)], expected, atol=2e-5, rtol=0)


def check_weights(model, reference):
    assert len(weights(model, heads="L1H1").to_frame()) == 2 * zoo.HEADS
    scores, effects = qk_circuit(model, "L1H1").AB, ov_circuit(model, "L1H1").AB
    if cap := getattr(reference.model.config, "attn_logit_softcapping", None):
        scores = cap * (scores / cap).tanh()
    assert float(scores[5, 5] - scores[5, 9]) == close(reference.score_gap(9, 5, 1))
    torch.testing.assert_close(effects[5] - effects[9], reference.copied_logits(5, 9, 1), atol=2e-4, rtol=0)


def check_circuit_(model, reference):
    """A circuit of all heads but one is the clean run with that head's output taken from the corrupt run."""
    heads = [f"L{layer}H{head}" for layer in range(2) for head in range(zoo.HEADS) if (layer, head) != (0, 1)]
    found = check_circuit(model, PAIRS, heads, metric="logprob")
    clean, corrupt = (fmean(map(reference.logprob, side, RIGHT)) for side in (CLEAN, CORRUPT))
    rows = zip(CORRUPT, CLEAN, RIGHT, strict=True)
    kept = fmean(reference.patched(*row, reference.heads(0), HEAD_1) for row in rows)
    assert found["circuit"] * (clean - corrupt) == close(kept - corrupt)


def check_edge(model, reference):
    """Without the one edge from L0H1 to L1H1's query, only that query sees the corrupt run's head."""
    names = Graph(describe(model)).names
    found = check_circuit(model, PAIRS, [name for name in names if name != "L0H1->L1H1.q"], metric="logprob")
    clean, corrupt = (fmean(map(reference.logprob, side, RIGHT)) for side in (CLEAN, CORRUPT))
    kept = fmean(reference.without_edge_to_query(*row) for row in zip(CLEAN, CORRUPT, RIGHT, strict=True))
    assert found["circuit"] * (clean - corrupt) == close(kept - corrupt)


CHECKS = {
    "ablate": check_ablate,
    "patch": check_patch,
    "query": check_query,
    "resid_mid": check_resid_mid,
    "attribute": check_attribute,
    "attention": check_attention,
    "weights": check_weights,
    "circuit": check_circuit_,
    "edge": check_edge,
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @cache
    def open_(name):
        model_type, switches, _ = TABLE[name]
        original, folder = zoo.original(zoo.config(model_type, **switches)), tmp_path_factory.mktemp(name)
        original.save_pretrained(folder)
        return interp.load_pretrained(folder), zoo.Reference(original, TABLE[name][2])

    return open_


@pytest.mark.parametrize("analysis", CHECKS)
@pytest.mark.parametrize("name", TABLE)
def test_an_analysis_agrees_with_torch_hooks_or_refuses(opened, name, analysis):
    model, reference = opened(name)
    if cause := TABLE[name][2].get(analysis):
        with pytest.raises(InputError, match=cause):
            CHECKS[analysis](model, reference)
    else:
        CHECKS[analysis](model, reference)
