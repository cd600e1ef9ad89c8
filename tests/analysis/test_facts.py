"""What is taken to hold for every input."""

import numpy as np
import onnx_ir as ir
import pytest
from support import parse

from onnxseq.analysis.facts import Facts


@pytest.mark.parametrize(("dtype", "is_same"), [("INT32", True), ("INT16", False)])
def test_a_size_may_wrap_round_in_a_narrow_type(dtype, is_same):
    text = f"""g (float[t] x) => (float[?] y) {{
        n = Shape(x) cast = Cast<to={ir.DataType[dtype].value}>(n) back = Cast<to=7>(cast)
        y = ConstantOfShape(back) }}"""
    model = ir.from_proto(parse(text))
    facts = Facts(model, [{"x": np.ones(5, np.float32)}])
    assert (facts.dims(*model.graph.outputs) == facts.dims(*model.graph.inputs)) == is_same
