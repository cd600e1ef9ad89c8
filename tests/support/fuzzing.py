"""Damaged input, and how long to search."""

import os

from hypothesis import strategies as st

_EXTREMES = (b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"9999")
_SYNTAX = b'" \\ , : [ ] { } - . \\ud800 \\u0000 1e999 NaN null \xef\xbb\xbf \r \n'.split(b" ")

any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 20) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=6,
)


def examples(usual):
    return int(os.environ.get("ONNXSEQ_TEST_EXAMPLES", usual))


def mutated(content, rng, *, is_text=False):
    """Text also gains and loses pieces, which would only shift all of a binary file."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, choice = rng.integers(len(content)), rng.integers(8 if is_text else 4)
        if choice == 0:
            content[at] ^= 1 << rng.integers(8)
        elif choice == 1:
            content[at] = rng.integers(256)
        elif choice == 2:
            content[at : at + 4] = _EXTREMES[rng.integers(4)]
        elif choice == 3:
            start = rng.integers(len(content))
            content[at : at + 8] = content[start : start + 8]
        else:
            piece = _SYNTAX[rng.integers(len(_SYNTAX))] * rng.choice([1, 1, 1, 2, 5000])
            content[at : at + rng.integers(3)] = piece
    return bytes(content)
