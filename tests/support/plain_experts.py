"""Edits of experts and routers as plain torch hooks on a Hugging Face model, one row at a time."""

from contextlib import ExitStack

import torch


class PlainExperts:
    """An edit is a function that puts its hook on, and gives the handle."""

    def __init__(self, model):
        self.model = model
        self.layers = [module for name, module in model.named_modules() if name.endswith(".experts")]

    @torch.no_grad()
    def logprob(self, prompt, answer, *edits):
        with ExitStack() as stack:
            for edit in edits:
                stack.enter_context(edit())
            logits = self.model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        return float(logits.log_softmax(1)[range(len(answer)), answer].sum())

    def arguments(self, prompt, layer, *edits):
        """What the experts are given: the tokens, the experts that each is sent to, and their weights."""
        seen = []
        self.logprob(prompt, [0], *edits, self._before(layer, lambda *given: seen.append(given)))
        return seen[0]

    def output(self, layer, expert, x, chosen, weights):
        return self.layers[layer].forward(x, chosen, weights * (chosen == expert))

    def without(self, layer, expert):
        return self._before(layer, lambda x, chosen, weights: (x, chosen, weights * (chosen != expert)))

    def routed(self, layer, chosen, weights):
        return self._before(layer, lambda x, *_: (x, chosen, weights))

    def writing(self, layer, expert, values):
        def hook(_, given, total):
            return total - self.output(layer, expert, *given) + values

        return lambda: self.layers[layer].register_forward_hook(hook)

    def _before(self, layer, change):
        return lambda: self.layers[layer].register_forward_pre_hook(lambda _, given: change(*given))
