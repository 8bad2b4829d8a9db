"""What `explain` measures, by plain torch hooks on a Hugging Face decoder."""

import re
from contextlib import ExitStack

import pytest
import torch

from analyses.explain.means import PASSAGES

_OUTPUTS = {
    "H": r"\.{}\.(attn\.c_proj|attention\.dense|self_attn\.(o|out)_proj)$",
    "N": r"\.{}\.(mlp\.(c_proj|dense_4h_to_h|down_proj)|feed_forward\.(w2|down_proj))$",
}


class Plain:
    def __init__(self, original, prompt, answer, wrong=None):
        """The others are lists of ids."""
        self.original, self.prompt, self.answer, self.wrong = original, prompt, answer, wrong

    def reader(self, kind, layer):
        (module,) = (m for name, m in self.original.named_modules() if re.search(_OUTPUTS[kind].format(layer), name))
        return module

    @torch.no_grad()
    def logprobs(self, answer, hidden=None):
        """Of each token. No token after the range `hidden` may attend to it."""
        tokens = torch.tensor([self.prompt + answer[:-1]])
        mask = None
        if hidden:
            mask = torch.full((tokens.shape[1],) * 2, -torch.inf, dtype=self.original.dtype).triu(1)[None, None]
            mask[0, 0, hidden[1] :, hidden[0] : hidden[1]] = -torch.inf
        logits = self.original(tokens, attention_mask=mask, use_cache=False).logits[0, len(self.prompt) - 1 :]
        return logits.double().log_softmax(1)[range(len(answer)), answer]

    def value(self, hidden=None):
        wrong = self.logprobs(self.wrong, hidden).sum() if self.wrong else 0
        return float(self.logprobs(self.answer, hidden).sum() - wrong)

    def replaced(self, name, position, means):
        layer, kind, index = re.fullmatch(r"L(\d+)([HN])(\d+)", name).groups()

        def change(_, inputs):
            x = inputs[0].clone()
            width = x.shape[-1] // self.original.config.num_attention_heads if kind == "H" else 1
            columns = slice(int(index) * width, (int(index) + 1) * width)
            x[0, position : position + 1, columns] = means[int(layer)][columns] if kind == "H" else 0
            return x

        with self.reader(kind, layer).register_forward_pre_hook(change):
            return self.value()

    @torch.no_grad()
    def means(self, rows, layers):
        """Of the heads' outputs, over all but each row's first token."""
        seen = {layer: [] for layer in layers}
        with ExitStack() as stack:
            for layer, own in seen.items():
                hook = self.reader("H", layer).register_forward_pre_hook(lambda _, x, own=own: own.append(x[0][0, 1:]))
                stack.enter_context(hook)
            for row in rows:
                self.original(torch.tensor([row]), use_cache=False)
        return {layer: torch.cat(own).mean(0) for layer, own in seen.items()}


def passages(tokenizer, opening, context):
    return [(opening + tokenizer.encode(text, add_special_tokens=False))[:context] for text in PASSAGES]


def largest_errors(why, plain, reference):
    """Over every measured token, head and neuron."""
    whole = plain.value()
    assert why.baseline == pytest.approx(whole, abs=1e-4)
    frames = {name: getattr(why, name).to_frame() for name in ("tokens", "heads", "neurons")}
    means = plain.means(reference, {int(name[1:].split("H")[0]) for name in frames["heads"].component})
    errors = {"tokens": [r.effect - whole + plain.value((r.position, r.stop)) for r in frames["tokens"].itertuples()]}
    for name in ("heads", "neurons"):
        rows = frames[name][frames[name].exact].itertuples()
        errors[name] = [r.effect - whole + plain.replaced(r.component, r.position, means) for r in rows]
    return {name: max(map(abs, own)) for name, own in errors.items()}
