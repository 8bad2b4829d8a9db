"""A model with adapters, or a folder of one, against plain torch hooks on peft's own unmerged model."""

import copy
import json
import shutil
import sys

import command_lines
import families
import peft
import pytest
import safetensors.torch
import torch
import transformers
import zoo
from own_models import PAIRS, TOKENS
from pretend_hub import pretend_hub
from zoo_table import CLEAN

import headwise as hw

pytestmark = [pytest.mark.lens, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

OTHER_HEADS = torch.arange(zoo.WIDTH) // 8 != 1
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj", "o_proj"], r=2, use_dora=True),
    "on a tied embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"], r=2),
    "saved modules": lambda: peft.LoraConfig(target_modules=["v_proj"], r=2, modules_to_save=["lm_head", "norm"]),
    "ia3": lambda: peft.IA3Config(),
}


def adapted(kind="lora", base=None):
    model = peft.get_peft_model(base or zoo.original(zoo.config("llama", tie_word_embeddings=True)), ADAPTERS[kind]())
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            drawn = 0.1 * torch.randn(weight.shape, generator=generator)
            weight.data = drawn if "lora_A" in name or "lora_embedding_B" in name else weight.data + drawn
    return model.eval()


def without_head(model):
    """By plain torch hooks: the logit difference with L0H1 zeroed."""
    reference = zoo.Reference(model)
    logits = [reference.run(row, [(reference.heads(0), OTHER_HEADS.mul)]).logits[0, -1] for row in CLEAN]
    return pytest.approx(sum(float(row[7] - row[9]) for row in logits) / len(CLEAN), abs=1e-4)


def ablated(model, executor="engine"):
    return hw.ablate(model, PAIRS, components="L0H1", method="zero", executor=executor).to_frame().ablated.item()


@pytest.mark.parametrize("kind", [*list(ADAPTERS)[:-1], pytest.param("ia3", marks=pytest.mark.slow)])
def test_it_is_analysed_as_merged_and_left_as_it_was(kind):
    model = adapted(kind)
    before = repr(model), model.config.to_json_string(), copy.deepcopy(model.state_dict())
    assert ablated(model) == without_head(model)
    assert (repr(model), model.config.to_json_string()) == before[:2]
    torch.testing.assert_close(model.state_dict(), before[2], atol=0, rtol=0)


@pytest.mark.slow
def test_it_is_analysed_as_it_would_run_now():
    model = adapted()
    first = without_head(model)
    assert ablated(torch.compile(model, backend="eager")) == first
    assert ablated(model.get_base_model()) == first
    with model.disable_adapter():
        assert ablated(model) == without_head(model) != first.expected
    model.merge_adapter()
    assert ablated(model) == first


def test_half_precision_does_not_round_the_update():
    model = adapted(base=zoo.original(zoo.config("llama")).bfloat16())
    exact = without_head(copy.deepcopy(model).float())
    assert ablated(model) == exact
    assert ablated(model, "hooks") == exact


def test_edited_and_the_users_hooks_act_on_the_adapted_layer():
    model = adapted()
    with hw.edited(model, hw.Edit("L0H1", hw.Zero(), positions="last")) as inside:
        assert inside is model
        found = model(TOKENS).logits, model.generate(TOKENS, max_new_tokens=1, do_sample=False)[:, -1]
    heads = zoo.Reference(model).heads(0)
    with heads.register_forward_pre_hook(lambda _, x: torch.cat([x[0][:, :-1], x[0][:, -1:] * OTHER_HEADS], 1)):
        expected = model(TOKENS).logits
    torch.testing.assert_close(found, (expected, expected[:, -1].argmax(1)), atol=1e-4, rtol=0)
    with heads.register_forward_hook(lambda _, x, y: y * 3):
        assert ablated(model, "auto") == without_head(model)
    with (
        heads.lora_B.default.register_forward_hook(lambda _, x, y: y * 3),
        pytest.raises(hw.InputError, match="lora_B"),
    ):
        ablated(model)


def test_a_tokenizer_may_be_attached_to_the_wrapper(saved):
    words = transformers.AutoTokenizer.from_pretrained(saved[1])
    model = adapted(base=families.original("llama", len(words)))
    model.tokenizer = words
    assert len(hw.read_prompts([{"clean": "Then Mary", "answer": " went"}], model)) == 1


def test_a_prompt_that_was_tuned_is_refused():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(hw.InputError, match=r"PromptTuningConfig.*cannot be merged"):
        ablated(peft.get_peft_model(zoo.original(zoo.config("llama")), settings))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """An adapter that was trained with one more token, in a folder that is also a hub's repository."""
    root = tmp_path_factory.mktemp("adapter")
    families.save(root / "base", "llama")
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "base")
    words = families.tokenizer()
    words.add_tokens(["<new>"])
    base.resize_token_embeddings(len(words), mean_resizing=False)
    model = adapted(base=base)
    model.save_pretrained(root / "lab" / "lora")
    words.save_pretrained(root / "lab" / "lora")
    return model, root / "lab" / "lora"


def test_a_folder_or_repository_is_its_merged_model(saved, tmp_path):
    model, folder = saved
    with pretend_hub(folder.parents[1], tmp_path):
        loaded = hw.load_pretrained(folder), hw.load_pretrained("lab/lora", dtype="auto")
    for ours in loaded:
        tokens = hw.read_prompts([{"clean": "Then <new>", "answer": " went"}], ours).prompts
        assert tokens[0, -1] == model.config.vocab_size - 1
        torch.testing.assert_close(ours(tokens), model(tokens).logits, atol=1e-4, rtol=0)
    rounded = hw.ablate(hw.load_pretrained(folder, dtype="bfloat16"), PAIRS, components="L0H1", method="zero")
    assert any("adapter's update was rounded" in warning for warning in rounded.warnings)


@pytest.mark.slow
def test_a_command_takes_the_folder(saved, tmp_path):
    assert command_lines.run("ablate", saved[1], "--data", "ioi", "--examples", "4", "--out", tmp_path / "out") == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"base_model_name_or_path": "/absent"}, "is an adapter for '/absent'.*there is no folder"),
        ({"base_model_name_or_path": None}, "names no model"),
        ({"target_modules": ["q_proj"]}, "does not fit.*only one of them has"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"peft_type": "ODD"}, "peft does not know"),
    ],
)
def test_an_adapter_for_something_else_is_refused(fields, cause, saved, tmp_path):
    path = shutil.copytree(saved[1], tmp_path / "lora") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(hw.InputError, match=cause):
        hw.load_pretrained(path.parent)


def test_a_folder_that_cannot_be_read_says_why(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved[1], tmp_path / "lora")
    with monkeypatch.context() as patch, pytest.raises(hw.InputError, match=r"headwise\[peft\]"):
        patch.setitem(sys.modules, "peft", None)
        hw.load_pretrained(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(hw.InputError, match=r"has no adapter_model\.safetensors"):
        hw.load_pretrained(folder)
    safetensors.torch.save_file({}, folder / "model.safetensors")
    with pytest.raises(hw.InputError, match="both an adapter and a whole model"):
        hw.load_pretrained(folder)
