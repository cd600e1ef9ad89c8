"""`run` gives a text model's rows what `TextModel` gives, with no flags."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, assert_close
from support import text_models as folders
from support.scoring import read_rows, runner, write_rows
from support.text_models import TEXTS, WIDTH, assert_same_entities

import onnxseq
from onnxseq import TextModel

QUERY = "how long is it"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows("in.jsonl", [{"text": text} for text in TEXTS])
    return runner(capsys)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return folders.embedder_folder(tmp_path_factory.mktemp("embedder"))


def values(path, name):
    return [row[name] for row in read_rows(path)]


def vectors(path):
    return np.float32(values(path, "sentence_embedding"))


def test_an_embedder_from_each_of_its_sources(embedder, run):
    model = TextModel(embedder)
    model.save("m.onnx")
    assert "cut 1 text(s) to 48 tokens" in run(f"{embedder} in.jsonl -o out.parquet").err
    expected = {"text": pa.string(), "sentence_embedding": pa.list_(pa.float32(), WIDTH)}
    assert pq.read_schema("out.parquet") == pa.schema(expected)
    assert_close(vectors("out.parquet"), model.embed(TEXTS))
    for source in ("m.onnx", onnx.load("m.onnx"), model):
        assert onnxseq.run(source, "in.jsonl", "out.jsonl").read == {"text": "text"}
        assert_close(vectors("out.jsonl"), model.embed(TEXTS))
    assert "would replace the input" in run("m.onnx in.jsonl -o m.onnx", 2).err


@pytest.mark.parametrize(
    "options", [{"prompt_name": "query"}, {"dimensions": 5}, {"dimensions": 5, "normalize": True}]
)
def test_the_options_of_embed(options, embedder, run):
    model = TextModel(embedder, max_tokens=20)
    onnxseq.run(model, "in.jsonl", "out.npz", **options)
    assert_close(np.load("out.npz")["sentence_embedding"], model.embed(TEXTS, **options))


def test_lower_casing_and_a_default_prompt_that_is_not_pooled(run):
    pooling = folders.pooling("mean_tokens", include_prompt=False)
    folder = folders.with_modules(folders.transformer_folder("m"), pooling, do_lower_case=True)
    prompts = {"prompts": {"q": "how long "}, "default_prompt_name": "q"}
    folders.write_json(folder / "config_sentence_transformers.json", prompts)
    write_rows("in.parquet", [{"Sentence": text} for text in TEXTS])
    assert "read Sentence as text" in run("m in.parquet -o out/").out
    assert_close(vectors("out"), TextModel("m").embed(TEXTS))


def test_a_reranker_finds_its_two_columns(run):
    model = TextModel(folders.reranker_folder("m"))
    write_rows("in.parquet", [{"passage": text, "query": QUERY, "score": 7} for text in TEXTS])
    said = run("m in.parquet -o out.parquet --column logits=raw")
    assert "read query as text, passage as text_pair" in said.out
    assert "the model's is predicted_score" in said.err
    assert pq.read_schema("out.parquet").names[2:] == ["score", "predicted_score", "raw"]
    assert_close(np.float32(values("out.parquet", "predicted_score")), model.rerank(QUERY, TEXTS))
    assert "two texts in a row" in run("m in.parquet --column text=query", 2).err
    write_rows("in.jsonl", [{"query": "a", "passage": "b", "answer": "c"}])
    assert "lacks column text" in run("m in.jsonl", 2).err

    pairs = model._pipeline.encode([(QUERY, text) for text in TEXTS])
    write_rows("ids.jsonl", [{"input_ids": ids.tolist()} for ids in pairs.ids])
    run("m ids.jsonl -o out.jsonl")
    kept = [row for row, text in enumerate(TEXTS) if "[SEP]" not in text]
    assert_close(np.float32(values("out.jsonl", "score"))[kept], model.rerank(QUERY, TEXTS)[kept])


def test_a_classifier_gives_labels(run):
    expected = TextModel(folders.classifier_folder("m")).classify(TEXTS)
    write_rows("in.jsonl", [{"review": text} for text in [*TEXTS, None]])
    for output in ("out.parquet", "out.jsonl"):
        run(f"m in.jsonl -o {output} --skip-bad-rows")
        *rows, bad = read_rows(output)
        assert bad == dict.fromkeys(["review", "label", "score", "scores"])
        for row, theirs in zip(rows, expected, strict=True):
            assert row["label"] == theirs["label"]
            for name in ("score", "scores"):
                assert row[name] == pytest.approx(theirs[name], abs=1e-5)
    assert "needs a model that embeds" in run("m in.jsonl --normalize", 2).err


def test_a_tagger_gives_entities(run):
    expected = TextModel(folders.tagger_folder("m")).tag(TEXTS)
    write_rows("in.jsonl", [{"text": text} for text in [None, *TEXTS]])
    for output in ("out.parquet", "out.jsonl"):
        run(f"m in.jsonl -o {output} --skip-bad-rows")
        bad, *entities = values(output, "entities")
        assert bad is None
        assert_same_entities(entities, expected)
    Path("none.txt").write_text("")
    assert json.loads(run("m none.txt -o out.parquet --json").out)["rows"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pool mean", "brings its own tokenizer and pooling"),
        ("--max-tokens 97", "from 1 to 96"),
        ("--column text_pair=text", "single texts"),
        ("--column sentence_embedding=", "one at least"),
    ],
)
def test_flags_that_do_not_suit_a_text_model(flags, message, embedder, run):
    assert message in run(f"{embedder} in.jsonl {flags}", 2).err


def test_flags_that_suit_no_other_model(run):
    assert "--int8 needs a text model" in run(f"{ROOT}/models/tagger.onnx in.jsonl --int8", 2).err


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "pad"), [("GPT2Model", 0), ("RobertaModel", 1)])
def test_positions_are_the_models_own_however_rows_are_padded(kind, pad, run):
    import torch
    import transformers

    folders.transformer_folder("m", kind, pad_token_id=pad, max_position_embeddings=98)
    ids, theirs = [5, 9, 7], transformers.AutoModel.from_pretrained("m")
    expected = theirs(torch.tensor([ids]))[0][0].detach().numpy()
    padded = {"input_ids": [pad, pad, *ids], "attention_mask": [0, 0, 1, 1, 1]}
    for row in ({"input_ids": ids}, padded):
        write_rows("in.jsonl", [row])
        got = json.loads(run("m/onnx/model.onnx in.jsonl").out)["last_hidden_state"]
        assert_close(np.float32(got[-3:]), expected, 1e-4)
