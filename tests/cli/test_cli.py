"""The command line."""

import gzip
import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, parse, run_program, run_python

import onnxseq
from onnxseq import nn
from onnxseq.cli import main
from onnxseq.datasets.sample import read_sample
from onnxseq.model.signature import Signature

IDS = [[1, 2, 3], [], [8]]
LINES = "".join(json.dumps(ids) + "\n" for ids in IDS)


@pytest.fixture
def tagger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = nn.VariableLength(nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 2), nn.Narrow(1, 0, 2)))
    onnx.save(onnxseq.export(layer, (IDS,)), "m.onnx")
    (tmp_path / "in.jsonl").write_text(LINES)
    return layer


@pytest.fixture
def cli(capsys):
    def call(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return call


def outputs(text):
    return [np.float32(json.loads(line)["y"]).reshape(-1, 2) for line in text.splitlines()]


def test_run_json_lines(tagger, cli, backend):
    assert_close(
        outputs(cli(f"run m.onnx in.jsonl --backend {backend} --batch-steps 2")), tagger(IDS)
    )


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n").encode(),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        b"\n [1.0, 2e0, 3]\n\n[]\n[8]",
        b'{"x": [1, 2, 3], "id": 5}\n{"x": []}\n{"text": "a", "x": [8]}\n',
    ],
    ids=["windows", "utf-16", "gzip", "typed", "objects"],
)
def test_ordinary_variations_of_a_file(content, tagger, cli, tmp_path):
    (tmp_path / "other").write_bytes(content)
    assert_close(outputs(cli("run m.onnx other")), outputs(cli("run m.onnx in.jsonl")), 0)


def test_run_npz_in_and_out(tagger, cli, tmp_path):
    np.savez_compressed("in.npz", x=np.int32([1, 2, 3, 8]), x_lengths=[3, 0, 1])
    for source in ("in.npz", "in.jsonl --batch-steps 1"):
        cli(f"run m.onnx {source} -o out.npz")
        with np.load("out.npz") as out:
            assert_close(onnxseq.Ragged(out["y"], out["y_lengths"]), tagger(IDS))
    cli("run m.onnx in.npz -o out.jsonl")
    assert_close(outputs((tmp_path / "out.jsonl").read_text()), tagger(IDS), 0)


def test_without_ragged_inputs_a_line_is_a_call(tagger, cli, tmp_path):
    onnx.save(parse("g (int64[N] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }"), "sum.onnx")
    assert cli("run sum.onnx in.jsonl").split("\n") == ['{"y": 6}', '{"y": 0}', '{"y": 8}', ""]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"[1, 9]", "line 4, column x: Embedding(9, 4) at 0: expected ids from 0 to 8"),
        (b"[1, 2", "line 4: expected one whole JSON value"),
        (b"[1, null]", "line 4, column x: has a null in it"),
        (b"[[1]]", "line 4, column x: expected shape [?], got a list where a number belongs"),
        (b"7", "line 4, column x: expected shape [?], got a number where a list belongs"),
        (b'["1"]', "line 4, column x: got text where a number belongs"),
        (b"[1, true]", "line 4, column x: got true or false where a number belongs"),
        (b"[1.5]", "line 4, column x: has the value 1.5, which int64 cannot hold"),
        (b"[NaN]", "line 4, column x: has the value nan, which int64 cannot hold"),
        (b"[1.0, 9007199254740993]", "from 1 to 9007199254740993"),
        (b"[1, 9223372036854775808]", "line 4, column x: has a value that int64 cannot hold"),
        (b'{"ids": [1]}', "line 4, column x: is missing or null. The line has: ids"),
        (b'{"x": [1], "x": [2]}', "a key appears twice"),
        (b"[" * 100_000, "nests too deeply"),
        (b"\xff\xfe\xfd", "line 4: is not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_and_nothing_is_clobbered(line, message, tagger, cli, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(LINES.encode() + line)
    (tmp_path / "out.jsonl").write_text("precious")
    assert message in cli("run m.onnx in.jsonl -o out.jsonl --batch-steps 2", status=2)
    assert (tmp_path / "out.jsonl").read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.onnx in.jsonl", "cannot read absent.onnx"),
        ("run m.onnx absent.npz", "cannot read absent.npz"),
        ("run m.onnx pickled.npz", "pickled objects"),
        ("run m.onnx partial.npz", "lacks x_lengths. It has: x"),
        ("run m.onnx in.jsonl -o in.jsonl", "would replace the input"),
        ("run m.onnx in.jsonl -o absent/out.npz", "cannot write absent/out.npz"),
        ("info in.jsonl", "not an ONNX model"),
        ("export absent:factory -o out.onnx", "No module named 'absent'"),
    ],
)
def test_bad_input_exits_with_2(command, message, tagger, cli):
    np.savez("pickled.npz", x=np.array([[1], [2, 3]], object))
    np.savez("partial.npz", x=[1])
    assert message in cli(command, status=2)


def test_validate(tagger, cli):
    assert cli("validate m.onnx").endswith("OK\n")
    report = json.loads(cli("validate m.onnx in.jsonl --backend portable --json"))
    assert {check["backend"] for check in report["checks"]} == {"reference", "portable", "alone"}
    onnx.save(parse("g (float[N] x) => (float[N] y) { y = Softmax(x) }"), "mixing.onnx")
    assert "FAILED" in cli("validate mixing.onnx", status=1)


def test_sample_inputs_may_be_rows_for_a_padded_model(tmp_path):
    model = parse("g (int64[B, T] ids, int64[B, T] mask) => (int64[B, T] y) { y = Mul(ids, mask) }")
    (tmp_path / "rows").write_text('{"ids": [4, 5]}\n{"ids": [6]}\n{"ids": [7]}\n')
    sample = read_sample(str(tmp_path / "rows"), model, Signature.of(model), 2)
    assert {name: array.tolist() for name, array in sample.items()} == {
        "ids": [[4, 5], [6, 0]],
        "mask": [[1, 1], [1, 0]],
    }


def test_sample_inputs_find_lengths_by_their_use(tagger, cli):
    text = """g (float[T, B, 1] x, int32[B] n) => (float[1, B, 1] h) {
        y, h = RNN<hidden_size = 1>(x, W, W, "", n) }"""
    onnx.save(parse(text, W=np.ones((1, 1, 1), np.float32)), "stock.onnx")
    Path("rows.jsonl").write_text("[[1], [2]]\n[[3]]\n")
    assert cli("validate stock.onnx rows.jsonl").endswith("OK\n")


@pytest.mark.parametrize("inputs", ["", "in.jsonl"])
def test_bench_makes_up_the_gradients_of_outputs(inputs, tagger, cli):
    onnx.save(onnxseq.grad("m.onnx"), "g.onnx")
    assert "y_grad" in cli(f"bench g.onnx {inputs} --seconds 1 --threads 1")


def test_json_lines_need_no_extra(tagger):
    code = """
import sys
sys.modules.update(dict.fromkeys(["pyarrow", "ray", "tokenizers", "torch"]))
sys.stderr = sys.stdout
from onnxseq.cli import main
for flags in ("- -o out.jsonl", "- -o out.parquet", "- --ray", "in.jsonl --tokenizer m.onnx"):
    print("exit", main(f"run m.onnx {flags}".split()))
"""
    printed = run_python(code, input=LINES)
    assert re.findall(r"exit (\d)", printed) == ["0", "2", "2", "2"]
    assert re.findall(r"onnxseq\[(\w+)\]", printed) == ["arrow", "ray", "text"]
    assert_close(outputs(Path("out.jsonl").read_text()), tagger(IDS))


def test_bench(tagger, cli):
    facts = json.loads(cli("bench m.onnx --seconds 1 --threads 1 --json"))
    assert list(facts["ms_per_batch"]) == ["portable", "native"]
    assert facts["results_agree"]


def test_info(tagger, cli):
    facts = json.loads(cli("info m.onnx --json"))
    kernels = {operator["name"]: operator["kernel"] for operator in facts["operators"]}
    assert facts["inputs"] == {"x": "ragged int64[x_steps]"}
    assert kernels["LSTM"].startswith("native (")
    assert (kernels["Narrow"], kernels["Gather"]) == ("portable body", "onnxruntime")
    assert "native" not in cli("info m.onnx --backend portable")
    assert onnxseq.library_path() in run_program(sys.executable, "-m", "onnxseq", "info")


def test_names_in_a_model_stay_text(tagger, cli):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2Jx"
    onnx.save(model, "odd.onnx")
    assert r"\x1b[2Jx" in cli("info odd.onnx")
    assert "\x1b" not in cli("run odd.onnx absent\x1b", status=2)


def test_export_from_a_factory_then_inline(tagger, cli, tmp_path):
    (tmp_path / "my_nets.py").write_text(
        "from onnxseq import nn\n"
        "def make(): return nn.VariableLength(nn.Narrow(0, 0, -1)), ([[1, 2], [3]],)"
    )
    cli("export my_nets:make -o made.onnx")
    cli("export made.onnx --inline -o plain.onnx")
    assert onnx.load("made.onnx").functions
    assert not onnx.load("plain.onnx").functions
    assert cli("run plain.onnx in.jsonl") == LINES.replace("[", '{"y": [').replace("]", "]}")


@pytest.mark.parametrize(
    "command",
    [
        "run odd.onnx a@b",
        "run odd.onnx in.jsonl --column a@b=c",
        "run odd.onnx in.jsonl -o a@b/out",
        "run odd.onnx in.npz",
        "grad odd.onnx -o out.onnx --wrt a@bc",
        "validate a@b",
        "info --a@b",
        "run odd.onnx in.jsonl --t=a@b",
    ],
)
def test_a_name_cannot_add_a_line_to_an_error(command, tagger, capsys):
    odd = "\n\x1b[2J"
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = f"a{odd}b"
    onnx.save(model, "odd.onnx")
    np.savez("in.npz", other=[1])
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([word.replace("@", odd) for word in command.split()]))
    said = capsys.readouterr().err
    assert r"a\n\x1b[2Jb" in said.splitlines()[-1] and "\x1b[2J" not in said


@pytest.mark.parametrize(
    ("command", "weights"),
    [
        ("run w.onnx in.jsonl -o w.data", "w.data"),
        ("run w.onnx in.jsonl -o link", "w.data"),
        ("run w.onnx in.npz -o w.data", "w.data"),
        ("run w.onnx in.jsonl -o out", ".out.resume"),
        ("grad w.onnx -o w.data", "w.data"),
        ("grad w.onnx -o out", ".out.part"),
        ("export w.onnx --inline -o link", "w.data"),
        ("pack w.onnx -o w", "w.data"),
    ],
)
def test_no_output_replaces_the_models_weights(command, weights, tagger, cli):
    model = parse("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=np.float32([2]))
    onnx.save(model, "w.onnx", save_as_external_data=True, location=weights, size_threshold=0)
    np.savez("in.npz", x=np.float32([1]))
    Path("link").symlink_to(weights)
    assert "holds the weights of" in cli(command, status=2)
    assert Path(weights).read_bytes() == np.float32([2]).tobytes()


def test_the_weights_that_pack_writes_replace_no_input(tagger, cli):
    model = parse("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=np.float32([2]))
    onnx.save(model, "out.data", save_as_external_data=True, location="w", size_threshold=0)
    assert "would replace the input out.data" in cli("pack out.data -o out", status=2)
