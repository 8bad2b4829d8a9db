"""Tiny random Hugging Face models with their unusual switches on, and what plain torch hooks measure on them."""

import re
from contextlib import ExitStack

import torch
import transformers

VOCABULARY, WIDTH, HEADS, CONTEXT = 40, 32, 4, 32
HEAD_1 = slice(8, 16)
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // HEADS,
    "intermediate_size": 24,
    "ffn_dim": 24,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}


def config(model_type, **switches):
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = {*kind.attribute_map, *vars(kind())}
    shape = {kind.attribute_map.get(name, name): value for name, value in _SHAPE.items() if name in fields}
    if model_type in ("falcon", "gpt_bigcode"):  # these work it out from multi_query
        shape.pop("num_key_value_heads", None)
    return kind(**shape | switches)


def multimodal(**switches):
    """The fields of a Gemma 3 with a vision tower."""
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return {
        "text_config": config("gemma3_text", **switches).to_dict(),
        "vision_config": tower | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
    }


def gemma_4(**switches):
    """The fields of a Gemma 4. Its last tokens stand for images, films and sounds."""
    text = config("gemma4_text", vocab_size_per_layer_input=VOCABULARY, **switches)
    placeholders = {"image_token_id": 35, "video_token_id": 36, "audio_token_id": 37}
    return {"text_config": text, "tie_word_embeddings": text.tie_word_embeddings, **placeholders}


def original(settings, head="CausalLM"):
    model = getattr(transformers, f"AutoModelFor{head}").from_config(settings, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.2 + gain)
    return model.eval()


def _first(edit, output):
    return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)


class Reference:
    """Runs one row at a time, with no padding, and knows nothing of Headwise or TransformerLens."""

    def __init__(self, model, refused=()):
        self.model, self.refused = model, refused
        self.blocks = self._find(model, r"(transformer\.(h|blocks)|(gpt_neox|model|decoder|language_model)\.layers)")
        self.final_norm = self._find(
            model, r"(ln_f|norm_f|(model|gpt_neox|decoder|language_model)\.(norm|final_layer_?norm))"
        )

    @staticmethod
    def _find(root, pattern):
        return next((module for name, module in root.named_modules() if re.search(rf"(^|\.){pattern}$", name)), None)

    def heads(self, layer):
        """The module whose input is the heads' `z`, side by side."""
        return self._find(self.blocks[layer], r"\w*att\w*\.(o_proj|out_proj|c_proj|dense)")

    def mlp(self, layer):
        pattern = r"(mlp\.(down_proj|c_proj|dense_4h_to_h|fc_out|fc2)|fc2|ffn\.down_proj)"
        return self._find(self.blocks[layer], pattern) or self.blocks[layer].mlp

    def query_of_head_1(self, layer):
        """A module, and the features of its output that are that head's query."""
        block, size = self.blocks[layer], WIDTH // HEADS
        norm = self._find(block, "q_norm")
        if norm is not None and norm.weight.shape == (WIDTH,):
            return norm, slice(size, 2 * size)
        fused = self._find(block, "query_key_value")
        if fused is not None and not getattr(self.model.config, "multi_query", False):  # q, k and v of each head
            return fused, slice(3 * size, 4 * size)
        return self._find(block, "(q_proj|c_attn|qkv_proj|Wqkv|query_key_value)"), slice(size, 2 * size)

    @torch.no_grad()
    def run(self, tokens, inputs=(), outputs=(), **options):
        """`inputs` and `outputs` are pairs of a module and a function that may replace its input, or its output."""
        with ExitStack() as stack:
            for module, edit in inputs:
                stack.enter_context(module.register_forward_pre_hook(lambda _, x, edit=edit: (edit(x[0]), *x[1:])))
            for module, edit in outputs:
                stack.enter_context(module.register_forward_hook(lambda _, x, y, edit=edit: _first(edit, y)))
            tokens = torch.tensor([tokens])
            return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **options)

    def logprob(self, prompt, answer, **edits):
        logits = self.run(prompt + answer[:-1], **edits).logits[0, len(prompt) - 1 :]
        return float(logits.log_softmax(1)[range(len(answer)), answer].sum())

    def read(self, tokens, module, side="inputs"):
        seen = []
        self.run(tokens, **{side: [(module, lambda x: seen.append(x.clone()) or x)]})
        return seen[0]

    def patched(self, clean, corrupt, answer, module, features, side="inputs"):
        source = self.read(clean + answer[:-1], module, side)

        def edit(x):
            x = x.clone()
            x[..., features] = source[..., features]
            return x

        return self.logprob(corrupt, answer, **{side: [(module, edit)]})

    def uncapped_logits(self, tokens):
        return self.read(tokens, self.model.get_output_embeddings(), "outputs")[0, -1]

    def _norm_after(self, module):
        """The norm between a layer's output matrix and the stream, if there is one."""
        for layer, block in enumerate(self.blocks):
            if hasattr(block, "post_feedforward_layernorm") and module in (self.heads(layer), self.mlp(layer)):
                return block.post_feedforward_layernorm if module is self.mlp(layer) else block.post_attention_layernorm
        return None

    @torch.no_grad()
    def without_edge_to_query(self, clean, corrupt, answer):
        """Layer 1 is run on the stream as it would be with L0H1's corrupt output, for its head 1's query alone."""
        tokens, heads, norm = clean + answer[:-1], self.heads(0), self._norm_after(self.heads(0)) or (lambda x: x)
        z = self.read(tokens, heads)
        mixed = z.clone()
        mixed[..., HEAD_1] = self.read(corrupt + answer[:-1], heads)[..., HEAD_1]
        change, (module, features), seen = norm(heads(mixed)) - norm(heads(z)), self.query_of_head_1(1), []
        self.run(tokens, [(self.blocks[1], lambda x: x + change)], [(module, lambda x: seen.append(x.clone()) or x)])

        def edit(x):
            x = x.clone()
            x[..., features] = seen[0][..., features]
            return x

        return self.logprob(clean, answer, outputs=[(module, edit)])

    @torch.no_grad()
    def _written(self, module, x, features, scaled=True):
        """Through any norm that follows, at the scale that the whole output gives it, or at a scale of 1."""
        own = torch.zeros_like(x)
        own[..., features] = x[..., features]
        written = module(own) - module(own * 0)
        if (norm := self._norm_after(module)) is None:
            return written
        return written * (norm(module(x)) / module(x) if scaled else norm(torch.full_like(written, 1e3)))

    @torch.no_grad()
    def _logits_at_fixed_scale(self, written, stream=None):
        """The final norm divides by the scale of `stream`, or by nothing."""
        norm = self.final_norm
        eps = getattr(norm, "eps", getattr(norm, "variance_epsilon", 1e-5))

        def scale(x):
            x = x if "RMS" in type(norm).__name__ else x - x.mean(-1, keepdim=True)
            return (x.square().mean(-1, keepdim=True) + eps).sqrt()

        scaled = (norm(written) - norm(written * 0)) * scale(written) / (1 if stream is None else scale(stream))
        return scaled @ self.model.get_output_embeddings().weight.T

    @torch.no_grad()
    def direct_logits(self, prompt, module, features):
        """At the last position, of some features of the input of a module that writes to the stream."""
        written = self._written(module, self.read(prompt, module), features)
        return self._logits_at_fixed_scale(written, self.read(prompt, self.final_norm)).reshape(len(prompt), -1)[-1]

    def _bare(self, tokens, layer):
        """Options under which a layer is given these tokens' embeddings alone, all at position 0."""
        embedded = self.model.get_input_embeddings()(torch.tensor([tokens])).detach()
        at_zero = {"position_ids": torch.zeros(1, len(tokens), dtype=torch.long)}
        return {"inputs": [(self.blocks[layer], lambda _: embedded)], **at_zero}

    def score_gap(self, first, second, layer):
        """How much more head 1 scores `second` than `first` when `second` asks. Any bias by distance is taken off."""

        def gap(tokens):
            pattern = self.run(tokens, output_attentions=True, **self._bare(tokens, layer)).attentions[layer]
            return float(pattern[0, 1, 1].log().diff())

        return gap([first, second]) - gap([second, second])

    def copied_logits(self, token, other, layer):
        """What head 1 does to the logits by attending to `token`, less the same for `other`."""
        seen = []
        for each in (token, other):
            options = self._bare([each], layer)
            options["inputs"].append((self.heads(layer), lambda z: seen.append(z) or z))
            kept = self.run([each], output_attentions=True, **options).attentions[layer][0, 1, 0, 0]
            seen[-1] = seen[-1] / kept  # a sink takes some of the attention
        logits = self._logits_at_fixed_scale(
            self._written(self.heads(layer), seen[0] - seen[1], HEAD_1, False)
        ).flatten()
        return logits - logits.mean()
