"""Ten minutes of mixed load on `onnxseq serve`, with every answer checked.

Usage: python benchmarks/soak.py [file of sentences]
"""

import asyncio
import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import numpy as np
from encoder_sources import texts_of
from results import markdown
from servers import embed, onnxseq_command, running
from text_sources import NAME

import onnxseq

MINUTES, CALLERS = 10, 16
BAD = [
    (b"{", 400),
    (b'{"input": []}', 400),
    (b'{"input": [[101, 99999]]}', 400),
    (b'{"input": "a", "dimensions": 999}', 400),
    (b'{"input": [' + b'"a",' * 3000 + b'"a"]}', 413),
]


async def caller(session, texts, expected, seed, counts):
    rng = random.Random(seed)
    while True:
        [kind] = rng.choices(["one", "many", "bad", "hang-up"], [80, 5, 13, 2])
        picks = rng.choices(range(len(texts)), k=1 if kind == "one" else rng.randint(2, 64))
        if kind == "bad":
            body, status = rng.choice(BAD)
            async with session.post("/v1/embeddings", data=body) as response:
                assert response.status == status, await response.text()
        elif kind == "hang-up":
            with suppress(TimeoutError):
                await asyncio.wait_for(embed(session, [texts[i] for i in picks]), 0.005)
        else:
            got = await embed(session, [texts[i] for i in picks])
            np.testing.assert_allclose(got, expected[picks], atol=1e-4)
        counts[kind] += 1


async def soak(process, url, texts, expected):
    counts, rows, start = Counter(), [], time.monotonic()
    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(caller(session, texts, expected, seed, counts))
            for seed in range(CALLERS)
        ]
        for minute in (1, MINUTES // 2, MINUTES):
            await asyncio.sleep(start + 60 * minute - time.monotonic())
            status = Path(f"/proc/{process.pid}/status").read_text()
            memory = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1e3
            numbers = counts["one"] + counts["many"], counts["bad"], counts["hang-up"]
            rows.append([minute, *(f"{n:,}" for n in numbers), f"{memory:.0f} MB"])
        for task in tasks:
            task.cancel()
    return ["Minute", "Right answers", "Bad requests refused", "Hang-ups", "Memory"], rows


def measure(text=None):
    sentences, passages = texts_of(text)
    texts = [*sentences[:500], *passages[:20], "", "東京 🎉", " ".join(sentences * 100)[: 2**20]]
    expected = onnxseq.TextModel(NAME, int8=True).embed(texts)
    with running(onnxseq_command("int8")) as (process, url):
        return asyncio.run(soak(process, url, texts, expected))


if __name__ == "__main__":
    print(markdown(*measure(*sys.argv[1:])))
