"""Sentences from any text file."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics

LONGEST = 200  # Text without punctuation is cut into sentences of this many words.


def read_sentences(path: str | None) -> list[list[str]]:
    """Running text, or one word to a line before a tab. By default, Python's own reference."""
    if path is None:
        text = "\n\n".join(topics.values())
    else:
        content = Path(path).read_bytes()
        wide = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = "\n".join(content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines())
    paragraphs = re.split(r"\n\s*\n", text)
    lines = [line for line in text.splitlines() if line.strip()]
    if all(re.match(r"\S+\t", line) for line in lines):
        sentences = [re.findall(r"^(\S+)\t", paragraph, re.M) for paragraph in paragraphs]
    else:
        pieces = (piece for p in paragraphs for piece in re.split(r"(?<=[.!?])\s+", p))
        sentences = [re.findall(r"\w+(?:['’]\w+)?|[.,;:!?()]", piece) for piece in pieces]  # noqa: RUF001
    return [s[start : start + LONGEST] for s in sentences for start in range(0, len(s), LONGEST)]
