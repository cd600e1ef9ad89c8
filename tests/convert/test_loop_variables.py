"""What the exporter reads from frames and bytecode, which differ by Python's version."""

import sys
from types import FunctionType, SimpleNamespace

import pytest

from onnxseq.convert.torch import loop_syntax
from onnxseq.convert.torch.loops.variables import Variables


def rounds(visit):
    """Like a traced loop, it looks at its consumer between two rounds."""
    yield 1
    visit(Variables(sys._getframe(1), SimpleNamespace))
    yield 2


def a_state_and_a_temporary(steps):
    h = 1
    for t in steps:
        gate = t + h
        h = gate * 2
    return h


def names_that_a_comprehension_borrows(steps):
    h = 1
    for t in steps:
        gate = t + h
        h = sum([gate * 2 for gate in [gate]])
    return [t + h for t in [0]][0]  # noqa: RUF015


def a_state_whose_name_is_borrowed(steps):
    h = 1
    for t in steps:
        twos = [h for h in [2]]  # noqa: C416
        h = (t + h) * twos[0]
    return h


def a_state_in_a_closure(steps):
    def step(t):
        nonlocal h
        h = (t + h) * 2

    h = 1
    for t in steps:
        step(t)
    return h


def a_state_in_a_comprehension(steps):
    h = 1
    return [h := (t + h) * 2 for t in steps][-1]


def a_state_in_a_generator(steps):
    def states(h):
        for t in steps:
            yield (h := (t + h) * 2)

    return max(states(1))


def a_state_within_others(steps):
    kept = SimpleNamespace(by_name={"pair": (1, None)})
    for t in steps:
        kept.by_name["pair"] = (t + kept.by_name["pair"][0]) * 2, None
    return kept.by_name["pair"][0]


@pytest.mark.parametrize(
    "loop",
    [
        a_state_and_a_temporary,
        names_that_a_comprehension_borrows,
        a_state_whose_name_is_borrowed,
        a_state_in_a_closure,
        a_state_in_a_comprehension,
        a_state_in_a_generator,
        a_state_within_others,
    ],
)
def test_only_the_state_is_read_and_it_can_be_replaced(loop):
    def visit(variables):
        numbers = {path: x for path, x in variables.read().items() if type(x) is int}
        assert list(numbers.values()) == [4]
        variables.write(dict.fromkeys(numbers, 10))

    for _ in range(20):  # Python rewrites the bytecode that runs often.
        assert loop(rounds(visit)) == 24


def as_if_in(module):
    """The module's own code is told from ours by the names in its frames."""

    def moved(function):
        namespace = globals() | {"__name__": module}
        return FunctionType(function.__code__, namespace, closure=function.__closure__)

    return moved


def test_the_loop_that_is_starting_is_found_in_the_source():
    class Tokens:
        @as_if_in("onnxseq")
        def __iter__(self):
            seen.append((loop_syntax.starts_plain_filter(), loop_syntax.starts_loop_around(places)))
            return iter([1])

    @as_if_in("onnxseq")
    def note(token):
        places.extend(loop_syntax.running_places())
        assert loop_syntax.in_loop()

    def forward():
        assert [t for t in Tokens() if t != 0] == [*(t for t in Tokens() if t > 0)]
        for token in Tokens():
            note(token)
        return [note(token) for token in Tokens()]

    seen, places = [], []
    as_if_in("onnxseq.convert.torch.arguments")(lambda: (forward(), forward()))()
    assert seen[4:] == [(True, False), (True, False), (False, True), (False, True)]
