"""What `load_pretrained` cannot take is refused with the cause and the remedy. The hub is never asked."""

import gc
import json
import sys
from types import SimpleNamespace
from unittest import mock

import families
import pytest
import safetensors.torch
import torch
import transformers
import zoo
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError

from analyses.ablate import ablate_heads
from interp import Batch, InputError, load_pretrained
from interp.models.lens import major_version


def saved(folder, model_type="gpt2", head="CausalLM", **fields):
    """`fields` are written over those of config.json."""
    zoo.original(zoo.config(model_type), head).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def no_such_file(*_, **__):
    raise EntryNotFoundError("404")


@pytest.fixture
def hub(monkeypatch):
    """Stands in for a hub whose one model has a config and no other file that is asked for."""
    zoo.original(zoo.config("gpt2"))  # a module of Transformers that is first imported below would keep the stand-ins
    assert transformers.AutoTokenizer
    monkeypatch.setattr("transformers.utils.find_adapter_config_file", lambda name, revision: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", no_such_file)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda *args, **options: zoo.config("gpt2"))
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: pytest.fail("would ask for a conversion")
    )


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_task_head_is_never_dropped(tmp_path, head):
    with pytest.raises(InputError, match=f"GPT2For{head}.*use the language model"):
        load_pretrained(saved(tmp_path / "named", head=head))
    with pytest.raises(InputError, match="would be dropped"):
        load_pretrained(saved(tmp_path / "unnamed", head=head, architectures=None))


def test_a_quantized_model_is_called_that(tmp_path):
    with pytest.raises(InputError, match=r"quantized \(gptq\)"):
        load_pretrained(saved(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4}))


@pytest.mark.lens
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_checkpoint_in_fp8_is_unpacked(tmp_path, dtype):
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    path = saved(tmp_path, "llama", quantization_config=quantization) / "model.safetensors"
    plain, tensors = zoo.original(zoo.config("llama")), safetensors.torch.load_file(path)
    for name, weight in plain.named_parameters():
        if name.endswith("_proj.weight"):
            tensors[name] = (weight.data * 4).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in weight.shape], 0.25)
            weight.data = tensors[name].float() / 4
    safetensors.torch.save_file(tensors, path)
    model, tokens = load_pretrained(tmp_path, dtype=dtype), torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(model(tokens), plain(tokens).logits, atol=1e-4, rtol=0)
    assert ablate_heads(model, Batch.from_tokens(tokens, [6]), method="zero").summary["executor"] == "engine"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_torch_has_quantized_is_refused():
    model = torch.ao.quantization.quantize_dynamic(zoo.original(zoo.config("llama")), {torch.nn.Linear})
    with pytest.raises(InputError, match="is quantized; use the model that it was made from"):
        ablate_heads(model, Batch.from_tokens([[3, 4, 5]], [6]), method="zero")


def test_no_conversion_is_asked_for(hub):
    with pytest.raises(InputError, match=r"no weights in safetensors.*save_pretrained"):
        load_pretrained("owner/pickled")


@pytest.mark.parametrize(("kind", "cause"), [(GatedRepoError, "it is gated"), (RepositoryNotFoundError, "private")])
def test_a_closed_model_says_how_to_log_in(hub, monkeypatch, kind, cause):
    def refuse(*args, **options):
        raise OSError("First line.\nThe advice.") from kind("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(InputError, match=f"{cause}.*hf auth login"):
        load_pretrained("owner/closed")


def test_a_mistaken_name_is_named(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    mistakes = {None: "not None", "": "not ''", tmp_path: "tasks.load", tmp_path / "run.json": "is a file"}
    for name, message in (mistakes | {tmp_path / "absent": "there is no folder"}).items():
        with pytest.raises(InputError, match=message):
            load_pretrained(name)


@pytest.mark.lens
@pytest.mark.parametrize(
    ("model_type", "fields"), [("gpt2", {"scale_attn_weights": False}), ("gpt_neox", {"attention_bias": False})]
)
def test_what_transformer_lens_gets_wrong_is_refused(tmp_path, model_type, fields):
    with pytest.raises(InputError, match=r"TransformerLens (does not reproduce|cannot run)"):
        load_pretrained(saved(tmp_path, model_type, **fields))


@pytest.mark.lens
def test_bert_is_a_masked_model_whatever_class_saved_it(tmp_path):
    model = load_pretrained(saved(tmp_path, "bert", "PreTraining"))
    with pytest.raises(InputError, match="masked language model"):
        ablate_heads(model, Batch.from_tokens([[3, 4, 5]], [6]), method="zero")


@pytest.mark.lens
def test_a_decoder_without_its_causal_mask_is_not_shown_padding_or_answers(tmp_path):
    folder, rows = saved(tmp_path, "gemma3_text", use_bidirectional_attention=True), [[3, 4, 5], [6, 7, 8, 9, 10, 11]]
    if major_version() == 3:  # its bridge puts the mask back
        with pytest.raises(InputError, match="does not reproduce"):
            load_pretrained(folder)
        return
    model = load_pretrained(folder)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = sum(original(torch.tensor([row])).logits[0, -1].log_softmax(0)[7].item() for row in rows) / 2
    scores = ablate_heads(model, Batch.from_tokens(rows, [7, 7]), method="zero", metric="logprob")
    assert scores.baseline == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="not a causal"):
        ablate_heads(model, Batch.from_tokens(rows, [[7, 8], [7, 8]]), method="zero")


@pytest.mark.lens
def test_loading_a_multimodal_model_installs_nothing(tmp_path, monkeypatch):
    words = families.tokenizer()
    original = zoo.original(zoo.config("gemma3", **zoo.multimodal(vocab_size=len(words))))
    original.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr("subprocess.check_call", lambda command, **options: pytest.fail(f"would run {command}"))
    tokens = torch.tensor([words.encode("Tom gave")])
    torch.testing.assert_close(load_pretrained(tmp_path)(tokens), original(tokens).logits, atol=1e-4, rtol=0)


def test_the_tokenizer_is_loaded_once(family, monkeypatch):
    folder = family("gpt2").folder
    loads = mock.Mock(wraps=transformers.AutoTokenizer.from_pretrained)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", loads)
    assert load_pretrained(folder).cfg.default_prepend_bos
    assert loads.call_count == 1 and gc.isenabled()
