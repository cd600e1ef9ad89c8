#include "kernels/rnn_weights.h"

namespace onnxseq {

std::vector<PackedDirection> pack_weights(const Microkernels& micro, const RnnOptions& options,
                                          const RnnWeights& weights) {
  const Size gates = options.gates(), hidden = weights.hidden, output = weights.output;
  const bool gru = options.cell == Cell::kGru;
  std::vector<PackedDirection> packed(options.directions());
  for (Size d = 0; d < options.directions(); ++d) {
    PackedDirection& to = packed[d];
    const float* r = weights.r + d * gates * hidden * output;
    to.input = {micro, weights.w + d * gates * hidden * weights.input, gates, hidden, weights.input};
    to.recurrent = {micro, r, gru ? 2 : gates, hidden, output};
    if (gru) to.candidate = {micro, r + 2 * hidden * output, 1, hidden, output};
    if (weights.p) to.projection = {micro, weights.p + d * output * hidden, 1, output, hidden};
    for (Size gate = 0; weights.b && gate < gates; ++gate) {
      const float* input_bias = weights.b + (2 * d * gates + gate) * hidden;
      const float* recurrent_bias = input_bias + gates * hidden;
      to.input.add_bias(gate, input_bias);
      if (gru && gate == 2) {
        to.candidate.add_bias(0, recurrent_bias);
      } else {
        to.input.add_bias(gate, recurrent_bias);
      }
    }
  }
  return packed;
}

}  // namespace onnxseq
