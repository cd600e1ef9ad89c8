"""Names, folders and the cache."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from support import assert_close, run_python
from support.text_models import (
    TEXTS,
    edit_json,
    embedder_folder,
    pooling,
    transformer_folder,
    with_modules,
    write_json,
)

import onnxseq
from onnxseq import TextModel
from onnxseq.text import building, cache


@pytest.fixture
def folder(tmp_path):
    return embedder_folder(tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Stands in for Hugging Face, with one model. It lists what it was asked."""
    asked = []

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        if name != f"tests/{tmp_path.name}":
            raise OSError("404 Client Error")
        files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (link := tmp_path / "snapshot" / file).parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(folder / file)
        return tmp_path / "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("ONNXSEQ_CACHE", str(tmp_path / "cache"))  # A kept one knows the name.
    return asked


def test_a_name_is_looked_up_once_and_only_onnx_is_fetched(hub, folder, tmp_path):
    name, expected = f"tests/{tmp_path.name}", TextModel(folder).embed(TEXTS)
    for _ in range(2):
        assert_close(TextModel(name).embed(TEXTS), expected, 0)
    assert hub == [(name, None)]
    assert not (tmp_path / "snapshot" / "model.safetensors").exists()
    TextModel(name, revision="main")
    assert hub[1:] == [(name, "main")]


def test_what_is_not_a_model(hub, tmp_path):
    with pytest.raises(onnxseq.Error, match=r"no such file or folder, and Hugging Face gives.*404"):
        TextModel("tests/absent")
    for source in ("absent.onnx", "a/b/c", tmp_path / "absent", ""):
        with pytest.raises(onnxseq.Error, match=r"No such file|expected a model's name"):
            TextModel(source)
    assert hub == [("tests/absent", None)]
    with pytest.raises(onnxseq.Error, match=r"config\.json: No such file"):
        TextModel(tmp_path)
    with pytest.raises(onnxseq.Error, match="a revision goes with a model's name"):
        TextModel(tmp_path, revision="main")


def test_the_cache_follows_contents(folder, tmp_path, monkeypatch):
    expected = TextModel(folder).embed(TEXTS)
    monkeypatch.setattr(building, "build", lambda *_: 1 / 0)
    assert_close(TextModel(shutil.copytree(folder, tmp_path / "copy")).embed(TEXTS), expected, 0)
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode_cls_token=True)
    with pytest.raises(ZeroDivisionError):
        TextModel(folder)


def test_a_cached_model_needs_no_slow_import(folder):
    TextModel(folder)
    code = "import sys, onnxseq; onnxseq.TextModel(sys.argv[1]).embed(['a'])\n"
    code += "print(*(name for name, module in sys.modules.items() if module))"
    loaded = run_python(code, folder).split()
    assert not {"torch", "transformers", "onnx", "huggingface_hub", "sympy"} & set(loaded)


@pytest.mark.slow
def test_an_onnx_file_needs_no_pytorch(folder, tmp_path):
    code = "import sys; sys.modules.update(torch=None, transformers=None); import onnxseq\n"
    code += "print(onnxseq.TextModel(sys.argv[1]).embed(['a']).tolist())"
    env = os.environ | {"ONNXSEQ_CACHE": str(tmp_path / "cache")}
    assert_close(json.loads(run_python(code, folder, env=env)), TextModel(folder).embed(["a"]))


def test_what_to_install_without_an_onnx_file(folder, monkeypatch):
    shutil.rmtree(folder / "onnx")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(onnxseq.Error, match=r"without an ONNX file needs.*\[transformers\]"):
        TextModel(folder)


def test_one_of_several_processes_builds(tmp_path):
    code = """
import sys, time
from onnxseq.text import cache
def build(path):
    print("built")
    path.write_text("half")
    time.sleep(0.3)
    path.write_text("whole")
assert cache.built("key", build).read_text() == "whole"
"""
    options = {"env": os.environ | {"ONNXSEQ_CACHE": str(tmp_path)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(3)]
    assert sorted(p.communicate()[0] for p in processes) == [b"", b"", b"built\n"]
    assert [p.returncode for p in processes] == [0, 0, 0]


def test_a_damaged_entry_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXSEQ_CACHE", str(tmp_path))
    cache.built("key", lambda path: path.write_text("whole")).write_text("cut")
    assert cache.built("key", lambda path: path.write_text("again")).read_text() == "again"
    monkeypatch.setenv("ONNXSEQ_CACHE", str(tmp_path / "key" / "model.onnx"))
    with pytest.raises(onnxseq.Error, match="Set ONNXSEQ_CACHE to another folder"):
        cache.built("key", lambda path: path.write_text("whole"))


def own_code(folder):
    shutil.rmtree(folder / "onnx")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"})


def pickled_weights(folder):
    shutil.rmtree(folder / "onnx")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def module(entry):
    first = {"type": "sentence_transformers.models.Transformer", "path": ""}
    return lambda folder: write_json(folder / "modules.json", [first, entry])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (own_code, "needs its own code, which onnxseq never runs"),
        (pickled_weights, "pickled weights are never loaded"),
        (module({"type": "sentence_transformers.models.CNN"}), "has the module CNN"),
        (module({"type": "own.Pooling", "path": "1_Pooling"}), "has the module own.Pooling"),
        (module({"type": "sentence_transformers.Pooling", "path": "../x"}), "outside the model's"),
        (lambda f: (f / "modules.json").write_text("[{"), r"modules\.json as JSON"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), r"as a tokenizer\.json"),
        (
            lambda f: (f / "onnx" / "model.onnx").write_text("version https://git-lfs"),
            "not an ONNX",
        ),
        (lambda f: edit_json(f / "config.json", vocab_size="many"), "vocab_size"),
        (lambda f: edit_json(f / "1_Pooling" / "config.json", pooling_mode="median"), "median"),
    ],
)
def test_a_folder_that_cannot_be_followed(folder, edit, message):
    edit(folder)
    with pytest.raises(onnxseq.Error, match=message):
        TextModel(folder)
    assert not (folder / "ran").exists()


def test_files_saved_on_windows(tmp_path):
    folder = with_modules(transformer_folder(tmp_path), pooling("max_tokens"))
    expected = TextModel(folder).embed(TEXTS)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_close(TextModel(folder).embed(TEXTS), expected, 0)
