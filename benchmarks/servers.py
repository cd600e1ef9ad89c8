"""Servers of MiniLM on one core, and callers of OpenAI's route on another."""

import asyncio
import base64
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
from text_sources import NAME, peer_folder

INFINITY = Path(__file__).parent.parent / "build" / "infinity" / "bin" / "infinity_emb"
SERVER_CORE, CALLER_CORE = sorted(os.sched_getaffinity(0))[:2]
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "DO_NOT_TRACK": "1"}


def onnxseq_command(precision):
    flags = ["--threads=1", *["--int8"] * (precision == "int8")]
    return [sys.executable, "-m", "onnxseq", "serve", NAME, *flags]


def infinity_command(engine, precision, batch):
    flags = ["--model-id=.", f"--engine={engine}", f"--batch-size={batch}"]
    fixed = ["--device=cpu", "--url-prefix=/v1", "--served-model-name=MiniLM", "--log-level=error"]
    fixed += ["--pooling-method=mean"]  # Its ONNX engine would take the first token.
    # The file has been optimised, and BetterTransformer is gone from its dependencies.
    fixed += ["--onnx-disable-optimize", "--no-bettertransformer", "--no-model-warmup"]
    # Only from inside a folder does it give Optimum a file name that Optimum finds.
    return ["env", "-C", peer_folder(precision), INFINITY, "v2", *flags, *fixed]


@contextmanager
def running(command):
    """The process, and its address once it takes calls."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = ["taskset", "-c", str(SERVER_CORE), *command, "--host=127.0.0.1"]
    options = {"env": os.environ | _ENVIRONMENT, "stdout": subprocess.DEVNULL}
    with subprocess.Popen([*command, f"--port={address[1]}"], **options) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(address):
                    break
                time.sleep(0.2)
            yield process, f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()


async def embed(session, texts):
    body = {"model": "MiniLM", "input": texts, "encoding_format": "base64"}
    async with session.post("/v1/embeddings", json=body, raise_for_status=True) as response:
        entries = (await response.json())["data"]
    return np.array([np.frombuffer(base64.b64decode(e["embedding"]), "<f4") for e in entries])


def call(url, texts, callers):
    """Each caller sends a text as soon as it has its last. The vectors, waits and whole time."""
    vectors, waits, numbers = {}, {}, iter(range(len(texts)))

    async def caller(session):
        for number in numbers:
            start = time.perf_counter()
            [vectors[number]] = await embed(session, [texts[number]])
            waits[number] = time.perf_counter() - start

    async def everyone():
        async with aiohttp.ClientSession(url) as session:
            await asyncio.gather(*(caller(session) for _ in range(callers)))

    start = time.perf_counter()
    asyncio.run(everyone())
    seconds = time.perf_counter() - start
    return *(np.array([by[i] for i in range(len(texts))]) for by in (vectors, waits)), seconds
