"""Every operation again, as a plain hook on one unpadded example. It shares no code with `Edit`."""

import re
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch

import interp
from interp.models.tokens import unpadded

HOOKS = {
    "": "attn.hook_z",
    **{kind: f"attn.hook_{kind}" for kind in ("q", "k", "v", "pattern")},
    **{kind: f"hook_{kind}" for kind in ("resid_pre", "resid_mid", "resid_post")},
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "neurons": "mlp.hook_post",
}


class Example:
    def __init__(self, model, batch, row, answer=None):
        self.model, self.row, self.prompt = model, row, unpadded(batch.prompts[row])
        self.answer = unpadded(batch.answers[row]) if answer is None else answer
        self.source = None if batch.source is None else unpadded(batch.source[row])
        self.fed = self.prompt + self.answer[:-1]

    @torch.no_grad()
    def logits(self):
        """`[answer, token]`."""
        inputs = [torch.tensor([tokens]) for tokens in (self.source, self.fed) if tokens is not None]
        logits = self.model(*inputs)[0]
        return logits[None] if logits.ndim == 1 else logits[len(self.prompt) - 1 :]

    def logprob(self):
        return float(self.logits().log_softmax(1)[range(len(self.answer)), self.answer].sum())

    def extent(self, on_source):
        """The number of tokens, and of those in the prompt."""
        return (len(self.source),) * 2 if on_source else (len(self.fed), len(self.prompt))

    def places(self, on_source, positions):
        """Of each position that this example has, its place."""
        size, end = self.extent(on_source)
        places = {p: p if p >= 0 else end + p for p in (range(size) if positions is None else positions)}
        return {position: place for position, place in places.items() if 0 <= place < size}

    def activation(self, name):
        """`[position, feature]`."""
        seen = []
        with hooked(self.model, name, lambda x: seen.append(x.clone()) or x):
            self.logits()
        return seen[0]


def parts_of(name):
    """A neuron's `head` is a slice, so that it keeps an axis of features."""
    if neuron := re.fullmatch(r"(?:(\w+)\.)?L(\d+)N(\d+)", name):
        return neuron[1], int(neuron[2]), slice(int(neuron[3]), int(neuron[3]) + 1), "neurons"
    stack, layer, head, kind = re.fullmatch(r"(?:(\w+)\.)?L(\d+)(?:H(\d+))?(?:\.(\w+))?", name).groups()
    return stack, int(layer), None if head is None else int(head), kind or ""


def on_source(name):
    stack, _, _, kind = parts_of(name)
    return stack == "enc" or (stack == "cross" and kind in ("k", "v"))


@contextmanager
def hooked(model, name, change):
    """`change` maps the component's `[position, feature]` to the same."""
    stack, layer, head, kind = parts_of(name)
    block = {None: "blocks", "enc": "encoder"}.get(stack, "decoder")
    index = (0,) if head is None else (0, head) if kind == "pattern" else (0, slice(None), head)

    def at(kind, function):
        hook = HOOKS[kind].replace("attn", "cross_attn") if stack == "cross" else HOOKS[kind]
        point = model.hook_dict[f"{block}.{layer}.{hook}"]
        point.add_hook(lambda value, hook: function(value))
        attached.callback(point.remove_hooks)

    def edit(value):
        value = value.clone()
        value[index] = change(value[index].clone())
        return value

    with ExitStack() as attached:
        if kind == "resid_mid" and hasattr(model, "original_model"):  # there, its result reaches only the MLP
            before = []
            at("resid_pre", before.append)
            at("attn", lambda value: edit(value + before[-1]) - before[-1])
        else:
            at(kind, edit)
        yield


def as_wide(values, like):
    return torch.nn.functional.pad(values, (0, like.shape[-1] - values.shape[-1]))


def opening_share(examples, side, place):
    """The share of other distinct prompts that agree up to this place with one that begins in the commonest way."""
    prompts = {tuple(example.source if side else example.prompt) for example in examples}
    openings = Counter(prompt[: place + 1] for prompt in prompts if len(prompt) > place)
    return (max(openings.values(), default=1) - 1) / max(len(prompts) - 1, 1)


def counterparts(example, other, examples, side, place):
    """The places in `other` that stand for this place, each with its weight. None where `other` has no such token."""
    if place == 0:
        return [(0, 1)]
    size, end = other.extent(side)
    own_end = example.extent(side)[1]
    share = opening_share(examples, side, place) if place < own_end - 1 else 0
    weighted = [(place, share), (place - own_end + end, 1 - share)]
    return [(at if 0 < at < size else None, weight) for at, weight in weighted if weight]


def on_keys_of(example, other, examples, side, pattern, from_start):
    """One query's pattern in `other`, over the keys of `example`; and last, what it summed to."""
    keys = range(example.extent(side)[0])
    if from_start:
        moved = as_wide(pattern, torch.zeros(len(keys)))
    else:
        weighted = [counterparts(example, other, examples, side, key) for key in keys]
        moved = torch.tensor([sum(float(pattern[at]) * w for at, w in own if at is not None) for own in weighted])
    return torch.cat([moved.float(), pattern.sum()[None]])


def mean_of(example, reference, name, position, positions, causal):
    examples = [Example(example.model, reference, row) for row in range(len(reference))]
    side, (stack, _, _, kind) = on_source(name), parts_of(name)
    key_side, from_start = stack in ("enc", "cross"), causal and positions is not None and position >= 0
    first_counts = (example.source is not None and not side) or all(e.extent(side)[0] == 1 for e in examples)
    terms = {}
    for other in examples:
        values = other.activation(name)
        if kind == "pattern":
            values = torch.stack([on_keys_of(example, other, examples, key_side, x, from_start) for x in values])
        if positions is not None:
            terms.setdefault((0, 1), []).extend(values[at] for at in other.places(side, [position]).values())
            continue
        for way, (at, weight) in enumerate(counterparts(example, other, examples, side, position)):
            if at is not None:
                terms.setdefault((way, weight), []).append(values[at])
            elif len(values) > 1 or first_counts:
                terms.setdefault((way, weight), []).append(values[1:].mean(0) if len(values) > 1 else values[0])
    mean = sum(weight * torch.stack(rows).mean(0) for (_, weight), rows in terms.items())
    if kind != "pattern":
        return mean
    pattern, total = mean[:-1], mean[-1]
    if causal and positions is None:
        pattern[position + 1 :] = 0
    return pattern * total / pattern.sum() if pattern.any() else pattern


def source_places(example, source, side):
    """The source example's places, laid under this example's with a gap of None where its prompt is the shorter."""
    everyone = [Example(None, source, row) for row in range(len(source))]
    (size, end), (_, their_end) = example.extent(side), everyone[example.row].extent(side)
    shared = 1
    while shared < min(end, their_end) - 1 and opening_share(everyone, side, shared) > 0.5:
        shared += 1
    rest = [None] * end + list(range(min(shared, their_end - 1), their_end))
    prompt = [*range(shared), *rest[len(rest) - (end - shared) :]]
    return prompt + list(range(their_end, their_end + size - end))


def in_source(example, source, name, place, position, positions, causal):
    other, side = Example(example.model, source, example.row), on_source(name)
    values, (stack, _, _, kind) = other.activation(name), parts_of(name)
    if positions is None:
        at = next(at for at in source_places(example, source, side)[place:] if at is not None)
        at = max(at, 1) if 0 < place < example.extent(side)[1] - 1 else at
    else:
        at = position if position >= 0 else other.extent(side)[1] + position
    x = values[min(max(at, 0), len(values) - 1)]
    key_side = stack in ("enc", "cross")
    even = example.extent(key_side)[1] == other.extent(key_side)[1]
    if kind != "pattern" or even or (causal and positions is not None and position >= 0):
        return x[: place + 1] if causal else x
    keys = source_places(example, source, key_side)[: place + 1 if causal else None]
    moved = torch.tensor([0.0 if key is None or key >= len(x) else float(x[key]) for key in keys])
    return moved * x.sum() / moved.sum() if moved.any() else moved


def changer(example, data, name, edit):
    """Everything is worked out before any hook is attached."""
    model, op, side = example.model, edit.operation, on_source(name)
    places = {place: position for position, place in example.places(side, edit.positions).items()}
    stack, _, _, kind = parts_of(name)
    given, causal = {}, kind == "pattern" and stack in (None, "dec") and model.cfg.attention_dir == "causal"
    if source := getattr(op, "batch", None) or getattr(op, "source", None):
        given = {at: in_source(example, source, name, at, p, edit.positions, causal) for at, p in places.items()}
    if isinstance(op, interp.Mean):
        given = {
            at: mean_of(example, op.reference or data, name, p, edit.positions, causal) for at, p in places.items()
        }

    def new(x, place):
        match op:
            case interp.Zero():
                return x * 0
            case interp.Scale():
                return x * op.factor
            case interp.Add():
                return x + as_wide(op.vector if op.vector.ndim == 1 else op.vector[example.row], x)
            case interp.Set():
                return as_wide(op.vector if op.vector.ndim == 1 else op.vector[example.row], x)
            case interp.Mean() | interp.Resample():
                return as_wide(given[place], x)
            case interp.Project():
                basis = torch.atleast_2d(op.basis)
                whole = as_wide(x - as_wide(given[place], x) if given else x, basis)
                return x - as_wide(whole @ torch.linalg.pinv(basis) @ basis, x)
            case interp.Knockout():
                x[list(example.places(parts_of(name)[0] in ("enc", "cross"), op.keys).values())] = 0
                return x / x.sum() if x.any() else x
        return op.function(x[None])[0]

    def change(values):
        for place in places:
            values[place] = new(values[place].clone(), place)
        return values.tril() if causal else values

    return change


@contextmanager
def with_edits(example, data, edits):
    changes = [(name, changer(example, data, name, edit)) for edit in edits for name in edit.components]
    with ExitStack() as stack:
        # On a bridge, `resid_mid` shares its hook with attention's output, which comes first.
        for name, change in sorted(changes, key=lambda pair: pair[0].endswith("resid_mid")):
            stack.enter_context(hooked(example.model, name, change))
        yield


def logprobs(model, data, edits):
    found = []
    for row in range(len(data)):
        with with_edits(example := Example(model, data, row), data, edits):
            found.append(example.logprob())
    return torch.tensor(found, dtype=torch.float64)


def greedy(model, data, edits, steps):
    found = []
    for row in range(len(data)):
        made = []
        while len(made) < steps:
            with with_edits(example := Example(model, data, row, [*made, 0]), data, edits):
                made.append(int(example.logits()[-1].argmax()))
        found.append(made)
    return found
