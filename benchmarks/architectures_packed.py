"""What `pack` makes of each architecture and each kind of file, for docs/packing.md.

The models are small, with random weights. Each is also held to PyTorch, or to its source.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from results import markdown

import onnxseq
from onnxseq.api.pack import pack_and_report

sys.path.append(str(Path(__file__).parent.parent / "tests"))

SOURCES, TARGETS = (np.arange(n) < np.array([[n], [2], [4]]) for n in (41, 37))
FUSED = ("Dense", "FeedForward", "Projections")


def verdicts(packed, feeds):
    """Whether it is packed, fused and int8, going by the nodes that run on a padded batch."""
    from support.product_rows import nodes_run, rows_of, squares_of

    def products(model):
        """DeBERTa also projects a table, which onnxruntime does once."""
        return [node for node in nodes_run(model, feeds) if rows_of([node]) not in ([], [32])]

    def share(flags):
        return "yes" if all(flags) else "partly" if any(flags) else "no"

    own, squares = products(packed), squares_of(nodes_run(packed, feeds), 41, 37)
    is_packed = share([rows <= SOURCES.sum() for rows in rows_of(own)])
    try:
        int8 = share(
            [name.endswith("Int8") for name, _ in products(pack_and_report(packed, int8=True)[0])]
        )
    except onnxseq.Error as error:
        assert "quantised already" in str(error), error
        int8 = "already"
    return (
        is_packed + ", but for attention" * bool(squares),
        share([n in FUSED for n, _ in own]),
        int8,
    )


def architectures():
    from support.architectures import ARCHITECTURES, export, feeds_for, module_of
    from support.pack_checks import assert_like_module, unseen_masks

    for name in ARCHITECTURES:
        module, mask = module_of(name), SOURCES[:, ::-1] if "embedder" in name else SOURCES
        for exporter in ("torchscript", "dynamo"):
            packed = onnxseq.pack(export(module, exporter))
            assert_like_module(module, packed, unseen_masks())
            yield name, exporter, verdicts(packed, feeds_for(module.inputs, mask, TARGETS))


def file_kinds():
    from support.classic_encoder import classic_encoder
    from support.published_files import KINDS

    ids = SOURCES.astype(np.int64)
    for kind, make in KINDS.items():
        source = make(classic_encoder())
        types = {x.name: x.type.tensor_type.elem_type for x in source.graph.input}
        feeds = {name: ids.astype(tensor_dtype_to_np_dtype(own)) for name, own in types.items()}
        yield "BERT", kind, verdicts(onnxseq.pack(source), feeds)


def measure():
    """Models, and then files, with the same verdicts share a row."""
    by_model, rows = {}, {}
    for name, kind, found in itertools.chain(file_kinds(), architectures()):
        print(name, kind, found, file=sys.stderr)
        by_model.setdefault((name, kind in ("torchscript", "dynamo"), found), []).append(kind)
    for (name, _, found), kinds in by_model.items():
        rows.setdefault((", ".join(kinds), *found), []).append(name)
    header = ["Architecture", "File", "Packed", "Fused", "int8"]
    return header, [[", ".join(names), *cells] for cells, names in rows.items()]


if __name__ == "__main__":
    print(markdown(*measure()))
