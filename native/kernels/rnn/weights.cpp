#include "kernels/rnn/weights.h"

#include "kernels/gemm/int8_matrix.h"

namespace onnxseq {
namespace {

// Which of the gates of W or R go into one matrix, counted over both directions.
struct Gates {
  Size start, count, first = 0;
};

template <typename T>
SourceRows<T> rows_of(const GateWeights& from, Gates gates, Size hidden, Size depth) {
  const T* data = static_cast<const T*>(from.data) + gates.start * hidden * depth;
  return {data, gates.count, hidden, depth, gates.first};
}

std::unique_ptr<Matrix> pack(const Microkernels& micro, const GateWeights& from, Gates gates,
                             Size hidden, Size depth) {
  if (!from.scales) {
    return std::make_unique<FloatMatrix>(micro, rows_of<float>(from, gates, hidden, depth));
  }
  return std::make_unique<Int8Matrix>(micro, rows_of<int8_t>(from, gates, hidden, depth),
                                      from.scales + gates.start * hidden);
}

PackedDirection pack_direction(const Microkernels& micro, const RnnOptions& options,
                               const RnnWeights& weights, Size direction) {
  const Size gates = options.gates(), hidden = weights.hidden, output = weights.output;
  const Size start = direction * gates;
  const bool gru = options.cell == Cell::kGru, resets_first = gru && !options.reset_after;
  PackedDirection to;
  to.input = pack(micro, weights.w, {start, gates}, hidden, weights.input);

  const Gates recurrent = resets_first ? Gates{start, 2} : Gates{start, gates, gru ? 2 : 0};
  if (options.int8 || resets_first || weights.p || !StateMatrix::suits(hidden, micro.lanes)) {
    to.recurrent = pack(micro, weights.r, recurrent, hidden, output);
  } else {
    auto matrix =
        std::make_unique<StateMatrix>(micro, rows_of<float>(weights.r, recurrent, hidden, output));
    to.in_halves = matrix.get();
    to.recurrent = std::move(matrix);
  }
  if (resets_first) to.candidate = pack(micro, weights.r, {start + 2, 1}, hidden, output);
  if (weights.p) {
    to.projection = {micro, {weights.p + direction * output * hidden, 1, output, hidden}};
  }

  for (Size gate = 0; weights.b && gate < gates; ++gate) {
    const float* input_bias = weights.b + (2 * start + gate) * hidden;
    const float* recurrent_bias = input_bias + gates * hidden;
    to.input->add_bias(gate, input_bias);
    if (gru && gate == 2) {
      (resets_first ? to.candidate : to.recurrent)->add_bias(0, recurrent_bias);
    } else {
      to.input->add_bias(gate, recurrent_bias);
    }
  }
  return to;
}

}  // namespace

std::vector<PackedDirection> pack_weights(const Microkernels& micro, const RnnOptions& options,
                                          const RnnWeights& weights) {
  std::vector<PackedDirection> packed;
  for (Size direction = 0; direction < options.directions(); ++direction) {
    packed.push_back(pack_direction(micro, options, weights, direction));
  }
  return packed;
}

}  // namespace onnxseq
