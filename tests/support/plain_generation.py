"""Hugging Face's own `generate`, a row at a time and with no cache, under plain torch hooks on a Llama-like model."""

from contextlib import ExitStack

import torch
from zoo import HEAD_1


def _at(model, component, change):
    """`change` maps the component's `[position, feature]` to the same."""
    layer = model.model.layers[0]
    if component == "L0.resid_post":
        return layer.register_forward_hook(lambda _, __, output: change(output[0].clone())[None])
    if component == "L0H1":

        def one_head(_, inputs):
            heads = inputs[0].clone()
            heads[0, :, HEAD_1] = change(heads[0, :, HEAD_1].clone())
            return heads

        return layer.self_attn.o_proj.register_forward_pre_hook(one_head)
    raise ValueError(component)


@torch.no_grad()
def activation(model, component, prompt):
    seen = []
    with _at(model, component, lambda x: seen.append(x) or x):
        model(torch.tensor([prompt]))
    return seen[0]


def changed(model, component, places, new):
    """`new` maps the activations at a slice of positions to their new values."""

    def change(x):
        x[places] = new(x[places])
        return x

    return [_at(model, component, change)]


def masked(model, queries, keys):
    """In head 1 of every layer, a slice of queries cannot see these keys."""

    def cut(_, arguments, keywords):
        mask = keywords["attention_mask"].repeat(1, model.config.num_attention_heads, 1, 1)
        mask[0, 1, queries, keys] = torch.finfo(mask.dtype).min
        return arguments, keywords | {"attention_mask": mask}

    return [layer.self_attn.register_forward_pre_hook(cut, with_kwargs=True) for layer in model.model.layers]


def written(model, prompt, hooks, tokens):
    given = torch.tensor([prompt])
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        whole = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=tokens, use_cache=False)
    return whole[0, len(prompt) :].tolist()
