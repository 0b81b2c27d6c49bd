"""Short text as a bag of words: the counts of its frequent ones.

Text is only ever cut at spaces and line breaks, and each piece is looked up among a word's spellings. An
exported file can do exactly the same, which it could not with a regular expression.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from coverfit.tables.table import Column

MOST_WORDS = 100
FEWEST_TEXTS = 5  # different ones that hold a word; so no word of a single row is stored
SEPARATORS = ("\n", " ")
_OPENINGS = ("", "(", '"')
_CLOSINGS = tuple(mark + end for mark in ("", ").", "),", *'.,;:!?)"') for end in ("", "\r"))


def frequent_words(counts: Mapping[str | None, int]) -> dict[str, int]:
    """The rows that hold each of the most useful words, from the rows that hold each text."""
    rows: Counter[str] = Counter()
    texts: Counter[str] = Counter()
    for text, count in counts.items():
        for word in {_bare(piece) for piece in _pieces(text or "")} - {""}:
            rows[word] += count
            texts[word] += 1
    total = sum(counts.values())
    # A word that nearly every row holds tells as little as a rare one.
    minority = {word: min(rows[word], total - rows[word]) for word in rows if texts[word] >= FEWEST_TEXTS}
    kept = sorted((word for word in minority if minority[word]), key=lambda word: (-minority[word], word))
    return {word: rows[word] for word in sorted(kept[:MOST_WORDS])}


def spellings(words: Sequence[str]) -> dict[str, int]:
    """Each word's position, for the word in small letters or capitals, and with punctuation around it."""
    return {
        opening + cased + closing: position
        for position, word in enumerate(words)
        for opening, cased, closing in product(_OPENINGS, (word, word.capitalize(), word.upper()), _CLOSINGS)
    }


def word_counts(column: Column, position_of: Mapping[str, int], size: int) -> np.ndarray:
    """`(rows, size)`. Missing text holds no word."""
    text = column.as_text()
    counts = np.zeros((len(text.words) + 1, size + 1))
    for found, each in zip(counts, text.words, strict=False):
        for piece in _pieces(each):
            found[position_of.get(piece, size)] += 1
    return counts[text.values, :size]


def _pieces(text: str) -> list[str]:
    return text.replace(*SEPARATORS).split(" ")


def _bare(piece: str) -> str:
    return piece.lstrip("".join(_OPENINGS)).rstrip("".join(_CLOSINGS)).lower()
