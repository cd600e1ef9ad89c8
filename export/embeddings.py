"""Sentence embeddings, from text to vectors. Needs `pip install huggingface_hub 'tokenizers<1'`."""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxseq

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
sentences = sys.argv[1:] or ["A cat sat on the mat.", "The kitten is on a rug.", "Stocks fell."]

model = onnxseq.pack(hf_hub_download(REPOSITORY, "onnx/model.onnx"), ragged=True)
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.no_padding()

tokens = tokenizer.encode_batch(sentences)
states = onnxseq.Session(model)([t.ids for t in tokens], [t.type_ids for t in tokens])
vectors = np.stack([state.mean(axis=0) for state in states])
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")
