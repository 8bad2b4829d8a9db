"""The names, keywords and flags that the manual has promised. More may be added; none of these may go."""

import inspect
import re
import runpy
import sys
from importlib import import_module
from operator import attrgetter

import pytest

import headwise as hw

SIGNATURES = """
load_pretrained(name * device dtype revision)
read_prompts(path model * columns unequal only_correct chat bos literal)
load_dataset(name model * examples seed bos)
Batch.from_tokens(prompts answers * wrong corrupt source mask)
Batch.with_columns()
Batch.corrupted()
Batch.to_frame()
report(model data * pairs method metric seed executor)
ablate_heads(model data * heads method metric positions reference seed executor screen)
ablate(model data * components groups method metric positions reference seed executor screen)
prune_heads(model data * validation heads method metric positions reference seed executor)
patch(model data * site components by_position positions direction to metric seed executor screen)
trace(model data * subject site window noise draws metric seed executor)
knockout(model data * queries keys window heads metric seed executor)
attribute(model data * total method seed executor)
attention(model data * heads tokens score max_tokens bos metric seed executor)
attention_patterns(model data * heads executor)
weights(model data * heads)
qk_circuit(model head)
ov_circuit(model head)
find_circuit(model data * validation method faithfulness steps exact mib metric seed)
check_circuit(model data circuit * mib metric seed)
Circuit(names)
Circuit.load(path)
Circuit.save(path * format model)
probe(model data label * components positions group metric seed executor)
steer(model data * method rank components positions label group steps validation reference metric seed executor)
features(model data sae * components screen positions metric seed executor)
load_sae(name model * centre)
Edit(components operation positions)
measure(model data edits * metric seed executor)
edited(model * data)
ablated(model components * method reference positions)
activations(model data components * positions executor)
Zero()
Mean(reference)
Resample(batch)
Add(vector)
Scale(factor)
Noise(std seed)
Project(basis source)
Knockout(keys)
Scores.top(count)
Scores.to_frame()
Scores.by(column)
Scores.split(column)
Scores.save(folder)
Scores.load(folder name)
Report(title * command)
Report.save(path)
Report.html()
train(task * seed out overwrite device progress)
load(folder * task)
evaluate(run * split examples exhaustive seed device)
generate(model prompts * beam device)
Run.at(step)
Run.task_with()
Run.save(folder * overwrite)
Recipe(steps batch_size pool optimizer lr weight_decay other_decay beta1 beta2 warmup schedule decay_fraction clip
    dropout label_smoothing tied bucket embed_std init_std eval_every checkpoint_every biases)
Task.data(split examples seed)
Task.pairs(split examples seed)
Config(d_vocab n_ctx d_model n_layers n_heads d_head d_mlp d_vocab_out act_fn normalization_type eps
    positional_embedding_type attention_dir attn_scale n_key_value_heads gated_mlp parallel_attn_mlp
    rotary_adjacent_pairs architecture n_encoder_layers cross_attention summary window_size pooling)
"""
OTHER_NAMES = """
Batch Scores InputError Run Task Batch.columns Scores.baseline Scores.per_example Scores.figures Scores.directions
Run.model Run.task Run.steps
"""
MODULES = {
    "interp": "Add Batch Config Edit InputError Knockout Mean Noise Project Report Resample Scale Scores Zero "
    "activations edited load_dataset load_pretrained load_sae read_prompts",
    "tasks": "Recipe Run Task evaluate load train",
    "analyses.ablate": "ablate ablate_heads ablated prune_heads",
    "analyses.attention": "attention attention_patterns",
    "analyses.circuit": "Circuit check_circuit find_circuit",
    "analyses.pruning": "prune_heads",
    "analyses.weights": "weights ov_circuit qk_circuit",
    **{f"analyses.{name}": name for name in ("attribute", "features", "knockout", "measure", "patch")},
    **{f"analyses.{name}": name for name in ("probe", "report", "steer", "trace")},
}
OF_EVERY_ANALYSIS = """
out data columns drop-unequal only-correct chat examples seed device dtype revision no-bos literal set task checkpoints
workers scheduler
"""
OF_ANALYSES = {
    "ablate": "by metric executor method components group prune reference positions screen",
    "patch": "by metric executor site components by-position direction to positions screen",
    "trace": "by metric executor subject site window noise draws",
    "knockout": "by metric executor from to window heads",
    "attribute": "by executor method",
    "attention": "by metric executor text max-tokens heads tokens score",
    "weights": "heads",
    "circuit": "by metric method faithfulness steps exact test mib",
    "probe": "by metric executor label components positions group",
    "steer": "by metric executor label components positions group method rank steps reference",
    "features": "by metric executor sae components screen positions centre no-centre",
    "report": "by metric executor method",
}
COMMANDS = {
    **{f"analyses.{name}": OF_EVERY_ANALYSIS + flags for name, flags in OF_ANALYSES.items()},
    "analyses.studies": "out seed seeds set quick",
    "tasks list": "",
    "tasks train": "seed set overwrite out",
    "tasks evaluate": "set split examples exhaustive json task",
    "tasks generate": "file beam task",
    "tasks sweep": "out workers scheduler",
}


def test_each_name_is_where_it_was():
    for name in OTHER_NAMES.split():
        owner, _, member = name.partition(".")
        assert not member or hasattr(getattr(hw, owner), member), name
        assert owner in hw.__all__
    for module, names in MODULES.items():
        for name in names.split():
            assert getattr(import_module(module), name) is getattr(hw, name)


def test_each_function_takes_its_arguments_as_it_did():
    for name, listed in re.findall(r"([\w.]+)\((.*?)\)", SIGNATURES, re.DOTALL):
        positional, _, keywords = (part.split() for part in listed.partition("*"))
        parameters = inspect.signature(attrgetter(name)(hw)).parameters
        in_order = [key for key, each in parameters.items() if key != "self" and each.kind != each.KEYWORD_ONLY]
        assert in_order[: len(positional)] == positional, name
        assert set(keywords) <= set(parameters), name


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_flags_by_either_name(command, monkeypatch, capsys):
    def help_of(module, *words):
        monkeypatch.setattr(sys, "argv", [module, *words, "--help"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    name = re.split(r"[. ]", command)[-1]
    shown = help_of("headwise", name)
    usage = shown.partition("\n\n")[0]
    assert usage.startswith(f"usage: headwise {name}")
    assert set(COMMANDS[command].split()) <= set(re.findall(r"--([\w-]+)", usage))
    assert help_of(*command.split()) == shown
