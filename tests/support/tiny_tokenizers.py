"""Tiny tokenizers of three kinds, and models saved with them."""

import functools
from types import SimpleNamespace

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import interp

CORPUS = ["The capital of France is Paris", "[/INST] 1945 1, 2, 3, np.array playing play", "a\n\n", "if x:\n    go"] * 3
SPACING = [
    ("The capital is", "Paris", "The capital is Paris"),
    ("The capital is ", " Paris ", "The capital is Paris"),
    ("2 + 2 = ", "4", "2 + 2 = 4"),
    ("It ended in", "1945", "It ended in 1945"),
    ("In 1945", "peace", "In 1945 peace"),
    ("It ended in 19", "45", "It ended in 1945"),
    ("Pi is 3.", "14", "Pi is 3.14"),
    ("Answer:", "4", "Answer: 4"),
    ("It costs $", "5", "It costs $5"),
    ("It costs", "$5", "It costs $5"),
    ("The root is", "-5", "The root is -5"),
    ("Hello", ",", "Hello,"),
    ('She said "', "no", 'She said "no'),
    ('She said "no"', "twice", 'She said "no" twice'),
    ('She said "no" and "', "yes", 'She said "no" and "yes'),
    ("Question:\n", "What", "Question:\nWhat"),
    ("a\n\n", "The", "a\n\nThe"),
    ("if x:\n    ", "go", "if x:\n    go"),
    ("[/INST] ", "Paris", "[/INST] Paris"),
    ("中国的首都是", "北京", "中国的首都是北京"),
    ("我喜欢iPhone", "手机", "我喜欢iPhone手机"),
    ("今年是", "2024", "今年是2024"),
    ("1949", "年", "1949年"),
    ("The word for cat is", "猫", "The word for cat is 猫"),
    ("これは", "ペン", "これはペン"),
    ("เมืองหลวงคือ", "กรุงเทพ", "เมืองหลวงคือกรุงเทพ"),
    ("भारत की राजधानी", "दिल्ली", "भारत की राजधानी दिल्ली"),
    ("Столица России", "Москва", "Столица России Москва"),
    ("한국의 수도는", "서울", "한국의 수도는 서울"),
    ("عاصمة مصر هي", "القاهرة", "عاصمة مصر هي القاهرة"),
]


@functools.cache
def tokenizer(kind, template=None, **names):
    """`bytes` is built as GPT-2's is, `pieces` as Llama's and T5's, and `words` as BERT's."""
    special = ["<s>", "</s>", "<pad>", "[MASK]", "<unk>"]
    if kind == "words":
        core = Tokenizer(models.WordPiece(unk_token="<unk>"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(special_tokens=special, show_progress=False)
    elif kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    else:
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = sorted({letter for _, _, text in SPACING for letter in text})
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(CORPUS, trainer)
    if template:
        core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    usual = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "mask_token": "[MASK]",
        "unk_token": "<unk>",
    }
    names = {role: name for role, name in (usual | names).items() if name}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=False, **names)


def saved(folder, original, words):
    original.save_pretrained(folder)
    words.save_pretrained(folder)
    return SimpleNamespace(model=interp.load_pretrained(folder), original=original.eval(), words=words)


def ids(row):
    return row[row >= 0].tolist()
