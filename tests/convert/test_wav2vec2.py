"""A published speech recogniser and its decoding as one file, on speech that espeak-ng makes."""

import json
import shutil
import sys
import wave

import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, need, run_program

import onnxseq

pytestmark = pytest.mark.downloads
NAME = "facebook/wav2vec2-base-960h"
SENTENCES = [
    "Good morning.",
    "The little book will be on the table in the middle of the room.",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness, it was the season of light, it was the season of darkness.",
]


def spoken(text, path):
    run_program("espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        count = len(samples) * 16_000 // file.getframerate()
    return np.fft.irfft(np.fft.rfft(samples), count).astype(np.float32)


def test_the_transcripts_are_those_of_transformers(tmp_path):
    need(shutil.which("espeak-ng"), "espeak-ng")
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    path = tmp_path / "wav2vec2.onnx"
    # Not in our environment for programs, which hides transformers.
    run_program(sys.executable, ROOT / "export" / "wav2vec2.py", NAME, "-o", path, env=None)
    clips = [spoken(text, tmp_path / "clip.wav") for text in SENTENCES]
    batches = [clip[None] for clip in clips]
    batches.append(np.float32([clips[1][:40_000], np.zeros(40_000), clips[2][:40_000]]))

    processor, source = (
        Wav2Vec2Processor.from_pretrained(NAME),
        Wav2Vec2ForCTC.from_pretrained(NAME),
    )
    with torch.inference_mode():
        inputs = (processor(list(x), sampling_rate=16_000, return_tensors="pt") for x in batches)
        expected = [processor.batch_decode(source(**x).logits.argmax(-1)) for x in inputs]
    assert "MIDDLE OF THE ROOM" in expected[1][0]

    stock, ours = onnxruntime.InferenceSession(path), onnxseq.Session(path, "native")
    texts = json.loads(stock.get_modelmeta().custom_metadata_map["tokens"])
    for audio, transcripts in zip(batches, expected, strict=True):
        for tokens in ours(audio)["tokens"], onnxseq.Ragged(*stock.run(None, {"audio": audio})):
            assert ["".join(texts[i] for i in own).strip() for own in tokens] == transcripts
