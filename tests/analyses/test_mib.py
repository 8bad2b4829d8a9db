"""The MIB benchmark's graph files and its two areas, against its definitions written out on TransformerLens's hooks."""

import gzip
import json
import re
from collections import defaultdict

import command_lines
import numpy as np
import pandas as pd
import pytest
import wired
from held_out import unrelated
from models import random_batch, random_model

from analyses.circuit import Circuit, check_circuit, find_circuit
from interp import InputError, Scores
from interp.models.describe import describe

SHAPES = ("plain", "parallel", "grouped")
FRACTIONS = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100


def model_of(shape):
    model = random_model(**{"n_heads": 4, "n_key_value_heads": 2} if shape == "grouped" else {})
    model.cfg.parallel_attn_mlp = shape == "parallel"
    return model


def pairs(model):
    return random_batch(describe(model), rows=12, ragged=False)


def all_edges(cfg):
    stream, edges = ["input"], []
    for layer in range(cfg["n_layers"]):
        heads = [f"a{layer}.h{head}" for head in range(cfg["n_heads"])]
        edges += [f"{sender}->{head}<{kind}>" for sender in stream for head in heads for kind in "qkv"]
        edges += [f"{sender}->m{layer}" for sender in stream + heads * (not cfg["parallel_attn_mlp"])]
        stream += [*heads, f"m{layer}"]
    return edges + [f"{sender}->logits" for sender in stream]


def graph(kept=(), scores=None, **cfg):
    cfg = {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 12} | cfg
    edges = {name: {"score": (scores or {}).get(name, 0.0), "in_graph": name in kept} for name in all_edges(cfg)}
    used = {node for name in kept for node in re.findall(r"input|logits|a\d\.h\d|m\d", name)}
    return {"cfg": cfg, "nodes": {name: {"in_graph": True} for name in used}, "edges": edges}


@pytest.fixture
def opened(tmp_path):
    def load(record):
        (tmp_path / "given.json").write_text(json.dumps(record))
        return Circuit.load(tmp_path / "given.json")

    return load


def by_hooks(shape):
    """Gives the faithfulness of some edges in MIB's names. Each query head has its own keys and values."""
    model = model_of(shape).requires_grad_(False)
    batch = pairs(model)
    for flag in ("use_split_qkv_input", "use_attn_result", "use_hook_mlp_in", "ungroup_grouped_query_attention"):
        setattr(model.cfg, flag, True)
    corrupt, every = model.run_with_cache(batch.corrupt)[1], all_edges(vars(model.cfg))

    def place(name, mlp):
        if found := re.fullmatch(r"a(\d)\.h(\d)(?:<(.)>)?", name):
            hook = f"hook_{found[3]}_input" if found[3] else "attn.hook_result"
            return f"blocks.{found[1]}.{hook}", (slice(None), slice(None), int(found[2]))
        return {"input": "hook_embed", "logits": "blocks.1.hook_resid_post"}.get(name, f"blocks.{name[1]}.{mlp}"), ...

    def value(kept):
        now, cut = {}, defaultdict(list)
        for sender, reader in (edge.split("->") for edge in every if edge not in kept):
            hook, at = place(reader, "hook_mlp_in")
            cut[hook].append((at, *place(sender, "hook_mlp_out")))

        def visit(x, hook):
            now[hook.name] = x = x.clone()
            for at, sent, head in cut[hook.name]:
                x[at] += (corrupt[sent] - now[sent])[head]
            return x

        logits = model.run_with_hooks(batch.prompts, fwd_hooks=[(lambda name: True, visit)])[:, -1]
        return float((logits.gather(1, batch.answers) - logits.gather(1, batch.wrong)).mean())

    empty, full = value([]), value(every)
    return lambda kept: (value(kept) - empty) / (full - empty)


def areas(scores, faithfulness):
    def curve(key):
        ranked = sorted(scores, key=lambda name: -key(scores[name]))
        return np.array([faithfulness(ranked[: int(fraction * len(ranked))]) for fraction in FRACTIONS])

    return np.trapezoid(abs(1 - curve(abs)), FRACTIONS), np.trapezoid(curve(float), FRACTIONS)


@pytest.fixture(scope="module")
def found():
    models = {shape: model_of(shape) for shape in SHAPES}
    return {
        shape: (model, find_circuit(model, pairs(model), validation=unrelated(pairs(model)), exact=1, mib=True))
        for shape, model in models.items()
    }


def saved(result):
    return json.loads(result.files["circuit-mib.json"])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_saved_graph_is_the_same_circuit_to_mib_and_to_us(shape, found, opened):
    model, result = found[shape]
    record = saved(result)
    assert sorted(record["edges"]) == sorted(all_edges(record["cfg"]))
    kept = [name for name, edge in record["edges"].items() if edge["in_graph"]]
    assert 0 < len(kept) < len(record["edges"])
    assert by_hooks(shape)(kept) == pytest.approx(result.summary["faithfulness"], abs=1e-4)
    assert {name for name, node in record["nodes"].items() if node["in_graph"]} == set(graph(kept)["nodes"])
    assert set(opened(record).edges) == set(result.circuit.edges)

    del record["cfg"]["n_key_value_heads"]  # as MIB itself writes it
    again = check_circuit(model, pairs(model), opened(record))
    assert set(again.circuit.edges) == set(result.circuit.edges)
    for key in ("faithfulness", "cmd", "cpr"):
        assert again.summary[key] == pytest.approx(result.summary[key], abs=1e-4)
    diagram = next(view for view in again.views if view.title == "The circuit")
    assert tuple(diagram.links[edge]["name"] for edge in diagram.steps[0]["links"])[:3] == result.circuit.edges[:3]
    for each in (result, again):
        assert any("share keys and values" in text for text in each.warnings) == (shape == "grouped")


@pytest.mark.parametrize("shape", ["plain", "parallel"])
def test_cmd_ranks_by_absolute_score_and_cpr_by_signed_score(shape, found):
    result = found[shape][1]
    scores = {name: edge["score"] for name, edge in saved(result)["edges"].items()}
    assert scores["m1->logits"] == result["L1.mlp->logits"]
    assert (result.summary["cmd"], result.summary["cpr"]) == pytest.approx(areas(scores, by_hooks(shape)), rel=1e-4)
    assert "CPR is" in result.finding and set(result.tables["faithfulness"].kind) == {"circuit", "random", "complement"}


def clear_pairs(model):
    """Pairs on which the clean prompt does better, so that some edges clearly help."""
    data = random_batch(describe(model), rows=200, ragged=False)

    def logit_diff(prompts):
        logits = model(prompts)[:, -1]
        return (logits.gather(1, data.answers) - logits.gather(1, data.wrong))[:, 0]

    return data[logit_diff(data.prompts) > logit_diff(data.corrupt) + 0.1]


def test_a_file_whose_helpful_edges_score_negative_gets_the_same_cpr_and_a_warning(opened):
    model = random_model()
    data = clear_pairs(model)
    record = saved(find_circuit(model, data, exact=1, mib=True))
    assert record["cfg"]["scores_are_estimates"]
    result = check_circuit(model, data, opened(record))
    for edge in record["edges"].values():
        edge["score"] *= -3
    again = check_circuit(model, data, opened(record))
    assert again.summary["cpr"] == pytest.approx(result.summary["cpr"], abs=1e-4)
    assert again.summary["scores_negated"] and not result.summary["scores_negated"]
    assert any("helpful edges have negative scores" in text for text in again.warnings)

    few = check_circuit(model, data[:2], opened(record))
    assert not few.summary["scores_negated"] and any("do not show it" in text for text in few.warnings)


@pytest.mark.parametrize("shape", SHAPES)
def test_areas_are_called_mibs_only_over_mibs_edges(shape, found):
    result = found[shape][1]
    is_mibs = result.summary["graph_edges"] == len(saved(result)["edges"])
    caption = next(view.caption for view in result.views if view.title == "CMD and CPR")
    assert is_mibs == (shape != "grouped") == result.summary["areas_as_in_mib"]
    assert ("MIB benchmark's two areas" in caption) == is_mibs
    assert ("other edges than MIB's" in result.finding) != is_mibs


@pytest.mark.parametrize("name", ["own.json", "own.json.gz"])
def test_saving_and_loading(name, found, tmp_path):
    (model, result), path = found["plain"], tmp_path / name

    def content():
        return json.loads((gzip.decompress if name.endswith(".gz") else bytes)(path.read_bytes()))

    result.circuit.save(path, format="mib")
    assert content() == saved(result)
    Circuit.load(path).save(path, format="mib")
    assert content() == saved(result)
    (loaded := Circuit.load(path)).save(path)
    assert content()["format"] == 1 and Circuit.load(path) == loaded

    with pytest.raises(InputError, match="pass model="):
        Circuit("L0H1,L1.mlp").save(path, format="mib")
    Circuit("L0H1,L1.mlp").save(path, format="mib", model=model)
    expected = {f"input->a0.h1<{kind}>" for kind in "qkv"} | {"input->m1", "a0.h1->m1"}
    expected |= {"input->logits", "a0.h1->logits", "m1->logits"}
    assert {name for name, edge in content()["edges"].items() if edge["in_graph"]} == expected
    assert "cpr" not in check_circuit(model, pairs(model), Circuit.load(path)).summary


def test_a_result_loads_as_it_was_saved(found, opened, tmp_path):
    model, result = found["grouped"]
    for index, each in enumerate([result, check_circuit(model, pairs(model), opened(saved(result)), mib=True)]):
        each.save(folder := tmp_path / str(index))
        loaded = Scores.load(folder)
        assert (loaded.circuit, loaded.finding, loaded.files) == (each.circuit, each.finding, each.files)
        pd.testing.assert_frame_equal(loaded.tables["areas"], each.tables["areas"])
        assert set(Circuit.load(folder / "circuit-mib.json").edges) == set(each.circuit.edges)


def test_shared_keys_and_values_are_never_split_or_renumbered_silently(found, opened, tmp_path):
    model, result = found["grouped"]
    with pytest.raises(InputError, match=r"input->a0\.h2<v>, but that edge for only 1 of the 2 heads"):
        check_circuit(model, pairs(model), opened(graph(["input->a0.h2<v>", "a0.h2->logits"], n_heads=4)))
    whole = opened(graph(["input->a0.h0<k>", "input->a0.h1<k>", "input->a0.h1<q>"], n_heads=4))
    with pytest.warns(UserWarning, match="pass model="):
        whole.save(tmp_path / "own.json")
    whole.save(tmp_path / "own.json", model=model)
    assert set(Circuit.load(tmp_path / "own.json").edges) == {"embed->L0H0.k", "embed->L0H1.q"}
    with pytest.warns(UserWarning, match="equal part"):
        result.circuit.save(tmp_path / "own.json", format="mib")


PATH = ["input->m0", "m0->logits"]
SCORES = {"input->m0": 0.5, "m0->logits": 0.25}


def changed(part, entries, kept=PATH, **given):
    record = graph(kept, **given)
    return record | {part: record.get(part, {}) | entries}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (graph(n_layers=1), "n_layers=1, but this one has n_layers=2"),
        (graph(d_model=768), "d_model=768, but this one has d_model=12"),
        (graph(parallel_attn_mlp=True), "parallel_attn_mlp=True"),
        (graph(n_key_value_heads=1), "n_key_value_heads=1"),
        (changed("cfg", {"n_heads": 2.5}), "n_heads must be a whole number"),
        ({"edges": graph()["edges"]}, "cfg is missing"),
        (changed("neurons", {}), "unknown key 'neurons'"),
        (changed("nodes", {"m0": {"in_graph": True, "neurons": [True, False]}}), "only some neurons of m0"),
        (changed("edges", {"m1->m0": {"score": 0, "in_graph": False}}), "lists m1->m0"),
        (changed("edges", {"input->a0.h0": {"in_graph": True}}), "'input->a0.h0' is not the name of an edge"),
        (changed("edges", {"m0->m1": {"in_graph": "false"}}), 'm0->m1 needs "in_graph"'),
    ],
)
def test_a_file_that_is_not_a_circuit_of_this_model_is_refused(record, message, found, opened):
    model = found["plain"][0]
    with pytest.raises(InputError, match=message):
        check_circuit(model, pairs(model), opened(record))


@pytest.mark.parametrize(
    ("record", "message", "ranks"),
    [
        (changed("nodes", {"m0": False}), "disagree on whether m0", False),
        (changed("nodes", {"m0": {"in_graph": True, "score": 1}}), "scores nodes", False),
        (graph(PATH, SCORES | {"m1->logits": float("nan")}), "m1->logits is nan", False),
        (graph(PATH, SCORES), "equal scores", True),
        (graph([], SCORES), "its circuit is empty", True),
    ],
)
def test_what_a_file_leaves_in_doubt_is_warned_of(record, message, ranks, found, opened):
    model = found["plain"][0]
    result = check_circuit(model, pairs(model), opened(record))
    assert any(message in text for text in result.warnings) and ("cpr" in result.summary) == ranks
    assert result.summary["edges"] == sum(edge["in_graph"] for edge in record["edges"].values())


def test_numbers_may_be_written_as_floats_or_text(found, opened):
    model, result = found["plain"]
    record = saved(result)
    record["cfg"] |= {"n_layers": 2.0, "n_heads": "2"}
    for edge in record["edges"].values():
        edge |= {"score": str(edge["score"]), "in_graph": int(edge["in_graph"])}
    again = check_circuit(model, pairs(model), opened(record)).summary
    assert (again["edges"], again["cpr"]) == pytest.approx((result.summary["edges"], result.summary["cpr"]), abs=1e-4)


def test_a_model_that_mib_has_no_graph_of_is_refused(opened, tmp_path):
    with pytest.raises(InputError, match="has no MLPs"):
        find_circuit(wired.model(), wired.pairs(8, 0), mib=True)
    with pytest.raises(InputError, match="has no MLPs"):
        check_circuit(wired.model(), wired.pairs(8, 0), opened(graph(n_heads=3, d_model=40)))
    with pytest.raises(InputError, match="is an encoder-decoder"):
        Circuit([]).save(tmp_path / "own.json", format="mib", model=random_model(architecture="encoder-decoder"))


def test_the_command_writes_a_graph_that_it_tests(family, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    shared = [str(family("gpt2").folder), "--data", "ioi", "--examples", "8"]
    assert command_lines.command("circuit")([*shared, "--exact", "1", "--mib", "--out", str(first)]) == 0
    assert (
        command_lines.command("circuit")([*shared, "--test", str(first / "circuit-mib.json"), "--out", str(second)])
        == 0
    )
    assert "ranked by the file's scores, CMD is" in capsys.readouterr().out
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (first, second)]
    assert summaries[0]["edges"] == summaries[1]["edges"]
    for folder, summary in zip((first, second), summaries, strict=True):
        points = pd.read_csv(folder / "areas.csv").query("ranking == 'signed'")
        assert summary["cpr"] == pytest.approx(np.trapezoid(points.faithfulness, FRACTIONS))
