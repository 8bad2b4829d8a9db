"""One file a study: train what it needs, analyse it, and return the sections of one report."""

STUDIES = {
    "addition": "the carry circuit of three-digit addition",
    "max-list": "the largest of a list, read from one head's weights",
    "max-digits": "comparing five-digit numbers with one head and with four",
    "is-sorted": "which position schemes hold beyond the trained lengths",
    "memorize": "one sentence, learnt by heart",
    "modular": "sums and differences modulo a prime, over layers, moduli and seeds",
    "grokking": "delayed generalisation on division, and the Fourier frequencies behind it",
    "sort": "the heads that put a list in order",
    "induction": "when induction heads form",
    "attention-constructions": "copying and averaging, with queries built by formula",
    "translation": "German to English, with three kinds of attention",
}
"""Each is the module of that name here, with a function `study(lab: Lab) -> list[Section]`."""
