"""Serve a text model over HTTP, with OpenAI's and text-embeddings-inference's routes.

Whatever waits joins the next batch. SIGTERM finishes the requests that were accepted.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from onnxseq.cli import common
from onnxseq.errors import Error, printable
from onnxseq.extras import require
from onnxseq.server.limits import Limits
from onnxseq.text.pipeline import Pipeline
from onnxseq.text.sources import is_name

_LIMITS = {
    "--max-body-bytes": (Limits.body_bytes, "of a request; more gets 413"),
    "--max-texts": (Limits.texts, "in a request; more get 413"),
    "--max-queue": (Limits.queue, "texts that wait; more get 429"),
    "--batch-tokens": (Limits.batch_tokens, "in a batch; fewer answer a small request sooner"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, a model's folder, or a file from `onnxseq export`")
    add("--host", default="127.0.0.1", help="default: %(default)s, which is this machine only")
    add("--port", type=_port, default=8000, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that callers must send; default: $ONNXSEQ_API_KEY")
    add("--int8", action="store_true", help="quantise the model")
    common.add_text_options(parser)
    common.add_threads(parser)
    for flag, (default, meaning) in _LIMITS.items():
        described = f"{meaning}; default: {default}"
        add(flag, type=common.positive, default=default, metavar="N", help=described)


def main(options: argparse.Namespace) -> int:
    for package in ("msgspec", "prometheus_client", "starlette", "uvicorn"):
        require(package, "serve", "onnxseq serve")
    from onnxseq.server.app import application
    from onnxseq.server.listening import bound, is_loopback, serve
    from onnxseq.server.service import Service

    key = os.environ.get("ONNXSEQ_API_KEY") if options.api_key is None else options.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise Error(
            "expected an API key of printable ASCII that is not empty, without outer spaces"
        )
    source = options.model
    name = printable(source if is_name(source) else Path(source).absolute().name)
    limits = Limits(
        options.max_body_bytes, options.max_texts, options.max_queue, options.batch_tokens
    )

    def announce(url: str) -> None:
        facts = json.dumps({"model": name, "url": url})
        print(facts if options.json else f"serving {name} at {url}", flush=True)

    with bound(options.host, options.port) as listener:
        if key is None and not is_loopback(listener):
            common.warn(options, "anyone who reaches this port can use it: set --api-key")
        with common.printing_warnings(options):
            pipeline = Pipeline(
                source, options.int8, options.threads, options.revision, options.max_tokens
            )
        serve(application(Service(pipeline, name, limits), key), listener, announce)
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)
