"""Sequence models as tutorials and papers write them, each with a maker of inputs."""

import logging

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn as rnn_utils
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

WORDS = 50
# pytest would attach a handler to this logger, and PyTorch then describes every traced tensor.
logging.getLogger("torch.__trace").propagate = True


def ids(lengths):
    rows = [torch.randint(1, WORDS, (n,)) for n in lengths]
    return rnn_utils.pad_sequence(rows, batch_first=True)


def ids_and_lengths(lengths):
    return ids(lengths), torch.tensor(lengths)


class Net(nn.Module):
    """A few layers, around any function as its `forward`."""

    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 6)
        self.gru = nn.GRU(6, 4, batch_first=True)
        self.cell = nn.GRUCell(6, 4)
        self.conv = nn.Conv1d(4, 3, 3, padding=1)
        self.forward = forward.__get__(self)

    def encode(self, x, lengths):
        packed = pack_padded_sequence(self.embed(x), lengths, True, enforce_sorted=False)
        return pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]


class Tagger(nn.Module):
    inputs = staticmethod(ids_and_lengths)

    def __init__(self, words=WORDS, size=8, tags=5, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(words, size, padding_idx=0)
        self.lstm = nn.LSTM(size, size, layers, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.5)
        self.scores = nn.Linear(2 * size, tags)

    def forward(self, words, lengths):
        x = self.dropout(self.embedding(words))
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.scores(output)


class SortingClassifier(nn.Module):
    """Time first, zeros for a state, and a sort by hand."""

    @staticmethod
    def inputs(lengths):
        return ids(lengths).T, torch.tensor(lengths)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.lstm = nn.LSTM(6, 7, num_layers=2, dropout=0.3, bidirectional=True)
        self.fc = nn.Linear(14, 3)

    def forward(self, text, text_lengths):
        lengths, order = text_lengths.sort(0, descending=True)
        _, unsort = order.sort(0)
        packed = pack_padded_sequence(self.embedding(text[:, order]), lengths.tolist())
        zeros = torch.zeros(4, len(lengths), 7)
        self.lstm.flatten_parameters()
        _, (hidden, _) = self.lstm(packed, (zeros, zeros))
        return F.log_softmax(self.fc(torch.cat((hidden[-2], hidden[-1]), dim=1))[unsort], dim=1)


class AttentionPooling(nn.Module):
    @staticmethod
    def inputs(lengths):
        return (ids(lengths),)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.gru = nn.GRU(6, 5, batch_first=True, bidirectional=True)
        self.attention = nn.Linear(10, 1)
        self.fc = nn.Linear(10, 2)

    def forward(self, tokens):
        mask = tokens != 0
        lengths = mask.sum(1).cpu().numpy()
        packed = pack_padded_sequence(self.embedding(tokens), lengths, True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        scores = self.attention(states.tanh()).squeeze(-1).masked_fill(~mask, float("-inf"))
        weights = scores.softmax(dim=1)
        pooled = torch.bmm(weights.unsqueeze(1), states).squeeze(1)
        return {"logits": self.fc(pooled), "attention": weights}


class Hierarchical(nn.Module):
    """Packs the documents, then the sentences in their `.data`, and rebuilds by hand."""

    @staticmethod
    def inputs(lengths):
        counts = torch.tensor(lengths)
        words = torch.randint(1, 5, (len(lengths), max(lengths)))
        words *= torch.arange(max(lengths)) < counts[:, None]
        return torch.randint(1, WORDS, (*words.shape, int(words.max()))), counts, words

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.word_rnn = nn.GRU(6, 4, bidirectional=True, batch_first=True)
        self.context = nn.Linear(8, 1, bias=False)
        self.sentence_rnn = nn.GRU(8, 5, bidirectional=True, batch_first=True)
        self.fc = nn.Linear(10, 3)

    def forward(self, documents, sentences_per_document, words_per_sentence):
        def pack(x, lengths):
            return pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)

        sentences = pack(documents, sentences_per_document)
        counts = pack(words_per_sentence, sentences_per_document)
        words, _ = self.word_rnn(pack(self.embedding(sentences.data), counts.data))
        scores = self.context(words.data).squeeze(1)
        scores = torch.exp(scores - scores.max())
        scores, _ = pad_packed_sequence(PackedSequence(scores, *words[1:]), batch_first=True)
        weights = scores / torch.sum(scores, dim=1, keepdim=True)
        vectors = (pad_packed_sequence(words, batch_first=True)[0] * weights.unsqueeze(2)).sum(1)
        _, hidden = self.sentence_rnn(
            PackedSequence(
                data=vectors,
                batch_sizes=sentences.batch_sizes,
                sorted_indices=sentences.sorted_indices,
                unsorted_indices=sentences.unsorted_indices,
            )
        )
        return self.fc(hidden.transpose(0, 1).reshape(documents.size(0), -1))


class SpeechEncoder(nn.Module):
    @staticmethod
    def inputs(lengths):
        return torch.randn(len(lengths), 1, 8, 3 * max(lengths)), 3 * torch.tensor(lengths)

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(
            nn.Conv2d(1, 3, 3, stride=2, padding=1), nn.BatchNorm2d(3), nn.Hardtanh(0, 20, True)
        )
        self.lstm = nn.LSTM(12, 6, bidirectional=True)
        self.fc = nn.Linear(6, 9)

    def forward(self, spectrogram, lengths):
        lengths = ((lengths.cpu().int() - 1) // 2 + 1).int()
        x = self.conv(spectrogram)
        sizes = x.size()
        x = x.view(sizes[0], sizes[1] * sizes[2], sizes[3]).permute(2, 0, 1).contiguous()
        x, _ = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        x, _ = nn.utils.rnn.pad_packed_sequence(x)
        x = x.view(x.size(0), x.size(1), 2, -1).sum(2)
        return self.fc(x).transpose(0, 1).log_softmax(-1), lengths


class Projected(nn.Module):
    @staticmethod
    def inputs(lengths):
        state = torch.randn(2, len(lengths), 3), torch.randn(2, len(lengths), 7)
        return torch.randn(len(lengths), max(lengths), 4), torch.tensor(lengths), state

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 7, num_layers=2, proj_size=3, batch_first=True)

    def forward(self, x, lengths, state):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, state = self.lstm(packed, state)
        return pad_packed_sequence(y, True, padding_value=-1.0, total_length=x.size(1))[0], state


class SentencePair(nn.Module):
    @staticmethod
    def inputs(lengths):
        return *ids_and_lengths(lengths), *ids_and_lengths([n % 4 + 2 for n in lengths])

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.encoder = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.classifier = nn.Sequential(nn.Linear(40, 8), nn.Tanh(), nn.Linear(8, 3))

    def encode(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths, True, False)
        states, _ = pad_packed_sequence(self.encoder(packed)[0], True, padding_value=-1e9)
        return states.max(dim=1)[0]

    def forward(self, premise, premise_lengths, hypothesis, hypothesis_lengths):
        u, v = self.encode(premise, premise_lengths), self.encode(hypothesis, hypothesis_lengths)
        return self.classifier(torch.cat([u, v, (u - v).abs(), u * v], 1))


class ListTagger(nn.Module):
    @staticmethod
    def inputs(lengths):
        return ([torch.randint(1, WORDS, (n,)) for n in lengths],)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.rnn = nn.RNN(6, 5, bidirectional=True)
        self.scores = nn.Linear(10, 4)

    def forward(self, sentences):
        packed = rnn_utils.pack_sequence([self.embedding(s) for s in sentences], False)
        output, _ = self.rnn(packed)
        return rnn_utils.unpack_sequence(output._replace(data=self.scores(output.data)))


class Unpacked(nn.Module):
    @staticmethod
    def inputs(lengths):
        return (torch.randn(max(lengths), len(lengths), 4),)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)
        self.gru = nn.GRU(6, 3, bias=False)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class MaskedEncoder(nn.Module):
    @staticmethod
    def inputs(lengths):
        words = ids(lengths)
        return words, (words != 0).long()

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.positions = nn.Embedding(300, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids) + self.positions(torch.arange(input_ids.size(1)))
        x = self.encoder(x, src_key_padding_mask=attention_mask == 0)
        mask = attention_mask.unsqueeze(-1).float()
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


class WithLoop(nn.Module):
    inputs = staticmethod(AttentionPooling.inputs)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.cell = nn.GRUCell(6, 4)

    def forward(self, words):
        h = torch.zeros(words.size(0), 4)
        for t in range(words.size(1)):
            h = self.cell(self.embedding(words[:, t]), h)
        return h


MODELS = {
    "Tagger": Tagger,
    "Classifier on `h_n`, sorted by hand": SortingClassifier,
    "Attention pooling under a mask": AttentionPooling,
    "Hierarchical document model": Hierarchical,
    "Convolution and BiLSTM for speech": SpeechEncoder,
    "Projected LSTM with a state": Projected,
    "Sentence pair, shared encoder": SentencePair,
    "List in, list out": ListTagger,
    "LSTM and GRU, not packed": Unpacked,
    "Transformer encoder with a mask": MaskedEncoder,
}
