"""An S3 server on loopback, in this process."""

import importlib.util
import logging
import os
from contextlib import contextmanager

import pyarrow.fs

from support import need


@contextmanager
def object_store():
    """Gives a function from a path in its one bucket to an address that names everything.

    So no client looks elsewhere for a key, a region or a host.
    """
    need(importlib.util.find_spec("moto"), "moto")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host = f"127.0.0.1:{server.get_host_and_port()[1]}"

    def address(path):
        options = f"scheme=http&region=us-east-1&endpoint_override={host}"
        return f"s3://key:secret@bucket/{path}?{options}"

    try:
        store, _ = pyarrow.fs.FileSystem.from_uri(f"{address('')}&allow_bucket_creation=true")
        store.create_dir("bucket")
        yield address
    finally:
        server.stop()
