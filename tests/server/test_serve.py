"""`onnxseq serve`, as its callers see it."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from support import assert_close
from support.servers import answer_on, serving
from support.text_models import (
    TEXTS,
    WIDTH,
    classifier_folder,
    embedder_folder,
    reranker_folder,
    tagger_folder,
)
from tokenizers import Tokenizer

from onnxseq import TextModel
from onnxseq.cli import main

KEY, LONG = "open sesame", TEXTS[2][:300]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedder_folder(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def model(folder):
    return TextModel(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    with serving(folder, "--api-key", KEY, "--max-body-bytes=100000", "--max-texts=50") as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def vectors(response):
    assert [entry.index for entry in response.data] == list(range(len(response.data)))
    return np.array([entry.embedding for entry in response.data], np.float32)


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline


def test_the_openai_client(client, folder, model):
    create, expected = client.embeddings.create, model.embed(TEXTS)
    assert_close(vectors(create(model="any", input=TEXTS)), expected)  # It asks for base64.
    assert_close(vectors(create(model="any", input=TEXTS, encoding_format="float")), expected)
    short = model.embed(TEXTS, dimensions=4, normalize=True)
    assert_close(vectors(create(model="any", input=TEXTS, dimensions=4)), short)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXTS[-2]).ids
    for given in (TEXTS[-2], ids, [ids]):
        response = create(model="any", input=given)
        assert_close(vectors(response), expected[-2:-1])
        assert (response.model, response.usage.prompt_tokens) == ("tiny", len(ids))
    assert [entry.id for entry in client.models.list()] == [client.models.retrieve("tiny").id]


def test_the_openai_client_gets_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match=f"dimensions from 1 to {WIDTH}"):
        client.embeddings.create(model="any", input="a", dimensions=WIDTH + 1)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").embeddings.create(model="any", input="a")


def test_embed(server, model):
    def embed(**body):
        return np.array(server.result("/embed", body), np.float32)

    assert_close(embed(inputs=TEXTS), model.embed(TEXTS))
    assert_close(embed(inputs="a", normalize=False), model.embed(["a"], normalize=False))
    assert_close(embed(inputs="a", prompt_name="query"), model.embed(["a"], prompt_name="query"))
    ending = embed(inputs="b " * 99 + "a " * 46, truncation_direction="Left")
    assert_close(ending, model.embed(["a " * 46]))


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", b"{", 400, "expected a body of JSON"),
        ("/embed", b'{"inputs": "\xff"}', 400, "expected a body of JSON"),
        ("/embed", b'{"inputs": "\\ud800"}', 400, "expected a body of JSON"),
        ("/embed", b'{"x":' + b"[" * 50_000, 400, "expected a body of JSON"),
        ("/embed", {"inputs": []}, 400, "at least one text"),
        ("/embed", {"input": "a"}, 422, "inputs"),
        ("/embed", {"inputs": ["a", None]}, 422, "inputs[1]"),
        ("/embed", {"inputs": ["a", 1]}, 422, "a mixture"),
        ("/embed", {"inputs": [[2, 10**6]]}, 422, "ids of this model's tokenizer"),
        ("/embed", {"inputs": [[2, -1]]}, 422, "ids of this model's tokenizer"),
        ("/embed", {"inputs": [[2] * 49]}, 422, "from 1 to 48 token ids"),
        ("/embed", {"inputs": LONG, "truncate": False}, 422, "more than 48 tokens"),
        ("/embed", {"inputs": ["a"] * 51}, 413, "at most 50 texts"),
        ("/v1/embeddings", {"input": "a" * 100_000}, 413, "at most 100,000 bytes"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 422, "cannot rerank: it can embed"),
        ("/embeddings", {}, 404, "POST /v1/embeddings"),
        ("/embed", None, 405, "POST /embed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests(server, path, body, status, message):
    got, content = server.ask(path, body)
    assert got == status and message in str(content)


def test_a_body_is_refused_before_it_arrives(server):
    connection = server.send("/embed", b"", server.headers | {"Content-Length": str(10**12)})
    assert answer_on(connection)[0] == 413
    connection = server.connect()
    connection.request("POST", "/embed", iter([b" " * 60_000] * 2), server.headers)
    assert answer_on(connection)[0] == 413


def test_it_listens_on_loopback_and_only_health_and_metrics_need_no_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    statuses = [server.ask(path, headers={})[0] for path in ("/health", "/metrics", "/v1/models")]
    assert statuses == [200, 200, 401]
    assert server.ask("/embed", {"inputs": "a"}, {"Authorization": "Bearer é"})[0] == 401
    assert server.metric("onnxseq_requests_total", route="/embed", status="401") == 1


def test_callers_who_share_batches_get_their_own_results(server, model):
    bodies = [{"inputs": TEXTS[i % 7 :] if i % 5 else [[10**6]]} for i in range(60)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda body: server.ask("/embed", body), bodies))
    expected = model.embed(TEXTS)
    for i, (status, content) in enumerate(answers):
        assert status == (200 if i % 5 else 422)
        if status == 200:
            assert_close(np.array(content, np.float32), expected[i % 7 :], 1e-6)


def test_a_full_queue_a_hang_up_and_sigterm(folder, model):
    with serving(folder, "--batch-tokens=1", "--max-texts=20000", "--max-queue=20000") as server:
        huge = server.send("/embed", {"inputs": ["a"] * 20_000})
        wait_until(lambda: server.metric("onnxseq_batch_tokens_count"))
        assert server.ask("/embed", {"inputs": "a"})[0] == 429
        huge.close()
        wait_until(lambda: server.metric("onnxseq_requests_total", status="499"))
        batches = server.metric("onnxseq_batch_tokens_count")
        server.result("/embed", {"inputs": "a"})
        assert server.metric("onnxseq_batch_tokens_count") == batches + 1 < 20_000

        accepted = server.send("/embed", {"inputs": ["a"] * 1000})
        wait_until(lambda: server.metric("onnxseq_batch_tokens_count") > batches + 1)
        server.process.terminate()
        status, content = answer_on(accepted)
        assert status == 200
        assert_close(np.array(content, np.float32), model.embed(["a"] * 1000))
        server.process.wait(60)


def test_rerank(tmp_path):
    scores = TextModel(reranker_folder(tmp_path)).rerank("How long?", TEXTS)
    with serving(tmp_path) as server:
        body = {"query": "How long?", "texts": TEXTS}
        ranked = server.result("/rerank", body | {"return_text": True})
        raw = server.result("/rerank", body | {"raw_scores": True})
    order = [entry["index"] for entry in ranked]
    assert [entry["text"] for entry in ranked] == [TEXTS[i] for i in order]
    assert_close(scores[order], np.sort(scores)[::-1], 1e-6)
    assert_close([entry["score"] for entry in ranked], scores[order])
    assert_close([1 / (1 + np.exp(-entry["score"])) for entry in raw], scores[order])


def test_predict_labels(tmp_path):
    results = TextModel(classifier_folder(tmp_path)).classify(["cold", ("cold", "room")])
    one, pair = (
        [{"label": k, "score": pytest.approx(v, abs=1e-6)} for k, v in result["scores"].items()]
        for result in results
    )
    with serving(tmp_path) as server:
        assert server.result("/predict", {"inputs": "cold"}) == one
        assert server.result("/predict", {"inputs": ["cold", "room"]}) == pair
        assert server.result("/predict", {"inputs": [["cold"], ["cold", "room"]]}) == [one, pair]
        assert server.ask("/predict", {"inputs": ["a", "b", "c"]})[0] == 422


def test_predict_entities(tmp_path):
    expected = TextModel(tagger_folder(tmp_path)).tag(TEXTS[-1])
    with serving(tmp_path) as server:
        assert server.result("/predict", {"inputs": TEXTS[-1]}) == expected


def test_what_stops_it_from_starting(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(folder), "--port", str(taken.getsockname()[1])]) != 0
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
    assert main(["serve", str(folder), "--api-key", ""]) != 0
    assert "not empty" in capsys.readouterr().err
