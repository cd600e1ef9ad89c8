"""Runs models in tests/programs/replay.cpp, on a build of the library that Python cannot load."""

import os
import struct
import subprocess
import tempfile
from contextlib import suppress

import numpy as np
from onnx import helper

_OPEN, _RUN, _CLOSE_ALL = range(3)


class Refused(Exception):
    """onnxruntime reported an error, and the program lives on."""


class Crashed(AssertionError):
    pass


def runtime_in(package):
    return next((package / "capi").glob("libonnxruntime.so.*"))


class Replay:
    def __init__(self, *command, **environment):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | environment,
        )
        self._sessions = 0
        self.instruction_set, *self.kernels = self._bytes().decode().splitlines()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        """The exit status is where LeakSanitizer reports."""
        with self._errors, self._process.stdout:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            if self._process.wait() and not failure:
                raise self._crash()

    def open(self, model, threads=1):
        self._ask(_OPEN, threads, model.SerializeToString())
        self._sessions += 1
        return _Session(self, self._sessions - 1, [port.name for port in model.graph.output])

    def close_sessions(self):
        self._ask(_CLOSE_ALL)
        self._sessions = 0

    def run(self, session, outputs, feeds):
        words = [_RUN, session]
        for names in (feeds, outputs):
            words += [len(names), *(name.encode() for name in names)]
        for array in feeds.values():
            shape = np.array(array.shape, np.int64).tobytes()
            words += [helper.np_dtype_to_tensor_dtype(array.dtype), shape, array.tobytes()]
        self._ask(*words)
        tensors = [(self._number(), self._bytes(), self._bytes()) for _ in outputs]
        return [_array(*tensor) for tensor in tensors]

    def _ask(self, *words):
        with suppress(BrokenPipeError):  # Reading the answer reports why.
            for word in words:
                sized = isinstance(word, bytes)
                self._process.stdin.write(struct.pack("q", len(word) if sized else word))
                self._process.stdin.write(word if sized else b"")
            self._process.stdin.flush()
        if error := self._bytes():
            raise Refused(error.decode(errors="replace"))

    def _read(self, size):
        if len(data := self._process.stdout.read(size)) < size:
            raise self._crash()
        return data

    def _number(self):
        return struct.unpack("q", self._read(8))[0]

    def _bytes(self):
        return self._read(self._number())

    def _crash(self):
        status = self._process.wait()
        self._errors.seek(0)
        return Crashed(f"exit {status}\n{self._errors.read().decode(errors='replace')}")


class _Session:
    def __init__(self, replay, index, outputs):
        self._replay, self._index, self._outputs = replay, index, outputs

    def run(self, outputs, feeds):
        return self._replay.run(self._index, outputs or self._outputs, feeds)


def _array(dtype, shape, data):
    flat = np.frombuffer(data, helper.tensor_dtype_to_np_dtype(dtype))
    with suppress(ValueError):  # numpy refuses an empty array whose other sizes overflow.
        return flat.reshape(np.frombuffer(shape, np.int64))
    return flat
