"""Generated networks of our layers, and batches for them."""

from hypothesis import strategies as st

from onnxseq import nn
from support import sequences

WIDTH = 4


STEP_LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.LayerNorm(4, eps=0.1),
    "gelu": nn.GELU,
    "lstm": lambda: nn.LSTM(4, 2, bidirectional=True),
    "lstm without bias": lambda: nn.LSTM(4, 4, bias=False),
    "projected lstm": lambda: nn.LSTM(4, 6, proj_size=4, reverse=True),
    "gru": lambda: nn.GRU(4, 2, bidirectional=True),
    "gru without bias": lambda: nn.GRU(4, 4, bias=False, linear_before_reset=False),
    "rnn": lambda: nn.RNN(4, 2, bidirectional=True),
    "relu rnn": lambda: nn.RNN(4, 4, nonlinearity="relu"),
    "conv": lambda: nn.Conv1d(4, 4, 3, padding="same"),
    "strided conv": lambda: nn.Conv1d(4, 4, 2, stride=2, padding=1),
    "softmax in time": lambda: nn.Softmax(0),
    "residual": lambda: nn.Sequential(nn.Branch(nn.Identity(), nn.GRU(4, 4)), nn.Add()),
    "join in time": lambda: nn.Sequential(nn.Branch(nn.Identity(), nn.Tanh()), nn.Join(0)),
    "replicate": lambda: nn.Sequential(nn.Replicate(3, 1), nn.Narrow(1, 1, -1), nn.Sum(1)),
}


ENDS = [nn.Identity, nn.Sum, nn.Mean, nn.Max, nn.Last]


bodies = st.builds(
    lambda names, end, seed: (
        nn.seed(seed),
        nn.Sequential(*(STEP_LAYERS[n]() for n in names), end()),
    )[1],
    st.lists(st.sampled_from(sorted(STEP_LAYERS)), min_size=1, max_size=3),
    st.sampled_from(ENDS),
    st.integers(0, 9),
)


batches = st.lists(st.integers(0, 12), max_size=9).map(lambda lengths: sequences(lengths, WIDTH))


EXAMPLE = (sequences([2, 1], WIDTH),)
