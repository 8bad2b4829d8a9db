"""Tiny random Hugging Face models of each family, with a byte-level tokenizer trained here."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from interp.data import datasets
from interp.models.tokens import unpadded

_WORDS = [datasets._NAMES, *datasets._OPENERS, *datasets._MOVES, *datasets._PLACES, *datasets._VERBS, *datasets._THINGS]


def tokenizer(bos=True):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "</s>", "<pad>", "[MASK]", "</script>"]
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + " ".join(_WORDS) + " and the a to,", *datasets._OPENERS], trainer)
    names = {"eos_token": "</s>", "pad_token": "<pad>", "mask_token": "[MASK]"} | ({"bos_token": "<s>"} if bos else {})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def original(family, vocabulary, context=48):
    ids = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    shape = ids | {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": context,
    }
    wide, t = shape | {"intermediate_size": 24}, transformers
    t5 = ids | {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 2}
    makers = {
        "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(**shape)),
        "neox": lambda: t.GPTNeoXForCausalLM(t.GPTNeoXConfig(**wide, rotary_pct=0.5)),
        "neox-serial": lambda: t.GPTNeoXForCausalLM(
            t.GPTNeoXConfig(**wide, rotary_pct=0.5, use_parallel_residual=False)
        ),
        "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**wide, num_key_value_heads=2)),
        "gemma2": lambda: t.Gemma2ForCausalLM(t.Gemma2Config(**wide, num_key_value_heads=2, head_dim=4)),
        "bert": lambda: t.BertForMaskedLM(t.BertConfig(**wide)),
        "t5": lambda: t.T5ForConditionalGeneration(t.T5Config(**t5)),
        "t5-gated": lambda: t.T5ForConditionalGeneration(t.T5Config(**t5, feed_forward_proj="gated-gelu")),
    }
    model, generator = makers[family](), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.3 + gain)
    return model.eval()


def save(folder, family, bos=True, context=48):
    words = tokenizer(bos)
    model = original(family, len(words), context)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model


def logprobs(original, batch, **options):
    """Row by row, with no padding, in plain torch."""
    found = []
    for row in range(len(batch)):
        prompt, answer = unpadded(batch.prompts[row]), unpadded(batch.answers[row])
        tokens = torch.tensor([prompt + answer])
        with torch.no_grad():
            if batch.source is None:
                logits = original(tokens).logits
            else:
                logits = original(torch.tensor([unpadded(batch.source[row])]), decoder_input_ids=tokens).logits
        found.append(logits[0, len(prompt) - 1 : -1].log_softmax(1)[range(len(answer)), answer].sum())
    return torch.stack(found)
