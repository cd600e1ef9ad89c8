"""`TextModel` gives what sentence-transformers and transformers give for the same folder."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
from support import ROOT, assert_close
from support.text_models import (
    POSITIONS,
    TEXTS,
    WIDTH,
    assert_same_entities,
    classifier_folder,
    dense,
    edit_json,
    embedder_folder,
    pooling,
    reranker_folder,
    tagger_folder,
    transformer_folder,
    with_modules,
)

import onnxseq
from onnxseq import TextModel
from onnxseq.cli import main
from onnxseq.errors import InputError

DECODER = {"num_key_value_heads": 1, "head_dim": 8}
ALL_MODES = (
    *("cls_token", "max_tokens", "mean_tokens"),
    *("mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
)


def their_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder))


def their_pipeline(task, folder, **options):
    from transformers import pipeline

    return pipeline(task, str(folder), **options)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedder_folder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def model(folder):
    return TextModel(folder)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"prompt": "the film "}, {"prompt": "the film "}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt_name": "document"}, {"prompt_name": "document"}),
        ({"dimensions": 5}, {"truncate_dim": 5}),
        ({"dimensions": 5, "normalize": True}, {"truncate_dim": 5, "normalize_embeddings": True}),
    ],
)
def test_embed(folder, model, ours, theirs):
    got = model.embed(TEXTS, **ours)
    assert got.dtype == np.float32
    assert_close(got, their_embedder(folder).encode(TEXTS, **theirs))


def test_normalising_can_be_left_out(folder, model):
    theirs = their_embedder(folder)
    del theirs[2]
    assert_close(model.embed(TEXTS, normalize=False), theirs.encode(TEXTS))


def test_every_pooling_with_a_prompt_left_out_and_dense_layers(tmp_path):
    norm = {"norm.weight": np.full(8, 2, np.float32), "norm.bias": np.ones(8, np.float32)}
    modules = [
        pooling(*ALL_MODES, include_prompt=False),
        dense(6 * WIDTH, 12),
        ("Dropout", {"dropout": 0.5}),
        dense(12, 8, "linear.Identity"),
        ("LayerNorm", {"dimension": 8}, norm),
    ]
    folder = with_modules(transformer_folder(tmp_path), *modules, do_lower_case=True)
    prompts = {"prompts": {"query": "How long "}, "default_prompt_name": "query"}
    edit_json(folder / "config_sentence_transformers.json", **prompts)
    ours, theirs = TextModel(folder), their_embedder(folder)
    for prompt in (None, "", "a b c d: "):
        assert_close(ours.embed(TEXTS, prompt=prompt), theirs.encode(TEXTS, prompt=prompt), 1e-4)


def test_a_decoder_that_pads_and_cuts_on_the_left(tmp_path):
    folder = with_modules(
        transformer_folder(tmp_path, "Qwen3Model", **DECODER), pooling("lasttoken")
    )
    edit_json(folder / "tokenizer_config.json", padding_side="left", truncation_side="left")
    assert_close(TextModel(folder).embed(TEXTS), their_embedder(folder).encode(TEXTS), 1e-4)


def test_positions_that_count_from_the_padding_id(tmp_path):
    folder = transformer_folder(tmp_path, "RobertaModel", pad_token_id=0)
    edit_json(folder / "tokenizer_config.json", model_max_length=1e30)
    theirs = their_embedder(folder)
    theirs.max_seq_length = POSITIONS - 1
    assert_close(TextModel(folder).embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertModel", {}),
        pytest.param("T5EncoderModel", {"d_kv": 8, "d_ff": 32}, marks=pytest.mark.slow),
    ],
)
def test_a_model_with_no_onnx_file_is_exported(tmp_path, kind, settings):
    folder = with_modules(
        transformer_folder(tmp_path, kind, with_onnx=False, **settings), pooling("cls_token")
    )
    assert_close(TextModel(folder).embed(TEXTS), their_embedder(folder).encode(TEXTS), 1e-4)


def test_rerank(tmp_path):
    from sentence_transformers import CrossEncoder

    ours, theirs = TextModel(reranker_folder(tmp_path)), CrossEncoder(str(tmp_path))
    for query in ("How long?", "", TEXTS[2]):
        assert_close(ours.rerank(query, TEXTS), theirs.predict([(query, t) for t in TEXTS]))
    assert ours.rerank("How long?", []).shape == (0,)
    with pytest.raises(InputError, match="cannot embed: it can classify and rerank"):
        ours.embed(TEXTS)


def test_classify(tmp_path):
    ours = TextModel(classifier_folder(tmp_path))
    theirs = their_pipeline("text-classification", tmp_path, truncation=True, top_k=None)
    pair = {"text": TEXTS[-1], "text_pair": TEXTS[2]}
    found = ours.classify([*TEXTS, tuple(pair.values())])
    for got, expected in zip(found, theirs([*TEXTS, pair]), strict=True):
        scores = {entry["label"]: pytest.approx(entry["score"], abs=1e-5) for entry in expected}
        best = expected[0]["label"]
        assert got == {"label": best, "score": scores[best], "scores": scores}
    assert ours.classify([]) == []


def test_tag(tmp_path):
    ours = TextModel(tagger_folder(tmp_path))
    theirs = their_pipeline("ner", tmp_path, aggregation_strategy="simple")
    assert_same_entities(ours.tag(TEXTS), theirs(TEXTS))
    assert ours.tag([]) == []


def test_max_tokens(folder):
    theirs = their_embedder(folder)
    for most in (3, POSITIONS):
        theirs.max_seq_length = most
        assert_close(TextModel(folder, max_tokens=most).embed(TEXTS), theirs.encode(TEXTS))
    with pytest.raises(onnxseq.Error, match=f"from 1 to {POSITIONS}, got {POSITIONS + 1}"):
        TextModel(folder, max_tokens=POSITIONS + 1)
    with pytest.raises(InputError, match="no room for text"):
        TextModel(folder, max_tokens=2)


def test_a_result_does_not_depend_on_the_other_texts(model):
    texts = TEXTS * 60
    alone = np.array([model.embed(text) for text in TEXTS])
    assert_close(model.embed(texts), np.tile(alone, (60, 1)), 1e-6)
    with ThreadPoolExecutor(4) as pool:
        assert_close(np.array(list(pool.map(model.embed, TEXTS))), alone, 0)


def test_texts_in_any_container(model):
    expected, texts = model.embed(TEXTS[-3:]), TEXTS[-3:]
    for given in (tuple(texts), iter(texts), np.array(texts), pa.chunked_array([texts])):
        assert_close(model.embed(given), expected, 0)
    assert model.embed([]).shape == (0, WIDTH)
    assert model.embed([], dimensions=3).shape == (0, 3)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "text 1: expected a str, got NoneType"),
        ([b"a"], {}, "text 0: expected a str, got bytes"),
        ({"a"}, {}, "expected a list of texts, got set"),
        (pa.table({"text": ["a"]}), {}, "expected a list of texts, got Table"),
        (["a\ud800"], {}, "which is not a character"),
        (["a"], {"prompt": "x", "prompt_name": "query"}, "got both"),
        (["a"], {"prompt_name": "passage"}, "of query, document, got 'passage'"),
        (["a"], {"dimensions": WIDTH + 1}, f"dimensions from 1 to {WIDTH}"),
        (["a"], {"dimensions": 0}, "positive whole number"),
    ],
)
def test_wrong_arguments(model, texts, options, message):
    with pytest.raises(InputError, match=message):
        model.embed(texts, **options)


def test_a_saved_file_holds_everything(folder, tmp_path):
    from tokenizers import Tokenizer

    (path := tmp_path / "alone" / "model.onnx").parent.mkdir()
    assert main(["export", str(folder), "-o", str(path), "--max-tokens", "20"]) == 0
    assert list(path.parent.iterdir()) == [path]
    assert "Attention" in operators(path)
    onnx.checker.check_model(path, full_check=True)
    expected = TextModel(folder, max_tokens=20).embed(TEXTS)
    assert_close(TextModel(path).embed(TEXTS), expected, 0)

    stock = onnxruntime.InferenceSession(path)
    tokenizer = Tokenizer.from_str(stock.get_modelmeta().custom_metadata_map["onnxseq.tokenizer"])
    tokenizer.enable_padding()
    rows = [(e.ids, e.attention_mask, e.type_ids) for e in tokenizer.encode_batch(TEXTS)]
    names = ("input_ids", "attention_mask", "token_type_ids")
    feeds = dict(zip(names, np.array(rows).swapaxes(0, 1), strict=True))
    assert_close(stock.run(["sentence_embedding"], feeds)[0], expected)


def test_a_file_is_saved_over_itself(model, tmp_path):
    model.save(path := tmp_path / "model.onnx")
    TextModel(path, max_tokens=9).save(path)
    assert "up to 9 tokens" in repr(TextModel(path))


def test_int8(folder, model, tmp_path):
    quantised = TextModel(folder, int8=True)
    got, exact = quantised.embed(TEXTS), model.embed(TEXTS)
    assert np.abs(got - exact).max() > 0 and (got * exact).sum(1).min() > 0.99
    quantised.save(path := tmp_path / "int8.onnx")
    assert_close(TextModel(path, int8=True).embed(TEXTS), got, 0)
    model.save(path := tmp_path / "float32.onnx")
    assert_close(TextModel(path, int8=True).embed(TEXTS), got)


def test_a_pickle(model):
    assert_close(pickle.loads(pickle.dumps(model)).embed(TEXTS), model.embed(TEXTS), 0)


def test_a_later_format_is_refused(model, tmp_path):
    model.save(path := tmp_path / "model.onnx")
    saved = onnx.load(path)
    entry = next(entry for entry in saved.metadata_props if entry.key == "onnxseq.text")
    entry.value = json.dumps(json.loads(entry.value) | {"version": 2})
    onnx.save(saved, path)
    with pytest.raises(onnxseq.Error, match="text format 2, which needs a newer onnxseq"):
        TextModel(path)
    with pytest.raises(onnxseq.Error, match="has no tokenizer in it"):
        TextModel(ROOT / "models" / "tagger.onnx")
