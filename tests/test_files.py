"""Writing whole or not at all, and .npz files."""

import errno
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from onnxseq import Error, files
from onnxseq.files import atomic_write, read_arrays, refuse_to_overwrite, write_arrays

WRITER = """
import sys
from onnxseq.files import atomic_write
with atomic_write("out") as file:
    file.write(b"theirs")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, path="out"):
    with atomic_write(path) as file:
        file.write(content)


def names():
    return sorted(map(str, Path().iterdir()))


@pytest.mark.parametrize("killed", [False, True])
def test_the_next_write_removes_a_draft_only_if_its_writer_is_dead(killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], **pipes) as writer:
        writer.stdout.readline()
        if killed:
            writer.kill()
            writer.wait()
        assert len(names()) == 1
        write(b"ours")
        assert len(names()) == (1 if killed else 2)
    assert (names(), Path("out").read_bytes()) == (["out"], b"ours" if killed else b"theirs")


def test_only_the_drafts_of_that_file_are_removed():
    others = [".out.data.0123abcd.part", ".out.notes.part", ".out.resume", "out.part"]
    for name in [*others, ".out.0123abcd.part", ".out.part"]:
        Path(name).touch()
    with pytest.raises(Error, match=r"would replace the input \.out\.part"):
        refuse_to_overwrite("out", ".out.part")
    write(b"")
    assert names() == sorted([*others, "out"])


def test_a_draft_that_is_removed_before_it_is_locked(monkeypatch):
    def after_another_write(descriptor):
        monkeypatch.setattr(files, "lock_descriptor", lock)
        write(b"theirs")
        return lock(descriptor)

    lock = files.lock_descriptor
    monkeypatch.setattr(files, "lock_descriptor", after_another_write)
    write(b"ours")
    assert (names(), Path("out").read_bytes()) == (["out"], b"ours")


def test_a_file_system_without_locks(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(files, "lock_descriptor", refuse)
    with atomic_write("out") as file:
        write(b"inner")
        file.write(b"outer")
    assert (names(), Path("out").read_bytes()) == (["out"], b"outer")


def test_arrays_may_have_any_name_and_hold_text():
    arrays = {name: np.arange(n) for n, name in enumerate(["file", "a", "allow_pickle", "args"])}
    arrays["a/b"] = np.array(["é", ""], object)
    with atomic_write("a.npz") as file:
        write_arrays(file, arrays)
    with np.load("a.npz") as stock:
        for got in (read_arrays("a.npz"), stock):
            assert [(k, v.tolist()) for k, v in got.items()] == [
                (k, v.tolist()) for k, v in arrays.items()
            ]


def test_damaged_npz_files_are_refused_for_their_cause():
    np.savez(whole := io.BytesIO(), x=np.arange(9000))
    np.savez(pickled := io.BytesIO(), x=np.array([{}]))
    np.save(single := io.BytesIO(), np.arange(3))
    with zipfile.ZipFile(junk := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", "junk")
    for content, cause in [
        (b"", "not a zip file"),
        (b"some text", "not a zip file"),
        (single.getvalue(), "not a zip file"),
        (whole.getvalue()[:-30], "not a zip file"),
        (whole.getvalue().replace(b"(9000,)", b"(1000,)"), "Bad CRC"),
        (pickled.getvalue(), "pickled objects, which are never loaded"),
        (junk.getvalue(), "x is not an array"),
    ]:
        Path("a.npz").write_bytes(content)
        with pytest.raises(Error, match=rf"cannot read a\.npz as an \.npz file: .*{cause}"):
            read_arrays("a.npz")
