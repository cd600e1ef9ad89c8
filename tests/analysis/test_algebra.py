"""Solving for sizes."""

from onnxseq.analysis.algebra import Algebra, number


def test_a_factor_that_was_zero_solves_nothing():
    """A run-time check adds such a zero to a shape."""
    algebra = Algebra()
    zero, steps = algebra.symbol("zero", 0), algebra.symbol("steps", 7)
    algebra.equate(zero * steps + 3 * zero + 5, number(5))
    assert algebra.seen(algebra.simplest(steps)) == 7
