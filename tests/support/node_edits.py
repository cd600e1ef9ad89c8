"""A model of one node, and what an editor could do to it."""

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

HUGE = [2**31 - 1, 2**31, 2**32, 2**61, 2**62, 2**63 - 1]
EXTREMES = [0, -1, -(2**63), *HUGE]


@dataclass(frozen=True)
class Hollow:
    """An empty tensor, whose other sizes may be more than numpy allows."""

    shape: tuple
    dtype: np.dtype

    def tobytes(self):
        return b""


@dataclass
class Node:
    domain: str
    name: str
    attributes: dict
    inputs: list  # arrays, or None
    outputs: list  # whether each has a name
    constant: set = field(default_factory=set)  # positions of the inputs that are initializers
    output_type: int = TensorProto.FLOAT
    reader: str | None = None  # an operator that every output goes through

    @classmethod
    def of(cls, operator, inputs, results, constant=()):
        name, named = type(operator).__name__, [True] * len(results)
        dtype = helper.np_dtype_to_tensor_dtype(results[0].dtype)
        return cls(operator.domain, name, operator.attributes(), inputs, named, {*constant}, dtype)

    def feeds(self):
        given = [(i, a) for i, a in enumerate(self.inputs) if a is not None]
        return {f"in{i}": array for i, array in given if i not in self.constant}

    def model(self):
        inputs = ["" if a is None else f"in{i}" for i, a in enumerate(self.inputs)]
        outputs = [f"out{i}" if named else "" for i, named in enumerate(self.outputs)]
        node = helper.make_node(self.name, inputs, outputs, domain=self.domain, **self.attributes)
        graph = helper.make_graph([node], "edited", [], [])
        for i, (name, array) in enumerate(zip(inputs, self.inputs, strict=True)):
            if array is None:
                continue
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            if i in self.constant:
                data = array.tobytes()
                graph.initializer.add(name=name, data_type=dtype, dims=array.shape, raw_data=data)
            else:
                graph.input.append(helper.make_tensor_value_info(name, dtype, None))
        for name in filter(None, outputs):
            if self.reader:
                graph.node.append(helper.make_node(self.reader, [name], [f"read_{name}"]))
            port = f"read_{name}" if self.reader else name
            graph.output.append(helper.make_tensor_value_info(port, self.output_type, None))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(self.domain, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def __str__(self):
        shapes = [None if a is None else f"{a.dtype}{list(a.shape)}" for a in self.inputs]
        return f"Node({vars(self) | {'inputs': shapes}})"


def _arrays(node, kinds="fi"):
    filled = [(i, a) for i, a in enumerate(node.inputs) if isinstance(a, np.ndarray)]
    return [(i, a) for i, a in filled if a.dtype.kind in kinds and a.size]


def _resized(array, shape):
    if 0 in shape:
        return Hollow(tuple(shape), array.dtype)
    return np.resize(array, shape)


def resize_an_axis(random, node):
    if candidates := [(i, a) for i, a in _arrays(node) if a.ndim]:
        i, array = random.choice(candidates)
        shape, axis = list(array.shape), random.choice(range(array.ndim))
        shape[axis] = random.choice([shape[axis] - 1, shape[axis] + 1, 2 * shape[axis], 1, 0])
        node.inputs[i] = _resized(array, shape)


def change_a_rank(random, node):
    if candidates := _arrays(node):
        i, array = random.choice(candidates)
        shape = array.shape
        ranks = [(), shape[1:], shape[:-1], (1, *shape), (*shape, 1), (*shape, *[1] * 9)]
        node.inputs[i] = _resized(array, random.choice(ranks))


def empty_one_with_huge_sizes(random, node):
    if candidates := [(i, a) for i, a in _arrays(node) if a.ndim]:
        i, array = random.choice(candidates)
        shape = [random.choice([size, *HUGE]) for size in array.shape]
        shape[random.choice(range(array.ndim))] = 0
        node.inputs[i] = _resized(array, shape)


def empty_all_with_huge_sizes(random, node):
    """Equal sizes change alike, so the inputs still agree, and pass the first checks."""
    if sizes := sorted({size for _, array in _arrays(node) for size in array.shape}):
        emptied = random.choice(sizes)
        new = {size: random.choice([size, size, *HUGE]) for size in sizes} | {emptied: 0}
        for i, array in _arrays(node):
            if emptied in array.shape:
                node.inputs[i] = _resized(array, [new[size] for size in array.shape])
            elif array.dtype == np.int64 and random.random() < 0.5:
                node.inputs[i] = np.zeros_like(array)


def change_an_integer(random, node):
    if candidates := _arrays(node, "i"):
        i, array = random.choice(candidates)
        array, at = array.copy(), random.choice(range(array.size))
        old = int(array.flat[at]) % 2**62
        array.flat[at] = np.int64(random.choice([old + 1, old - 1, *EXTREMES])).astype(array.dtype)
        node.inputs[i] = array


def wrap_the_sum_of_lengths(random, node):
    """Four more lengths, whose sum is 0 in 64 bits."""
    if candidates := [(i, a) for i, a in _arrays(node) if a.dtype == np.int64]:
        i, array = candidates[0]
        more = random.choice([[2**62] * 4, [2**63 - 1, 2**63 - 1, 1, 1], [5, -5, 0, 0]])
        node.inputs[i] = np.concatenate([more, array.ravel()][:: random.choice([1, -1])])


def put_in_a_wild_number(random, node):
    if candidates := _arrays(node, "f"):
        i, array = random.choice(candidates)
        node.inputs[i] = array.copy()
        with np.errstate(over="ignore"):
            wild = random.choice([np.nan, np.inf, -np.inf, 3e38, 1e-44])
            node.inputs[i].flat[random.choice(range(array.size))] = wild


def change_a_type(random, node):
    if candidates := _arrays(node):
        i, array = random.choice(candidates)
        types = ["int8", "uint8", "bool", "float16", "int32", "float32", "int64", "float64"]
        node.inputs[i] = np.ones(array.shape, random.choice(types))


def move_inputs(random, node):
    """Drops some, repeats one in another place, or adds one."""
    at = random.choice(range(len(node.inputs) + 1))
    node.inputs[at : random.choice([at, at + 1, None])] = random.choice(
        [[], [None], *([array] for array in node.inputs)]
    )


def move_outputs(random, node):
    at = random.choice(range(len(node.outputs) + 1))
    node.outputs[at : random.choice([at, at + 1, None])] = random.choice([[], [False], [True]])
    node.reader = random.choice([None, "Neg", "Identity"])


def change_an_attribute(random, node):
    name = random.choice([*node.attributes, "save", "final_state", "unheard_of"])
    texts = ["", "bidirectional", "forward", "relu", "x" * 5000, b"\xff\x00"]
    node.attributes[name] = random.choice([None, 1, 2, *EXTREMES, *texts, 1.5, [1, 2]])


EDITS = [
    resize_an_axis,
    change_a_rank,
    empty_one_with_huge_sizes,
    empty_all_with_huge_sizes,
    change_an_integer,
    wrap_the_sum_of_lengths,
    put_in_a_wild_number,
    change_a_type,
    move_inputs,
    move_outputs,
    change_an_attribute,
]
