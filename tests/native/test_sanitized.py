"""The library under AddressSanitizer and UndefinedBehaviorSanitizer, inside onnxruntime."""

from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from random import Random

import numpy as np
import onnxruntime
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import ROOT, assert_close, kernel_checks, need
from support.fuzzing import examples
from support.kernel_cases import CASES
from support.node_edits import EDITS, Node
from support.replay import Crashed, Refused, Replay, runtime_in

from onnxseq import Error
from onnxseq.graph.definition import find, instantiate
from onnxseq.runtime.backends import native

pytestmark = pytest.mark.outside
BUILD = ROOT / "build"
LIMITS = ("baseline", "avx2", "avxvnni", "avx512", "avx512vnni")
EXAMPLES = examples(10)
# Without shrinking, since the first crash ends the program.
generated = settings(max_examples=EXAMPLES, phases=[Phase.generate])


def start(limit):
    program, library = BUILD / "sanitized" / "replay", BUILD / "sanitized" / "libonnxseq.so"
    need(program.exists() and library.exists(), "the sanitized build, from `make test-outside`")
    return Replay(
        program,
        runtime_in(Path(onnxruntime.__file__).parent),
        library,
        ONNXSEQ_MAX_ISA=limit,
        ASAN_OPTIONS="allocator_may_return_null=1",
        UBSAN_OPTIONS="print_stacktrace=1",
    )


@pytest.fixture(scope="module")
def replays():
    """Without AVX-512 and VNNI, the build runs their tilings on older instructions.

    They are slow to start, so tests share them. After a crash, only the first failure tells.
    """
    with ExitStack() as stack:
        yield [stack.enter_context(start(limit)) for limit in LIMITS]


def run(replay, node, threads):
    """The outputs, or the refusal."""
    try:
        results = replay.open(node.model(), threads).run(None, node.feeds())
    except Refused as refusal:
        results = refusal
    except Crashed as crash:
        crash.add_note(f"on {replay.instruction_set}: {node}")
        raise
    replay.close_sessions()
    return results


def defined(node):
    """The reference's outputs, which raises if the node's inputs are wrong."""
    definition = find(node.domain, node.name, {})
    known = {field: node.attributes.get(field) for field in definition.__dataclass_fields__}
    operator = instantiate(definition, {k: v for k, v in known.items() if v is not None})
    return operator.evaluate(*node.inputs)


@pytest.mark.parametrize(("domain", "name"), sorted(native.kernels().operators))
def test_right_nodes_run_and_edited_ones_do_no_harm(domain, name, replays):
    assert name in CASES, "every kernel needs a strategy in kernel_cases.py"

    @generated
    @given(CASES[name], st.integers(0, 2**32))
    def check(case, seed):
        operator, inputs = case
        random = Random(f"{seed} {operator} {inputs[0].shape}")  # Hypothesis repeats small seeds.
        threads = random.randint(1, 3)
        expected = operator.evaluate(*inputs)
        share = random.choice([0, 0.5, 1])
        constant = {i for i in range(1, len(inputs)) if random.random() < share}
        node = Node.of(operator, inputs, expected, constant)
        for replay in replays:
            results = run(replay, node, threads)
            assert isinstance(results, list), results
            assert_written(results, expected, exact="Int8" not in name)
        for edit in EDITS:
            edited = deepcopy(node)
            for each in (edit, *random.sample(EDITS, random.choice([0, 0, 1, 2]))):
                each(random, edited)
            if isinstance(run(random.choice(replays), edited, threads), list):
                assert_acceptable(edited)

    check()


def assert_written(results, expected, exact):
    """An int8 state may round the other way, so kernel_checks.py compares single steps."""
    if exact:
        assert_close(results, expected, 1e-4)
    assert [result.shape for result in results] == [array.shape for array in expected]
    assert all(np.isfinite(result).all() for result in results)


def assert_acceptable(node):
    """What a kernel runs, the reference does not refuse."""
    if all(array is None or isinstance(array, np.ndarray) for array in node.inputs):
        try:
            defined(node)
        except Error as error:
            raise AssertionError(f"the kernel accepted {node}: {error}") from None


@pytest.mark.parametrize("limit", LIMITS[2:])
def test_each_tiling_on_any_processor(limit, monkeypatch):
    monkeypatch.setattr(kernel_checks, "open_with", Replay.open)
    with start(limit) as replay:
        if limit == "avxvnni" and replay.instruction_set == "avx2":
            pytest.skip("this processor has VNNI for AVX-512 alone, so nothing is emulated")
        assert replay.instruction_set == limit
        kernel_checks.check_kernels(replay, only_int8="vnni" in limit)
