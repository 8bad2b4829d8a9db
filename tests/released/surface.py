"""The names, parameters and settings that the release's documentation and notebooks use."""

import inspect
import pkgutil
from dataclasses import asdict, fields
from functools import partial

import interp
import tasks
from released.record import add, case, digest

CALLABLES = {
    "interp": "Batch.from_tokens Config Report Report.save Report.html Scores.top Scores.to_frame Scores.save "
    "load_dataset load_pretrained read_prompts",
    "tasks": "Recipe Run.at Run.save Run.task_with evaluate generate load train Task.tokens Task.config Task.draw "
    "Task.solve Task.recipe Task.draw_training Task.split_of Task.everything Task.corrupt Task.slices Task.classes "
    "Task.initialise Task.encode Task.decode Task.show Task.data Task.pairs",
    "tasks.__main__": "main",
    "analyses.ablate": "ablate ablate_heads ablated prune_heads main",
    "analyses.patch": "patch main",
    "analyses.attribute": "attribute main",
    "analyses.attention": "attention attention_patterns main",
    "analyses.weights": "weights qk_circuit ov_circuit main",
    "analyses.circuit": "Circuit Circuit.load Circuit.save check_circuit find_circuit main",
    "analyses.report": "report main",
    "analyses.studies.__main__": "main",
}
_SCORES = "baseline figures finding save summary tables title to_frame top warnings __getitem__ _repr_html_"
MEMBERS = {
    "Scores": f"{_SCORES} _ipython_display_",
    "CircuitScores": f"{_SCORES} circuit",
    "Circuit": "edges heads nodes load save",
    "Run": "at history model save step steps task task_with",
    "Report": "html results save title _ipython_display_",
    "Batch": "answers corrupt inputs prompts source wrong __getitem__ __len__",
    "Evaluation": "accuracy bleu errors examples perplexity slices warnings wrong",
}
TASKS = ("addition", "max-list", "max-digits", "sort", "is-sorted", "memorize", "induction", "modular", "translation")


def parameters(function):
    """What old calls rely on: each positional parameter's place, each keyword's default, and all that is required."""
    every = list(inspect.signature(function).parameters.values())
    named = [each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    positional = [each.name for each in every if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {
        "positional": {name: place for place, name in enumerate(positional)},
        "required": [each.name for each in named if each.default is each.empty],
        "defaults": {each.name: repr(each.default) for each in named if each.default is not each.empty},
    } | {each.kind.name: True for each in every if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _module(module, inputs):
    return {name: parameters(pkgutil.resolve_name(f"{module}:{name}")) for name in CALLABLES[module].split()}


for _name in CALLABLES:
    add(f"signatures-{_name}", partial(_module, _name))


@case
def exports(inputs):
    return {
        "interp": dict.fromkeys(interp.__all__, True),
        "tasks": dict.fromkeys(tasks.__all__, True),
        "InputError": issubclass(interp.InputError, ValueError),
        "abstract": sorted(tasks.Task.__abstractmethods__),
    }


@case
def members(inputs):
    from analyses.ablate import ablate_heads
    from analyses.circuit import check_circuit

    run, (model, pairs) = inputs.run("decoder"), inputs.subject("decoder", pairs=True)
    heads, checked = ablate_heads(model, pairs), check_circuit(model, pairs, "L0H0")
    assert isinstance(heads, interp.Scores) and isinstance(checked, interp.Scores)
    assert isinstance(run, tasks.Run) and isinstance(run.task, tasks.Task) and isinstance(pairs, interp.Batch)
    values = [heads, checked, checked.circuit, run, interp.Report("Title", heads), pairs, tasks.evaluate(run)]
    return {
        kind: [name for name in names.split() if hasattr(value, name)]
        for (kind, names), value in zip(MEMBERS.items(), values, strict=True)
    }


def _task(name, inputs):
    """Its settings, shape and recipe, and the examples that a seed gives: stored runs rely on their splits."""
    given = {"data": "corpus"} if name == "translation" else {}
    task = tasks.train(name, steps=0, pool=16, progress=False, **given).task
    examples = task.data("test", 12, 1)
    return {
        "settings": {field.name.removesuffix("_"): repr(field.default) for field in fields(task) if field.repr},
        "config": asdict(task.config()),
        "recipe": asdict(task.recipe()),
        "tokens": digest(list(task.tokens())),
        "classes": {label: digest(list(tokens)) for label, tokens in task.classes().items()},
        "data": digest([examples.inputs, examples.answers]),
        "pairs": None if name in ("memorize", "translation") else _pairs(task.pairs("validation", 12)),
    }


def _pairs(batch):
    return digest([batch.inputs, batch.corrupt, batch.answers, batch.wrong])


for _name in TASKS:
    add(f"task-{_name}", partial(_task, _name))
