#include "kernels/rnn_weights.h"

namespace onnxseq {

std::vector<PackedDirection> pack_weights(const Microkernels& micro, const RnnOptions& options,
                                          const RnnWeights& weights) {
  const Size gates = options.gates(), hidden = weights.hidden, output = weights.output;
  const auto pack = [&](const GateWeights& from, Size first_gate, Size count,
                        Size depth) -> std::unique_ptr<Matrix> {
    const Size row = first_gate * hidden;
    if (!from.scales) {
      return std::make_unique<PackedMatrix>(micro, from.floats() + row * depth, count, hidden, depth);
    }
    return std::make_unique<Int8Matrix>(micro, from.bytes() + row * depth, from.scales + row, count,
                                        hidden, depth);
  };
  const bool gru = options.cell == Cell::kGru;
  std::vector<PackedDirection> packed(options.directions());
  for (Size d = 0; d < options.directions(); ++d) {
    PackedDirection& to = packed[d];
    to.input = pack(weights.w, d * gates, gates, weights.input);
    to.recurrent = pack(weights.r, d * gates, gru ? 2 : gates, output);
    if (gru) to.candidate = pack(weights.r, d * gates + 2, 1, output);
    if (weights.p) to.projection = {micro, weights.p + d * output * hidden, 1, output, hidden};
    for (Size gate = 0; weights.b && gate < gates; ++gate) {
      const float* input_bias = weights.b + (2 * d * gates + gate) * hidden;
      const float* recurrent_bias = input_bias + gates * hidden;
      to.input->add_bias(gate, input_bias);
      if (gru && gate == 2) {
        to.candidate->add_bias(0, recurrent_bias);
      } else {
        to.input->add_bias(gate, recurrent_bias);
      }
    }
  }
  return packed;
}

}  // namespace onnxseq
