"""A long text gets the tokens that truncation gives, at the cost of the part that is kept."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text_models import WORDS
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from onnxseq.text.long_texts import Shortener
from onnxseq.text.tokenizer import Tokenizer

KINDS = {
    "WordPiece": lambda: (
        models.WordPiece(unk_token="<unk>"),
        pre_tokenizers.BertPreTokenizer(),
        trainers.WordPieceTrainer,
    ),
    "byte-level BPE": lambda: (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer),
    "Unigram": lambda: (
        models.Unigram(),
        pre_tokenizers.Metaspace(),
        functools.partial(trainers.UnigramTrainer, unk_token="<unk>"),
    ),
}
_PIECES = st.sampled_from(
    [*WORDS[:40], " " * 300, "x" * 150, "東京", "é", "\x00" * 200, "<s>", "!"]
)
_RUNS = st.tuples(_PIECES, st.sampled_from(["", " "]), st.sampled_from([1, 1, 3, 40, 200]))
TEXTS = st.lists(_RUNS, max_size=8).map(lambda runs: "".join((a + b) * n for a, b, n in runs))


@functools.cache
def trained(kind):
    model, splitter, trainer = KINDS[kind]()
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), splitter
    tokenizer.train_from_iterator(
        WORDS, trainer(vocab_size=300, special_tokens=["<unk>", "<s>"], show_progress=False)
    )
    tokenizer.post_processor = processors.BertProcessing(("<s>", 1), ("<s>", 1))
    return tokenizer.to_str()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("direction", ["right", "left"])
@settings(max_examples=20)
@given(text=TEXTS | st.tuples(TEXTS, TEXTS), most=st.sampled_from([32, 33]))
def test_the_same_tokens_as_from_the_whole_text(kind, direction, text, most):
    whole = tokenizers.Tokenizer.from_str(trained(kind))
    if isinstance(text, tuple):  # The library cannot cut a long pair in reasonable memory.
        first, second = (whole.encode(part, add_special_tokens=False).ids for part in text)
        counts = [len(first), len(second)]
        while sum(counts) > most - 3:
            is_tied = counts[0] == counts[1]
            counts[len(first) > len(second) if is_tied else counts[1] > counts[0]] -= 1
        first, second = (
            ids[:count] if direction == "right" else ids[len(ids) - count :]
            for ids, count in zip((first, second), counts, strict=True)
        )
        expected = [1, *first, 1, *second, 1]
    else:
        whole.enable_truncation(most, direction=direction)
        expected = whole.encode(text).ids
    assert Tokenizer(trained(kind), most, direction).encode([text]).ids[0].tolist() == expected


@pytest.mark.parametrize("direction", ["right", "left"])
def test_a_megabyte_is_not_read(direction):
    read, huge = [], " ".join(WORDS * 1000)

    def count(text):
        read.append(len(text))
        return len(text.split())

    for text in (huge, ("short", huge), (huge, "short"), (huge, huge + " more")):
        kept = Shortener(count, 256, direction)(text)
        assert len("".join(kept)) < 8_000
    assert len(huge) > 10**6 and sum(read) < 50_000
