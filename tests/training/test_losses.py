"""The contrastive loss on any ONNX model, and a loss of the user's own that reads an input."""

import numpy as np
import pytest
import torch
from support import assert_close, numbers, parse
from torch.nn import functional

import onnxseq
from onnxseq import Trainer, nn

FIRST, SECOND = [[1, 2, 3], [4], [5, 0]], [[2], [3, 3, 1, 4], [0, 5]]
MASKED = """g (int64[B, T] ids, int64[B, T] attention_mask) => (float[B, T, 4] y) {
    y = Gather(table, ids) }"""


def padded(rows):
    ids = onnxseq.Ragged.from_sequences([np.array(row) for row in rows]).to_padded(5)
    return ids, np.arange(ids.shape[1]) < np.array([[len(row)] for row in rows])


def assert_steps_as_pytorch(trainer, *args):
    [(name, start)] = trainer.weights().items()
    table = torch.tensor(start, requires_grad=True)
    first, second = (torch.stack([table[row].mean(0) for row in side]) for side in (FIRST, SECOND))
    scores = 20 * functional.cosine_similarity(first[:, None], second, 2)
    (loss := functional.cross_entropy(scores, torch.arange(3))).backward()
    assert trainer.evaluate(*args) == pytest.approx(loss.item(), abs=1e-4)
    assert trainer.fit(*args, batch_size=3)[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_close(trainer.weights()[name], start - table.grad.numpy(), 1e-4)


def test_both_sides_train_one_encoder(backend):
    model = onnxseq.export(nn.Embedding(6, 4), (FIRST,))
    trainer = Trainer(model, "contrastive", "sgd", 1, backend=backend)
    assert_steps_as_pytorch(trainer, FIRST, SECOND)
    assert [x.name for x in trainer.model.graph.input] == [x.name for x in model.graph.input]
    with pytest.raises(onnxseq.Error, match="expected a second row for each first one"):
        trainer.step(FIRST, SECOND[:2])


@pytest.mark.parametrize("is_nested", [False, True])
def test_each_side_has_its_own_padding(is_nested, rng):
    trainer = Trainer(parse(MASKED, table=numbers(rng, (6, 4))), "contrastive", "sgd", 1)
    first, second = padded(FIRST), padded(SECOND)
    assert_steps_as_pytorch(trainer, *((first, second) if is_nested else (*first, *second)))


def test_an_own_loss_reads_the_mask(rng):
    table, (ids, mask) = numbers(rng, (6, 4)), padded(FIRST)
    text = """l (float[B, T, 4] y, {}[B, T] attention_mask, float[B, T] wanted) => (float out) {{
        sums = ReduceSum<keepdims = 0>(y, last) error = Sub(sums, wanted)
        weights = Cast<to = 1>(attention_mask) real = Mul(error, weights)
        out = ReduceSumSquare<keepdims = 0>(real) }}"""
    expected = np.square(table[ids].sum(2) - 1)[mask].sum()
    for dtype in "int64", "float":
        trainer = Trainer(parse(MASKED, table=table), parse(text.format(dtype), last=[2]))
        assert trainer.step(ids, mask, np.ones(ids.shape)) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(onnxseq.Error, match=r"the loss takes attention_mask as .*INT32"):
        Trainer(parse(MASKED, table=table), parse(text.format("int32"), last=[2]))
