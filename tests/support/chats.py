"""Chat templates, and a tiny model that has one."""

import shutil

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
TEMPLATES = {
    "turns": TURNS + "{% if add_generation_prompt %}<s>assistant\n{% endif %}",
    "a space before the answer": "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
}


def chat_model(family, folder, template):
    shutil.copytree(family("llama", context=96).folder, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def turns(*texts, system=None):
    """The user's and the assistant's, in turn."""
    spoken = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return spoken if system is None else [{"role": "system", "content": system}, *spoken]
