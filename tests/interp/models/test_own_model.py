"""A model that the user has loaded, and goes on changing: Hugging Face's own, and the revisions of one on the hub."""

import copy
import json
import shutil

import command_lines
import families
import huggingface_hub.constants
import pandas as pd
import pytest
import torch
import transformers
import zoo
from own_models import PAIRS, TOKENS, original
from zoo_table import CLEAN

import headwise as hw
from analyses.cli.comparison import steps_of
from interp.backends import choice

pytestmark = pytest.mark.lens


def without_head(model):
    """By plain torch hooks: the logit difference with L0H1 zeroed."""
    reference, others = zoo.Reference(model), torch.arange(zoo.WIDTH) // 8 != 1
    logits = [reference.run(row, [(reference.heads(0), lambda z: z * others)]).logits[0, -1] for row in CLEAN]
    return pytest.approx(sum(float(row[7] - row[9]) for row in logits) / len(CLEAN), abs=1e-4)


def ablated(model):
    return hw.ablate(model, PAIRS, components="L0H1", method="zero")


def test_every_function_takes_it_and_leaves_it_as_it_was(tmp_path):
    families.save(tmp_path, "llama")
    own, ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train(), hw.load_pretrained(tmp_path)
    before = repr(own), own.config.to_json_string(), own.config._attn_implementation, copy.deepcopy(own.state_dict())
    data = hw.load_dataset("ioi", own, examples=4)
    assert torch.equal(data.prompts, hw.load_dataset("ioi", ours, examples=4).prompts)
    assert len(hw.read_prompts([{"clean": "Then Mary", "answer": " went"}], own)) == 1
    for analysis in (hw.ablate, hw.patch, hw.attribute, hw.attention, hw.prune_heads, hw.weights):
        pd.testing.assert_frame_equal(analysis(own, data).to_frame(), analysis(ours, data).to_frame(), atol=1e-5)
    torch.testing.assert_close(hw.activations(own, data, "L1H0"), hw.activations(ours, data, "L1H0"))
    torch.testing.assert_close(hw.qk_circuit(own, "L1H0").AB, hw.qk_circuit(ours, "L1H0").AB)
    assert hw.check_circuit(own, data, "L0H0,L1H1")["circuit"] == pytest.approx(
        hw.check_circuit(ours, data, "L0H0,L1H1")["circuit"], abs=1e-4
    )
    assert (repr(own), own.config.to_json_string(), own.config._attn_implementation) == before[:3] and own.training
    torch.testing.assert_close(own.state_dict(), before[3], atol=0, rtol=0)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "neox-parallel", "gemma2-capped"])
def test_no_answer_comes_from_stale_weights(name, wrap, tmp_path):
    """A write through `.data` leaves no trace in a tensor's version."""
    own = original(name)
    own.save_pretrained(tmp_path)
    model = hw.load_pretrained(tmp_path) if wrap else own
    changes = [lambda x: x.mul_(1.2), lambda x: x.data.mul_(0.7), lambda x: setattr(x, "data", x.data * 1.3)]
    for change in [lambda x: x, *changes]:
        for each in [own, model.original_model] if wrap else [own]:
            with torch.no_grad():
                for key, weight in each.named_parameters():
                    if ".qkv." not in key:  # a bridge splits these into parameters of its own, which may be views
                        change(weight)
        found = ablated(model)
        assert found.to_frame().ablated.item() == without_head(own) and found.summary["executor"] == "engine"


def test_the_self_check_is_made_again_only_when_the_model_or_the_length_has_changed(monkeypatch):
    own, checks, check = original("qwen3"), [], choice.scored_logits
    monkeypatch.setattr(choice, "scored_logits", lambda *given, **named: checks.append(1) or check(*given, **named))
    for data, total in ((PAIRS[:1], 1), (PAIRS[:1], 1), (PAIRS, 2), (PAIRS[:1], 2)):
        hw.patch(own, data)
        assert len(checks) == total
    factor = [1.0]
    own.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, x, y: y * factor[0])
    assert ablated(own).summary["executor"] == "engine"
    factor[0] = 3.0  # nothing that can be seen of the model has changed
    found = ablated(own)
    assert found.summary["executor"] == "hooks" and found.to_frame().ablated.item() == without_head(own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edited_changes_the_users_own_calls(dtype):
    own, others = original("qwen3").to(dtype), torch.arange(zoo.WIDTH) // 8 != 1
    plain = copy.deepcopy(own)
    zoo.Reference(plain).heads(0).register_forward_pre_hook(lambda _, x: x[0] * others)
    with torch.no_grad():
        before = own(TOKENS).logits
        with hw.edited(own, hw.Edit("L0H1", hw.Zero())) as inside:
            assert inside is own
            torch.testing.assert_close(own(TOKENS).logits, plain(TOKENS).logits, atol=1e-4, rtol=0)
            assert torch.equal(*(each.generate(TOKENS, max_new_tokens=5, do_sample=False) for each in (own, plain)))
            torch.testing.assert_close(own.model(TOKENS)[0], plain.model(TOKENS)[0], atol=1e-4, rtol=0)
        assert torch.equal(own(TOKENS).logits, before)


def test_a_tokenizer_is_not_guessed_once_tokens_have_been_added(tmp_path):
    families.save(tmp_path, "llama")
    own, rows = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), [{"clean": "a <new>", "answer": " to"}]
    words = transformers.AutoTokenizer.from_pretrained(tmp_path)
    words.add_tokens(["<new>"])
    own.resize_token_embeddings(len(words), mean_resizing=False)
    with pytest.raises(hw.InputError, match=r"model\.tokenizer = tokenizer"):
        hw.read_prompts(rows, own)
    own.tokenizer = words
    assert hw.read_prompts(rows, own).prompts[0, -1] == len(words) - 1


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (lambda: original("qwen3").model, "no unembedding"),
        (lambda: zoo.original(zoo.config("llama"), "SequenceClassification"), "only pretrained models that predict"),
        (lambda: original("qwen3").to("meta"), "one real device"),
    ],
)
def test_what_is_no_whole_language_model_is_refused(made, cause):
    with pytest.raises(hw.InputError, match=cause):
        ablated(made())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub cache, offline, that holds a model at three revisions. Gives them by name."""
    root, models = tmp_path / "cache" / "models--lab--tiny", {}
    (root / "refs").mkdir(parents=True)
    for number, revision in enumerate(["step1000", "step20", "main"], 1):
        folder = root / "snapshots" / (str(number) * 40)
        models[revision] = model = families.save(folder, "llama")
        model.lm_head.weight.data.mul_(number)
        model.save_pretrained(folder)
        (root / "refs" / revision).write_text(folder.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return models


def test_revisions_compare_as_checkpoints_do(hub, tmp_path, capsys):
    def command(revisions):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return command_lines.command("ablate")(
            ["lab/tiny", "--data", "ioi", "--examples", "4", "--revision", revisions, "--out", str(tmp_path / "out")]
        )

    assert command("step1000,step20") == 0
    overview = pd.read_csv(tmp_path / "out" / "overview.csv")
    data = hw.load_dataset("ioi", hw.load_pretrained("lab/tiny", revision="step20"), examples=4)
    assert list(overview.step) == [20, 1000]
    assert list(overview.baseline) == pytest.approx(
        [hw.ablate(hub[r], data).baseline for r in ("step20", "step1000")], abs=1e-4
    )
    assert json.loads((tmp_path / "out" / "step20" / "summary.json").read_text())["revision"] == "step20"
    assert command("main,step20") == 0
    assert list(pd.read_csv(tmp_path / "out" / "overview.csv").model) == ["main", "step20"]
    assert command("step7") == 2 and "at the revision 'step7'" in capsys.readouterr().err


def test_a_folder_has_no_revisions(family):
    with pytest.raises(hw.InputError, match="no revisions"):
        hw.load_pretrained(family("gpt2").folder, revision="step1000")


@pytest.mark.parametrize(
    ("revisions", "steps"),
    [
        (["step512", "step0"], [512, 0]),
        (["stage1-step500-tokens2B", "stage1-step1000-tokens5B"], [500, 1000]),
        (["stage1-step9000-tokens2B", "stage2-step1000-tokens5B"], [None, None]),
        (["step5k", "step900"], [None, None]),
    ],
)
def test_revisions_are_ordered_only_by_the_steps_of_one_run(revisions, steps):
    assert steps_of(revisions) == steps
