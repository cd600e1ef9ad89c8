"""`Trainer` on text models, against sentence-transformers and transformers on the same folder."""

import gc

import numpy as np
import pytest
import torch
from support import assert_close, shared_data
from support.text_models import (
    TAGS,
    WIDTH,
    classifier_folder,
    dense,
    embedder_folder,
    pooling,
    reranker_folder,
    tagger_folder,
    transformer_folder,
    with_modules,
)
from torch.nn import functional

from onnxseq import Error, TextModel, Trainer
from onnxseq.errors import InputError

QUERIES = ["the film", "how long", "a dull evening", "", "good"]
ANSWERS = ["it was a good film", "two hours", "the film was dull and long", "no", "fair"]


def assert_follows(trainer, module, their_loss, batches, rate=0.05, tolerance=2e-4):
    optimizer = torch.optim.SGD(module.parameters(), rate, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        (loss := their_loss(*batch)).backward()
        optimizer.step()
        assert trainer.step(*batch) == pytest.approx(loss.item(), abs=tolerance)


def their_embedder(source):
    """In `eval()` mode, since a published ONNX file has no dropout."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    module = SentenceTransformer(str(source)).eval()
    ranking = losses.MultipleNegativesRankingLoss(module)
    return module, lambda *sides: ranking([module.preprocess(list(x)) for x in sides], None)


def their_classifier(folder, kind):
    import transformers

    module = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return module, lambda texts: tokenizer(texts, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return TextModel(embedder_folder(tmp_path_factory.mktemp("embedder")))


@pytest.mark.slow
def test_an_embedder_follows_sentence_transformers_and_comes_back(tmp_path):
    modules = pooling("mean_tokens"), dense(WIDTH, 6), ("Normalize", None)
    folder = with_modules(transformer_folder(tmp_path / "source", with_onnx=False), *modules)
    module, their_loss = their_embedder(folder)
    for norm in (part for part in module.modules() if isinstance(part, torch.nn.LayerNorm)):
        norm.reset_parameters()  # Weights that are equal must still train apart.
    module[0].auto_model.save_pretrained(folder)
    model = TextModel(folder)
    before, trainer = model.embed(QUERIES), Trainer(model, "contrastive", "sgd", 0.005)
    batches = [(QUERIES, ANSWERS), (QUERIES[:2], ANSWERS[:2], ANSWERS[2:4])] * 2
    assert_follows(trainer, module, their_loss, batches, 0.005)
    tuned, expected = trainer.model, module.encode(QUERIES)
    trainer.export(tmp_path / "tuned.onnx")
    del trainer
    gc.collect()
    tuned.save(tmp_path / "saved.onnx")
    for each in tuned, TextModel(tmp_path / "tuned.onnx"), TextModel(tmp_path / "saved.onnx"):
        assert_close(each.embed(QUERIES), expected, 1e-4)
    assert np.abs(expected - before).max() > 0.01
    assert_close(model.embed(QUERIES), before, 0)


def test_pairs_stay_together_when_shuffled(embedder):
    """One batch has the same loss in any order of its pairs, and in no other order of its texts."""
    trainer = Trainer(embedder, "contrastive", learning_rate=0)
    expected = trainer.evaluate(QUERIES, ANSWERS)
    history = trainer.fit(list(zip(QUERIES, ANSWERS, strict=True)), epochs=3, batch_size=5)
    assert [epoch["loss"] for epoch in history] == pytest.approx([expected] * 3, abs=1e-5)
    assert trainer.evaluate(QUERIES, ANSWERS[::-1]) != pytest.approx(expected, abs=1e-3)
    for wrong, message in [
        ((QUERIES,), "a list of texts for each side, or one list of pairs"),
        ((QUERIES, ANSWERS[1:]), r"as many examples, at least 1, in each input, got \[5, 4\]"),
        (([], []), "at least 1"),
        ((["a"], [None]), "str"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.step(*wrong)
    with pytest.raises(Error, match='give it loss="contrastive"'):
        Trainer(embedder)


@pytest.mark.slow
def test_a_classifier_takes_names_or_numbers(tmp_path):
    module, encode = their_classifier(folder := classifier_folder(tmp_path), "Sequence")
    trainer, numbers = Trainer(TextModel(folder), "cross_entropy", "sgd", 0.05), [2, 1, 0, 0, 1]

    def their_loss(texts, _):
        return module(**encode(texts), labels=torch.tensor(numbers)).loss

    names = ["good", "fair", "bad", "bad", "fair"]
    assert_follows(trainer, module, their_loss, [(ANSWERS, names), (ANSWERS, numbers)] * 2)
    best = module(**encode(ANSWERS)).logits.softmax(1).max(1)[0].tolist()
    assert [x["score"] for x in trainer.model.classify(ANSWERS)] == pytest.approx(best, abs=1e-4)
    with pytest.raises(InputError, match="expected a label of bad, fair, good, got 'fine'"):
        trainer.step(["a"], ["fine"])


@pytest.mark.slow
def test_a_reranker_takes_pairs(tmp_path):
    module, encode = their_classifier(folder := reranker_folder(tmp_path), "Sequence")
    trainer = Trainer(TextModel(folder), "binary_cross_entropy", "sgd", 0.05)

    def their_loss(pairs, labels):
        logits = module(**encode(pairs)).logits[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels))

    pairs = list(zip(QUERIES[:3], ANSWERS[:3], strict=True))
    assert_follows(trainer, module, their_loss, [(pairs, [1.0, 0.0, 0.5])] * 3)


@pytest.mark.slow
def test_a_tagger_takes_entities(tmp_path):
    module, encode = their_classifier(folder := tagger_folder(tmp_path), "Token")
    trainer, group = Trainer(TextModel(folder), "cross_entropy", "sgd", 0.05), TAGS[1][2:]
    texts, entities = ["a b c", "d"], [[(0, 3, group)], []]
    first, inner, other = (TAGS.index(tag) for tag in (f"B-{group}", f"I-{group}", "O"))
    labels = torch.tensor([[-100, first, inner, other, -100], [-100, other, -100, -100, -100]])

    def their_loss(texts, _):
        return module(**encode(texts), labels=labels).loss

    assert_follows(trainer, module, their_loss, [(texts, entities)] * 3)
    with pytest.raises(InputError, match="text 1: expected entities that lie within its 1"):
        trainer.step(texts, [[], [{"start": 2, "end": 9, "entity_group": group}]])


@pytest.mark.downloads
def test_fine_tuning_minilm_follows_pytorchs_loss_curve():
    """Each sentence's first half has to find its second."""
    name, lines = "sentence-transformers/all-MiniLM-L6-v2", shared_data("ewt-dev.tsv").read_text()
    sentences = ([x.split("\t")[0] for x in part.splitlines()] for part in lines.split("\n\n"))
    halves = [(x[: len(x) // 2], x[len(x) // 2 :]) for x in sentences if len(x) > 7]
    pairs = np.random.default_rng(0).permutation([[" ".join(x) for x in both] for both in halves])
    module, their_loss = their_embedder(name)
    trainer = Trainer(TextModel(name), "contrastive", learning_rate=2e-5, clip_norm=1)
    optimizer, curves = torch.optim.AdamW(module.parameters(), 2e-5), []
    before = trainer.evaluate(*(held_out := pairs[640:800].T.tolist()), batch_size=16)
    for batch in pairs[:640].reshape(40, 16, 2):
        optimizer.zero_grad()
        (loss := their_loss(*batch.T.tolist())).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        curves.append((trainer.step(*batch.T.tolist()), loss.item()))
    ours, theirs = np.array(curves).T
    assert_close(ours, theirs, 1e-3)
    assert trainer.evaluate(*held_out, batch_size=16) < before
    assert_close(trainer.model.embed(ANSWERS), module.encode(ANSWERS), 1e-3)
