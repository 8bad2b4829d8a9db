"""Knockout and causal tracing equal plain Hugging Face hooks, on prompts whose subjects differ in place and length."""

import copy
import gc
import json
import zlib
from contextlib import contextmanager, nullcontext

import browsing
import numpy as np
import pandas as pd
import pytest
import torch
from models import random_batch, random_model
from pretend_gpu import pretend_gpu

import headwise as hw
from headwise.__main__ import main
from interp.edits.source_run import SourceRun
from interp.measure import journal
from interp.measure.reader import Reader
from interp.models.describe import describe

pytestmark = pytest.mark.lens

# Before the subject, the subject, after it, and the answer. The first two begin alike, with other subjects.
FACTS = [
    ("When ", "Tom", " and Sam went to the park", "Kate"),
    ("When Tom and ", "Sam went to the", " park", "Tom"),
    ("", "Zoë Q", " gave a", "Kate and Tom"),
    ("Once Kate and ", "Tom went", "", "Sam"),
    ("When ", "Tom", " and Sam went to the park", "Sam"),
]
DRAWS = 2


@pytest.fixture(scope="module")
def facts_file(tmp_path_factory):
    rows = [{"clean": "".join(fact[:3]), "subject": fact[1], "answer": fact[3]} for fact in FACTS]
    (path := tmp_path_factory.mktemp("facts") / "facts.json").write_text(json.dumps(rows))
    return path


class Plain:
    """One fact in Hugging Face's own model."""

    def __init__(self, made, row):
        tokenizer, (before, subject, after, answer) = made.model.tokenizer, FACTS[row]

        def ids(text):
            return tokenizer(text, add_special_tokens=False).input_ids

        self.model = copy.deepcopy(made.original)
        self.model.set_attn_implementation("eager")
        bos = [tokenizer.bos_token_id] * (self.model.config.model_type == "gpt2")
        self.prompt, self.answer = bos + ids(before + subject + after), ids(" " + answer)
        self.subject = list(range(len(bos + ids(before.rstrip())), len(bos + ids(before + subject))))
        body = self.model.base_model
        self.blocks = body.h if hasattr(body, "h") else body.layers
        self.attention = [block.attn if hasattr(block, "attn") else block.self_attn for block in self.blocks]

    @torch.no_grad()
    def logprob(self):
        logits = self.model(torch.tensor([self.prompt + self.answer[:-1]])).logits[0, len(self.prompt) - 1 :]
        return float(logits.log_softmax(1)[range(len(self.answer)), self.answer].sum())

    @contextmanager
    def at(self, kind, layers, change):
        def before(layer):
            return lambda _, inputs: (change(layer, inputs[0].clone()), *inputs[1:])

        def after(layer):
            def hook(_, __, out):
                return (change(layer, out[0].clone()), *out[1:]) if kind == "attn" else change(layer, out.clone())

            return hook

        handles = [
            self.blocks[n].register_forward_pre_hook(before(n))
            if kind == "resid_pre"
            else (self.attention[n] if kind == "attn" else self.blocks[n].mlp).register_forward_hook(after(n))
            for n in layers
        ]
        yield
        for handle in handles:
            handle.remove()

    def knocked_out(self, layers, heads):
        """Masks the scores before the softmax, as the paper does."""
        size = len(self.prompt) + len(self.answer) - 1
        mask = torch.full((1, 4, size, size), -torch.inf).triu(1)
        for head in heads:
            mask[0, head, len(self.prompt) - 1, self.subject] = -torch.inf

        def hook(_, args, kwargs):
            return args, kwargs | {"attention_mask": mask}

        handles = [self.attention[n].register_forward_pre_hook(hook, with_kwargs=True) for n in layers]
        value = self.logprob()
        for handle in handles:
            handle.remove()
        return value

    def traced(self, row, std, kind, layers):
        """The mean gain at each named position."""
        clean, gains = {}, np.zeros(len(self.prompt))
        with self.at(kind, layers, lambda layer, x: clean.setdefault(layer, x)):
            self.logprob()
        for draw in range(DRAWS):

            def blur(_, x, draw=draw):
                for at in self.subject:
                    rng = np.random.default_rng([0, zlib.crc32(b"L0.resid_pre"), row * DRAWS + draw, at])
                    x[0, at] += std * torch.tensor(rng.standard_normal(x.shape[2])).float()
                return x

            with self.at("resid_pre", [0], blur):
                noised = self.logprob()
                for at in range(self.subject[0], len(self.prompt)):
                    place = torch.tensor([at])
                    with self.at(kind, layers, lambda layer, x, p=place: x.index_copy(1, p, clean[layer][:, p])):
                        gains[at] += (self.logprob() - noised) / DRAWS
        inside, after = gains[self.subject], gains[self.subject[-1] + 1 :]
        named = {"subject:first": inside[:1], "subject:middle": inside[1:-1], "subject:last": inside[-1:]}
        named |= {"subject+1": after[:1], "further": after[1:-1], "last": gains[-1:]}
        return {name: values.mean() if len(values) else np.nan for name, values in named.items()}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_tracing_equals_plain_hooks(name, family, facts_file, monkeypatch):
    made = family(name)
    plain = [Plain(made, row) for row in range(len(FACTS))]
    embedded = [made.original.get_input_embeddings().weight[np.array(fact.prompt)[fact.subject]] for fact in plain]
    std = 3 * float(torch.cat(embedded).detach().std(correction=0))
    windows = {"resid_pre": [[0], [1]], "mlp": [[0], [0, 1]], "attn": [[0], [0, 1]]}
    expected = {
        (f"L{centre}.{kind}", position, row): gain
        for kind in windows
        for centre, layers in enumerate(windows[kind])
        for row, fact in enumerate(plain)
        for position, gain in fact.traced(row, std, kind, layers).items()
    }
    data = hw.read_prompts(facts_file, made.model)
    for executor, floats in (("engine", 48_000_000), ("engine", 8_000), ("hooks", 40_000)):  # one chunk, and several
        monkeypatch.setattr("interp.backends.backend.CACHE_FLOATS", floats)
        scores = hw.trace(made.model, data, site="resid_pre,mlp_out,attn_out", window=2, draws=DRAWS, executor=executor)
        found = scores.per_example.set_index(["component", "position", "example"]).effect.to_dict()
        assert found == pytest.approx(expected, abs=1e-4, nan_ok=True)
    assert scores.summary["noise_std"] == pytest.approx(std) and np.nanmax(list(expected.values())) > 0.1

    # A fact that lacks a position is left out of its mean, and of the loss that it is a share of.
    top = scores.to_frame().query("component == 'L0.resid_pre' and position == 'subject:middle'").iloc[0]
    own = scores.per_example.query("component == 'L0.resid_pre' and position == 'subject:middle'").dropna()
    assert top.examples == len(own) == 2 and top.effect == pytest.approx(own.effect.mean())
    assert top.share == pytest.approx(top.effect / (own.baseline - own.noised).mean())


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_knockout_equals_a_plain_mask(name, executor, family, facts_file):
    made = family(name)
    plain, data = [Plain(made, row) for row in range(len(FACTS))], hw.read_prompts(facts_file, made.model)
    every = range(4)
    cases = [
        ({}, {"L0.attn": ([0], every), "L1.attn": ([1], every)}),
        ({"window": 2}, {"L0.attn": ([0], every), "L1.attn": ([0, 1], every)}),
        ({"window": 3}, {"L0.attn": ([0, 1], every), "L1.attn": ([0, 1], every)}),
        ({"heads": "L0H3,L1.attn"}, {"L0H3": ([0], [3])} | {f"L1H{head}": ([1], [head]) for head in every}),
    ]
    for options, cuts in cases:
        table = hw.knockout(made.model, data, executor=executor, **options).per_example
        expected = [fact.logprob() - fact.knocked_out(*cut) for cut in cuts.values() for fact in plain]
        assert table.component.unique().tolist() == list(cuts) and np.abs(expected).max() > 0.01
        assert table.effect.tolist() == pytest.approx(expected, abs=1e-4)


def test_five_facts_that_never_change_do_not_show_an_accuracy_to_be_unmoved(family, facts_file):
    model = family("gpt2").model
    table = hw.trace(model, hw.read_prompts(facts_file, model), metric="accuracy", draws=DRAWS).to_frame()
    last = table.query("position == 'last'")
    assert (last.effect == 0).all() and (last.low < -0.4).all() and (last.high > 0.4).all()


def test_draws_are_not_examples(family, facts_file):
    model = family("gpt2").model
    scores = hw.trace(model, hw.read_prompts(facts_file, model)[:1], draws=20)
    table = scores.to_frame()
    assert table.low.isna().all() and scores.summary["examples"] == 1 and "subject:middle" not in set(table.position)
    assert table.share[0] == pytest.approx(1, abs=1e-4)  # a subject of one token, restored as it enters


@pytest.mark.parametrize(
    "fields",
    [
        {"architecture": "encoder-decoder", "summary": True},
        {"architecture": "classifier", "d_vocab_out": 2, "attention_dir": "bidirectional"},
        {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True},
    ],
    ids=["encoder-decoder", "classifier", "rotary"],
)
def test_other_architectures_on_both_backends_and_another_device(fields):
    model = random_model(**fields)
    data = random_batch(describe(model)).with_columns(subject=[1, 0, 2, 1, 1, 2])

    def both(**options):
        traced = hw.trace(model, data, site=["resid_post", "attn_out"], draws=2, **options)
        return pd.concat([traced.to_frame(), hw.knockout(model, data, **options).to_frame()])

    expected = both(executor="hooks")
    assert ("before" in set(expected.position)) == ("architecture" in fields) and expected.effect.abs().max() > 0.01
    with nullcontext() if torch.cuda.is_available() else pretend_gpu():
        model = model.to("cuda")
        pd.testing.assert_frame_equal(both(executor="engine"), expected, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(
    ("analysis", "options", "message"),
    [
        (hw.knockout, {"queries": "subject-1", "keys": "last"}, "no attention runs from subject-1 to last"),
        (hw.knockout, {"heads": "L0H0", "window": 3}, "or a window, not both"),
        (hw.knockout, {"heads": "L0.mlp"}, "L0.mlp cannot be used here"),
        (hw.knockout, {"keys": "object"}, "there is no 'object'; choose from subject"),
        (hw.knockout, {"window": 0}, "window must be a whole number of at least 1"),
        (hw.trace, {"subject": "last"}, "subject is the name of one column"),
        (hw.trace, {"subject": "subject+1"}, "in row 4, subject\\+1 is no token of the prompt"),
        (hw.trace, {"site": "head"}, "unknown site 'head'; choose from resid_pre"),
        (hw.trace, {"noise": 0}, "above 0; not 0"),
        (hw.trace, {"draws": 0}, "draws must be a whole number of at least 1"),
    ],
)
def test_a_mistake_is_refused(analysis, options, message, family, facts_file):
    model = family("gpt2").model
    with pytest.raises(hw.InputError, match=message):
        analysis(model, hw.read_prompts(facts_file, model), **options)


@pytest.mark.parametrize(
    ("analysis", "options", "messages"),
    [
        (hw.trace, {"noise": 1e-7, "draws": 1}, ["no clear harm", "only 0 of the 5", "In row 4 the prompt ends"]),
        (hw.trace, {"window": 3, "draws": 1}, ["window=3 has no effect"]),
        (hw.knockout, {}, ["the answer has several tokens"]),
        (hw.knockout, {"queries": None, "keys": 0}, ["loses every key"]),
    ],
)
def test_a_doubtful_result_says_so(analysis, options, messages, family, facts_file):
    model = family("gpt2").model
    warnings = " ".join(analysis(model, hw.read_prompts(facts_file, model), **options).warnings)
    assert [text for text in messages if text not in warnings] == []


COMMANDS = [
    ("trace --subject subject --site mlp_out attn_out --draws 2", {"site": "mlp_out,attn_out", "draws": 2}),
    ("knockout --from last --to subject:last 0 --window 2", {"keys": "subject:last,0", "window": 2}),
    ("knockout --heads all", {"heads": "all"}),
]


@pytest.mark.parametrize(("command", "options"), COMMANDS)
def test_a_command_gives_what_its_function_gives(command, options, family, facts_file, tmp_path):
    made, (name, *flags) = family("gpt2"), command.split()
    assert main([name, made.folder, "--data", facts_file, *flags, "--by", "answer", "--out", tmp_path]) == 0
    expected = getattr(hw, name)(made.model, hw.read_prompts(facts_file, made.model), **options)
    loaded = hw.Scores.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.to_frame(), expected.to_frame())
    assert loaded.finding == expected.finding and (tmp_path / "by.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", [command for command, _ in COMMANDS])
def test_a_report_draws(command, family, facts_file, tmp_path, browser):
    name, *flags = command.split()
    assert main([name, family("gpt2").folder, "--data", facts_file, *flags, "--out", tmp_path]) == 0
    with browsing.opened(browser, tmp_path / "report.html") as page:
        browsing.click_through(page)
        assert page.locator("figure.figure, figure.map").count() > 0


@pytest.mark.parametrize("command", ["trace --subject a --draws 2", "knockout --to a --heads all"])
def test_a_killed_command_goes_on(command, addition_run, tmp_path, monkeypatch):
    (name, *flags), scores, calls = command.split(), Reader.scores, []

    def run(out, fatal=None):
        def counted(*arguments):
            calls.extend([out] * len(arguments[1]))
            if fatal and len(calls) >= fatal:
                raise KeyboardInterrupt
            return scores(*arguments)

        calls.clear()
        monkeypatch.setattr(Reader, "scores", counted)
        return main([name, addition_run, "--examples", 4, "--metric", "logprob", *flags, "--out", tmp_path / out])

    monkeypatch.setattr(journal, "SECONDS", 0)
    monkeypatch.setattr(journal, "_SHARE_OF_TIME", 1e9)
    assert run("whole") == 0
    whole = len(calls)
    assert run("cut", whole - 12) == 130 and run("cut") == 0 and len(calls) < whole / 2
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / out / "scores.csv") for out in ("cut", "whole")), atol=1e-5)


@pytest.mark.parametrize("analysis", [hw.trace, hw.patch], ids=["trace", "patch"])
def test_a_source_run_is_freed_without_the_garbage_collector(analysis):
    model = random_model()
    data = random_batch(describe(model)).with_columns(subject=[1] * 6)
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is SourceRun for each in gc.get_objects())
        analysis(model, data)
        assert sum(type(each) is SourceRun for each in gc.get_objects()) == before
    finally:
        gc.enable()
