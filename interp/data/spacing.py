"""Whether a space stands between a prompt and its answer, judged from the text alone."""

import re
import unicodedata

_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u19ff\u1a20-\u1aaf\u1b00-\u1b7f"  # Thai, Lao, Tibetan, Burmese, Khmer and kin
    "\u2e80-\u312f\u31a0-\ua4cf\ua980-\ua9df\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"  # Han, kana, Yi, Javanese
)
_ENDS_CLAUSE = ",.:;!?)\u201d\u2026\u060c\u061b\u061f\u06d4\u0964\u0965"
"""With those of Arabic, Urdu and Devanagari."""
_QUOTED = re.compile(r'(?<!\S)"[^"]*[^"\s]"$')
"""A straight quote may open or close. This one closes."""
_CHOICE = re.compile(r"\([A-Z]\)")
_SIGNED = re.compile("[-+\u2212$\xa3\xa5\u20a0-\u20bf]\\d")


def joined_text(prompt: str, answer: str, *, add_space: bool = True) -> str:
    """The prompt as typed and then the answer. A space typed on both sides counts once."""
    head = prompt.rstrip(" ")
    body = answer.strip(" ")
    if not body:
        return prompt + answer
    spaces_after_prompt = len(prompt) - len(head)
    spaces_before_answer = len(answer) - len(answer.lstrip(" "))
    spaces = max(spaces_after_prompt, spaces_before_answer)
    if not spaces and add_space and _needs_space(head, body):
        spaces = 1
    return head + " " * spaces + body


def open_boundary(prompt: str, answer: str) -> tuple[str, str] | None:
    """The kinds of character that meet, if the user typed no white space there and so left the spacing to us."""
    if not prompt[-1:].strip() or not answer[:1].strip():
        return None
    return _kind(prompt[-1]), _kind(answer[0])


def joins_a_word(text: str, place: int) -> bool:
    """Whether the characters on both sides of this place are of one word or number, in a script that has spaces."""
    return 0 < place < len(text) and {_kind(text[place - 1]), _kind(text[place])} <= {"letter", "digit"}


def _kind(character: str) -> str:
    """`unspaced`, `letter`, `digit`, or the character itself. A vowel sign or an accent is part of a letter."""
    if _UNSPACED.match(character):
        return "unspaced"
    return {"L": "letter", "M": "letter", "N": "digit"}.get(unicodedata.category(character)[0], character)


def _needs_space(head: str, body: str) -> bool:
    kinds = open_boundary(head, body)
    begins_with_accent = unicodedata.category(body[0])[0] == "M"
    if kinds is None or begins_with_accent:
        return False
    before, after = kinds
    if _QUOTED.search(head):
        before = "\u201d"
    if before not in ("letter", "digit", *_ENDS_CLAUSE):
        return False
    last_word = head.rsplit(maxsplit=1)[-1]
    if _UNSPACED.search(last_word) and (after == "unspaced" or before not in _ENDS_CLAUSE):
        return False  # a Latin word or a number inside Chinese text
    if after == "unspaced":
        return before != "digit"
    if before in _ENDS_CLAUSE and before != ")" and _CHOICE.match(body):
        return True
    if after == "digit":  # 19|45, 3.|14, 1,|000 and 12:|30 go on with the number
        return not re.search(r"\d[.,:]?$", head[-2:])
    return after == "letter" or (before not in ("digit", ")") and bool(_SIGNED.match(body)))
