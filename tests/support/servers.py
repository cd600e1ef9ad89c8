"""`onnxseq serve` in a process of its own, on a free port of this machine."""

import http.client
import json
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.headers = process, url, {}

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)

    def send(self, path, body=None, headers=None):
        """The connection, on which the answer will come."""
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection = self.connect()
        method = "GET" if body is None else "POST"
        connection.request(method, path, content, self.headers if headers is None else headers)
        return connection

    def ask(self, path, body=None, headers=None):
        return answer_on(self.send(path, body, headers))

    def result(self, path, body=None):
        status, content = self.ask(path, body)
        assert status == 200, content
        return content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.result("/metrics"))
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def answer_on(connection):
    response = connection.getresponse()
    content = response.read().decode()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(content) if is_json else content


@contextmanager
def serving(model, *flags):
    """At the end it is stopped, and must have printed nothing but its address."""
    command = [sys.executable, "-m", "onnxseq", "serve", str(model), "--port=0", "--json", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--threads=1"], **pipes) as process:
        try:
            first = process.stdout.readline()
            assert first.startswith("{"), first + process.stdout.read()
            yield Server(process, json.loads(first)["url"])
            process.terminate()
            assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)
        finally:
            process.kill()
