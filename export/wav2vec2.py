"""Speech to text in one file: wav2vec2, with its normalising before it and CTC decoding after it.

The file takes `audio`, `float32[batch, samples]`, and gives each clip's tokens as a ragged batch.
Its metadata has the `sample_rate`, and the text of the `tokens` as a JSON list. This model has no
mask, so it hears padding. Needs `pip install torch transformers`.
"""

import argparse
import json

import onnx
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import onnxseq


class Transcriber(torch.nn.Module):
    def __init__(self, model: Wav2Vec2ForCTC, normalises: bool) -> None:
        super().__init__()
        self.model, self.normalises = model, normalises

    def forward(self, audio: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        if self.normalises:
            audio = audio - audio.mean(1, keepdim=True)
            audio = audio / (audio.square().mean(1, keepdim=True) + 1e-7).sqrt()
        runs = [row.unique_consecutive() for row in self.model(audio).logits.argmax(-1)]
        return {"tokens": [own[own != self.model.config.pad_token_id] for own in runs]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="facebook/wav2vec2-base-960h")
    parser.add_argument("-o", "--output", default="wav2vec2.onnx")
    options = parser.parse_args()

    processor = Wav2Vec2Processor.from_pretrained(options.name)
    features, tokenizer = processor.feature_extractor, processor.tokenizer
    module = Transcriber(Wav2Vec2ForCTC.from_pretrained(options.name), features.do_normalize)
    model = onnxseq.export(module, (torch.randn(2, 4000),))

    tokens = tokenizer.convert_ids_to_tokens(list(range(module.model.config.vocab_size)))
    texts = [" " if token == tokenizer.word_delimiter_token else token for token in tokens]
    model.metadata_props.add(key="tokens", value=json.dumps(texts))
    model.metadata_props.add(key="sample_rate", value=str(features.sampling_rate))
    onnx.save(model, options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
