"""The stored form of int8 weights, and the rotation that lets one scale serve a whole row.

A few features of a transformer's rows are far larger than the rest. Random signs and a Hadamard
matrix spread each over its block. The weights get the same, so the product is unchanged.
"""

from __future__ import annotations

import numpy as np

from onnxseq.ops.rounding import LEAST_PEAK

Array = np.ndarray
BLOCKS = (16, 32, 64, 128)
PANEL = 16  # outputs that are stored together
WORD = 4  # inputs that are


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def stored_shape(inputs: int, outputs: int, block: int) -> tuple[int, ...]:
    return rounded_up(outputs, PANEL) // PANEL, rounded_up(inputs, block) // WORD, PANEL, WORD


def rotated(rows: Array, block: int) -> Array:
    """Each block of each row, filled up with zeros, times Sylvester's Hadamard matrix.

    The sums are taken in the native kernels' order, so that float32 rows get the same bits.
    """
    *leading, size = rows.shape
    rows = np.pad(rows, [*[(0, 0)] * len(leading), (0, -size % block)])
    for distance in 2 ** np.arange(block.bit_length() - 1):
        pairs = rows.reshape(-1, 2, distance)
        first, second = pairs[:, 0], pairs[:, 1]
        rows = np.stack([first + second, first - second], 1)
    return rows.reshape(*leading, rounded_up(size, block))


def quantise_weights(weights: Array, signs: Array, block: int) -> tuple[Array, Array]:
    """The stored form of `[outputs, inputs]`, and a scale for each output.

    Without VNNI the kernels add two products in 16 bits: see Headroom in native/kernels.
    """
    hadamard = rotated(np.eye(block, dtype=np.float32), block)
    padded = np.pad(weights / (signs * np.float32(block)), [(0, 0), (0, -len(signs) % block)])
    turned = (padded.reshape(-1, block) @ hadamard).reshape(padded.shape)
    sums = np.abs(turned[:, 0::2] + turned[:, 1::2])
    peaks = np.maximum(np.abs(turned).max(1), sums.max(1))
    # Rounding two weights adds less than 1, and the limit is 128.
    scales = (np.maximum(peaks, LEAST_PEAK) / 127).astype(np.float32)
    whole = np.rint(turned / scales[:, np.newaxis]).astype(np.int8)
    whole = np.pad(whole, [(0, -len(whole) % PANEL), (0, 0)])
    panels = whole.reshape(-1, PANEL, whole.shape[1] // WORD, WORD).swapaxes(1, 2)
    return np.ascontiguousarray(panels), scales


def as_matrix(stored: Array, outputs: int) -> Array:
    """`[inputs rounded up to whole blocks, outputs]`"""
    return stored.transpose(1, 3, 0, 2).reshape(stored.shape[1] * WORD, -1)[:, :outputs]
