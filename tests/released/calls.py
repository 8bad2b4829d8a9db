"""Python calls, and the numbers that they give."""

import json
import pkgutil
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import interp
import tasks
from released import own, record
from released.record import ANY, TRAINED, add, case, digest, scores, table, tensor

MODULES = {
    "ablate": ["ablate", "ablate_heads", "ablated", "prune_heads"],
    "patch": ["patch"],
    "attribute": ["attribute"],
    "attention": ["attention", "attention_patterns"],
    "weights": ["weights", "qk_circuit", "ov_circuit"],
    "circuit": ["Circuit", "check_circuit", "find_circuit"],
    "report": ["report"],
}


def public(name):
    """Imported only when a case runs, so that a lost name fails its own cases and no others."""
    module = next(module for module, names in MODULES.items() if name in names)
    return pkgutil.resolve_name(f"analyses.{module}:{name}")


def analysis(name, function, subject, *, pairs=False, executors=("engine", "hooks"), quick=1, **options):
    """One call, which must give the same result on each executor. An option may be a `partial` of the run's task."""

    def observe(inputs, **executor):
        given = {
            key: value(inputs.run(subject).task) if isinstance(value, partial) else value
            for key, value in options.items()
        }
        result = public(function)(*inputs.subject(subject, pairs), **given, **executor)
        found = scores(result)
        if executor:
            assert found["summary"].pop("executor") == executor["executor"]
        return found

    add(name, {each: partial(observe, executor=each) for each in executors} or observe, quick=quick)


def confidence(logits, batch):
    return logits.softmax(2).gather(2, batch.answers[..., None]).mean((1, 2))


VALIDATION = partial(lambda task: task.data("validation", 24))
VALIDATION_PAIRS = partial(lambda task: task.pairs("validation", 24))
RUNS = tuple(own.STORED_RUNS)
SUBJECTS = (*RUNS, "gpt2")

for _subject in SUBJECTS:
    _each = partial(analysis, quick={"classifier": 0, "encoder-decoder": 1}.get(_subject))
    _each(f"ablate-mean-{_subject}", "ablate", _subject, components="all", metric="logprob")
    _each(f"ablate-zero-{_subject}", "ablate_heads", _subject, method="zero")
    _each(f"ablate-corrupt-{_subject}", "ablate_heads", _subject, pairs=True, method="resample")
    _each(f"patch-{_subject}", "patch", _subject, pairs=True)
    _each(f"attribute-{_subject}", "attribute", _subject, pairs=True)
    _each(f"attention-{_subject}", "attention", _subject)
    _each(f"weights-{_subject}", "weights", _subject, executors=())
    _each(f"circuit-{_subject}", "find_circuit", _subject, pairs=True, executors=(), exact=3)

analysis("ablate-resample", "ablate_heads", "decoder", method="resample", metric="logprob", seed=3)
analysis("ablate-loss", "ablate_heads", "decoder", metric="loss", heads="L0H1,L1H0")
analysis("ablate-kl", "ablate", "decoder", metric="kl", components=["L0.attn", "L1.mlp", "L1H1"])
analysis("ablate-own-metric", "ablate", "decoder", metric=confidence, components="mlps")
analysis("ablate-reference", "ablate_heads", "decoder", reference=VALIDATION, metric="logprob")
analysis("ablate-groups", "ablate", "decoder", groups=["L0H0,L1H1", ["L0H1", "L0.mlp"]], metric="logprob")
analysis("ablate-one-group", "ablate", "encoder-decoder", groups="enc.L0H0,cross.L0H1")
analysis("ablate-positions", "ablate_heads", "decoder", positions=[1, 4], metric="logprob")
analysis("ablate-last", "ablate_heads", "decoder", positions=-1, method="resample", pairs=True)
analysis("ablate-positions-ragged", "ablate_heads", "gpt2", positions=[-2, -1], method="zero")
analysis("ablate-positions-source", "ablate_heads", "encoder-decoder", positions=[0, 2], metric="logprob")
analysis("ablate-built-in", "ablate_heads", "max-list")
analysis("prune", "prune_heads", "decoder", validation=VALIDATION)
analysis("prune-halves", "prune_heads", "gpt2", method="zero", seed=1)
analysis(
    "prune-options", "prune_heads", "decoder", heads="L0H0,L1H0", metric="loss", positions=-1, reference=VALIDATION
)
analysis("prune-resample", "prune_heads", "encoder-decoder", pairs=True, validation=VALIDATION_PAIRS, method="resample")

for _site in ("q", "k", "v", "pattern", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post"):
    analysis(f"patch-{_site}", "patch", "gpt2", site=_site, positions=[-2] if "resid" in _site else None)
analysis("patch-noise", "patch", "decoder", pairs=True, direction="noise", metric="logprob", seed=2)
analysis("patch-kl", "patch", "decoder", pairs=True, components="L0H1.v,L1.mlp,L1H0", metric="kl")
analysis("patch-cross-keys", "patch", "encoder-decoder", pairs=True, site="k", direction="noise")
analysis("patch-by-position", "patch", "decoder", pairs=True, site="resid_pre", by_position=True)
analysis("patch-by-position-ragged", "patch", "gpt2", by_position=True, positions=[-2, -1])
analysis("patch-by-position-source", "patch", "encoder-decoder", pairs=True, site="resid_pre", by_position=True)
analysis("path-to-logits", "patch", "gpt2", to="logits")
analysis("path-to-inputs", "patch", "gpt2", to="L1H0.q,L1H1.v", direction="noise")
analysis("path-from-mlps", "patch", "decoder", pairs=True, site="mlp_out", to=["L1H0.k", "L1H1.v"])
analysis("path-to-cross", "patch", "encoder-decoder", pairs=True, to="cross.L0H0.v")

analysis("attribute-direct", "attribute", "decoder", total=False)
analysis("attribute-zero", "attribute", "gpt2", method="zero")
analysis("attention-class", "attention", "gpt2", tokens={"names": ["Anna", "Paul"]}, heads="L1H0")
analysis("attention-score", "attention", "decoder", score="entropy", metric="logprob")
analysis("weights-heads", "weights", "decoder", executors=(), heads="L0H1")
analysis(
    "circuit-eap",
    "find_circuit",
    "decoder",
    pairs=True,
    executors=(),
    validation=VALIDATION_PAIRS,
    method="eap",
    faithfulness=0.7,
    exact=2,
    metric="logprob",
    seed=1,
)
analysis("check-heads", "check_circuit", "gpt2", executors=(), circuit={"a": "L0H0,L0H1", "b": "L1H1"}.values())
analysis("check-edges", "check_circuit", "decoder", pairs=True, executors=(), circuit=["embed->L0H1", "L0H1->logits"])


@case
def screening(inputs):
    """The largest effect is found and is exact. Which of the small ones are measured too depends on the estimates."""
    model, pairs = inputs.subject("decoder", pairs=True)
    results = [public(name)(model, pairs, screen=2) for name in ("ablate_heads", "patch")]
    frames = [result.to_frame().dropna(subset="low").sort_values("effect", key=abs) for result in results]
    return [len(frame) for frame in frames] + [
        table(frame.tail(1), result.summary) for frame, result in zip(frames, results, strict=True)
    ]


@case
def results(inputs):
    model, pairs = inputs.subject("decoder", pairs=True)
    heads, pruned = public("ablate_heads")(model, pairs), public("prune_heads")(model, pairs)
    saved, page = heads.save("out/heads"), interp.Report("Findings", heads, pruned).save("out/findings.html")
    return {
        "top": [heads.top(2), heads.top(), pruned.top(2)],
        "items": [heads["L0H1"], heads["l1h0"], heads.baseline],
        "paths": [saved.as_posix(), page.as_posix()],
        "files": record.folder(Path("out")),
        "shown": ["L0H1" in text for text in (repr(heads), heads._repr_html_(), page.read_text(encoding="utf-8"))],
    }


@case(quick=0)
def report(inputs):
    (model, data), (_, pairs) = (inputs.subject("decoder", pairs) for pairs in (False, True))
    page = public("report")(model, data, pairs=pairs, method="zero", seed=1)
    assert isinstance(page, interp.Report) and page.save("out/report.html").is_file()
    return [table(result.to_frame(), result.summary) for result in page.results]


@case
def circuit_files(inputs):
    circuit = public("Circuit")
    found = public("find_circuit")(*inputs.subject("decoder", pairs=True), steps=2, exact=1)
    found.circuit.save("out/circuit.json")
    assert circuit.load("out/circuit.json") == found.circuit
    written = circuit.load("hypothesis.json")
    again = public("check_circuit")(*inputs.subject("decoder", pairs=True), written)
    return {
        "found": [sorted(found.circuit.edges), sorted(found.circuit.heads), record.folder(Path("out"))],
        "written": [written.nodes, written.edges, written.heads],
        "checked": [again["circuit"], again["random"], again["complement"]],
    }


@case
def ablated(inputs):
    """The model's own forward pass, inside the block and after it."""
    model, data = inputs.subject("decoder", pairs=False)
    tokens, found = torch.cat([data.prompts, data.answers], 1), {}
    blocks = {
        "mean": {"components": "L0H1,L1.mlp", "reference": data},
        "zero": {"components": ["L1.attn"], "method": "zero"},
        "mean at positions": {"components": "L0H0,L1H1", "reference": data, "positions": [1, 3]},
        "zero at the end": {"components": "L0H1", "method": "zero", "positions": -1},
    }
    for name, options in blocks.items():
        with public("ablated")(model, **options) as same:
            assert same is model
            found[name] = tensor(model(tokens[:, :-1]))
    return found | {"after": tensor(model(tokens[:, :-1]))}


@case
def ablated_pretrained(inputs):
    model, data = inputs.subject("gpt2", pairs=False)
    tokens, found = data[::3].prompts, {}
    with public("ablated")(model, "L0H1,L1H0", reference=data):
        found["mean"] = tensor(model(tokens).log_softmax(2)[..., -8:])
        found["analysis"] = table(public("patch")(model, data).to_frame())
    return found


PROMPTS = ["3 5 1 4", "0 2 2 5", "1 0 4 3", "5 5 0 1"]


def _generate(name, inputs):
    run = inputs.run(name)
    answers = {"one": tasks.generate(run, PROMPTS[0]), "greedy": tasks.generate(run, PROMPTS)}
    if name != "classifier":
        unsure = run.at(run.steps[-2]) if name == "decoder" else run
        prompts = [" ".join(map(str, row)) for row in run.task.data("test").inputs.tolist()]
        greedy, beam = (tasks.generate(unsure, prompts, beam=width) for width in (1, 3))
        answers["beam"] = {prompt: b for prompt, a, b in zip(prompts, greedy, beam, strict=True) if a != b}
        answers["every answer"] = [digest(greedy), digest(beam)]
    head = "cross.L0H0" if name == "encoder-decoder" else "L0H1"
    with public("ablated")(run.model, head, reference=run.task.data("test", 24)):
        answers["ablated"] = [tasks.generate(run, PROMPTS), tasks.evaluate(run, examples=24).wrong]
    with public("ablated")(run.model, head, method="zero", positions=[1, 3]):
        answers["ablated at positions"] = tasks.generate(run, PROMPTS)
    return answers


def _evaluation(result):
    counts = {name: getattr(result, name) for name in ("accuracy", "examples", "wrong", "bleu", "perplexity")}
    return counts | {"slices": table(result.slices), "errors": table(result.errors)}


def _evaluate(name, inputs):
    """From a run that is opened afresh, as well as from one whose model is in use."""
    fresh, run = tasks.load(f"runs/{name}"), inputs.run(name)
    assert run.model is run.model
    return {
        "test": _evaluation(tasks.evaluate(fresh)),
        "validation": tasks.evaluate(run, split="validation", examples=40, seed=1).wrong,
    }


for _name in RUNS:
    add(f"generate-{_name}", partial(_generate, _name))
    add(f"evaluate-{_name}", partial(_evaluate, _name))


@case
def runs(inputs):
    run = tasks.load("runs/decoder", task=own.Reverse)
    earlier = run.at(run.steps[0])
    shorter = run.task_with(length=3)
    return {
        "steps": [run.steps, run.step, earlier.steps],
        "history": [table(run.history), len(earlier.history)],
        "earlier": tasks.evaluate(earlier).wrong,
        "shorter": [shorter.length, shorter.data("test", 8).inputs, tasks.evaluate(run, length=3).examples],
        "exhaustive": table(tasks.evaluate(inputs.run("classifier"), exhaustive=True).slices),
    }


def _saved_again(name, inputs):
    """A run is written as the release wrote it, weights that the user changed included."""
    run = tasks.load(f"runs/{name}")
    with torch.no_grad():
        dict(run.model.named_parameters())["embed.W_E"][0] = 0
    run.save("out/run")
    state = safetensors.torch.load_file("out/run/model.safetensors")
    return {
        "wrong": [tasks.evaluate(each, examples=40).wrong for each in (run, tasks.load("out/run"))],
        "weights": [digest(sorted(state)), tensor(torch.cat([state[key].flatten() for key in sorted(state)]))],
        "files": record.folder(Path("out/run"), values=name == "decoder"),
    }


for _name in RUNS:
    add(f"save-{_name}", partial(_saved_again, _name))


@case(quick=0)
def translation(inputs):
    run = tasks.load(inputs.reseeded("translation", data="corpus"))
    result = tasks.evaluate(run, beam=2)
    heads = public("ablate_heads")(run.model, run.task.data("test"), heads="cross.L1H0,enc.L0H1", method="zero")
    return {
        "evaluation": [result.examples, result.bleu, result.perplexity, dict.fromkeys(result.errors, ANY)],
        "heads": table(heads.to_frame(), heads.summary),
    }


@case
def attention_on_text(inputs):
    attention = public("attention")
    return [
        scores(attention(inputs.run("encoder-decoder").model, PROMPTS[0], heads="cross.L0H0"))["figures"],
        scores(attention(inputs.run("decoder").model, PROMPTS[:2]))["tables"]["scores"]["effect"],
        scores(attention(inputs.gpt2, "Anna met Paul and Anna", max_tokens=2, bos=False))["tables"]["scores"]["effect"],
    ]


def _patterns(executor, inputs):
    found = {}
    for name in ("encoder-decoder", "gpt2"):
        patterns = public("attention_patterns")(*inputs.subject(name, pairs=False), executor=executor)
        found[name] = {head: tensor(pattern) for head, pattern in patterns.items()}
    return found


add("attention-patterns", {each: partial(_patterns, each) for each in ("engine", "hooks")})


@case
def weight_circuits(inputs):
    models = {"max-list": inputs.run("max-list").model, "gpt2": inputs.gpt2}
    return (
        {"W_E": tensor(models["max-list"].W_E)}
        | {
            f"{function} {name}": tensor(public(function)(model, "L0H0").AB)
            for name, model in models.items()
            for function in ("qk_circuit", "ov_circuit")
        }
        | {"figures": dict.fromkeys(public("weights")(models["max-list"]).figures, True)}
    )


def _batch(batch):
    return [len(batch), digest([batch.prompts, batch.answers, batch.wrong, batch.corrupt, batch.source])]


@case
def batches(inputs):
    prompts, model = inputs.prompts, inputs.gpt2
    prompts.to_csv("prompts.tsv.gz", sep="\t", index=False)
    Path("prompts.json").write_text(json.dumps(prompts.to_dict("records")))
    ragged = interp.Batch.from_tokens([[1, 2, 3], [4, 5]], [1, [2, 3]], wrong=[0, 0], corrupt=[[3, 2, 1], [5, 4]])
    return {
        "files": [
            _batch(interp.read_prompts(name, model)) for name in ("prompts.csv", "prompts.tsv.gz", "prompts.json")
        ],
        "options": _batch(interp.read_prompts("prompts.csv", model, bos=False, literal=True)),
        "tokens": [ragged.prompts, ragged.answers, ragged.wrong, ragged.corrupt, ragged[1:].prompts, ragged[0].answers],
    }


@case
def from_tokens(inputs):
    model, data = inputs.subject("encoder-decoder", pairs=False)
    batch = interp.Batch.from_tokens(data.prompts.numpy(), data.answers.tolist(), source=data.source)
    return scores(public("ablate_heads")(model, batch))


def _dataset(name, inputs):
    data = interp.load_dataset(name, inputs.gpt2, examples=8, seed=1)
    heads = public("ablate_heads")(inputs.gpt2, data, method="zero")
    return [_batch(data), heads.summary["metric"], table(heads.to_frame(), heads.summary)]


for _name in ("ioi", "induction", "greater-than"):
    add(f"dataset-{_name}", partial(_dataset, _name))


def _train(task, settings, inputs):
    run = tasks.train(task, progress=False, **settings)
    embedding = run.model.state_dict()["embed.W_E"]
    return {"history": record.history(run.history), "steps": run.steps, "embedding": tensor(embedding)}


_RECIPES = {
    "adamw": (own.Reverse, {}),
    "muon": (own.Reverse, {"optimizer": "muon", "seed": 1, "checkpoint_every": 2}),
    "decay": (own.Reverse(length=3), {"weight_decay": 5, "other_decay": 1, "schedule": "cosine", "clip": None}),
    "betas": ("released.own:Rises", {"beta1": 0.5, "beta2": 0.7, "schedule": "constant", "label_smoothing": 0.2}),
    "muon-encoder-decoder": (own.ReverseSource, {"optimizer": "muon", "weight_decay": 2, "bucket": True, "clip": 0.1}),
    "tied": (own.Reverse, {"tied": True, "decay_fraction": 1, "batch_size": 16, "pool": 40}),
}
for _name, (_task, _settings) in _RECIPES.items():
    add(f"train-{_name}", partial(_train, _task, _settings), tolerance=TRAINED)


@case
def mistakes(inputs):
    model, data = inputs.subject("decoder", pairs=False)
    attempts = {
        "head": lambda: public("ablate_heads")(model, data, heads="L9H9"),
        "method": lambda: public("ablate")(model, data, method="median"),
        "metric": lambda: public("ablate")(model, data, metric="luck"),
        "no corrupt prompts": lambda: public("patch")(model, data),
        "item": lambda: public("ablate_heads")(model, data)["L9H9"],
        "rows": lambda: interp.Batch.from_tokens([[1], [2]], [1]),
        "file": lambda: interp.read_prompts("missing.csv", model),
        "task": lambda: tasks.train("juggling"),
        "setting": lambda: tasks.train("max-list", colour=1),
        "run": lambda: tasks.load("corpus"),
    }
    refused = []
    for name, attempt in attempts.items():
        try:
            attempt()
        except interp.InputError:
            refused.append(name)
    return refused
