#include "ort/rnn_inputs.h"

#include <algorithm>

namespace onnxseq {

const char* name_of(Cell cell) {
  return cell == Cell::kLstm ? "LSTM" : cell == Cell::kGru ? "GRU" : "RNN";
}

RnnOptions read_options(Cell cell, const Node& node) {
  const std::string direction = node.text("direction", "forward");
  const std::string activation = node.text("activation", "tanh");
  if (direction != "forward" && direction != "reverse" && direction != "bidirectional") {
    throw BadInput(name_of(cell), "direction forward, reverse or bidirectional");
  }
  if (activation != "tanh" && activation != "relu") {
    throw BadInput(name_of(cell), "activation tanh or relu");
  }
  return {cell,
          direction == "forward"   ? Direction::kForward
          : direction == "reverse" ? Direction::kReverse
                                   : Direction::kBoth,
          node.integer("linear_before_reset", 0) != 0, activation == "relu"};
}

RnnWeights read_weights(const RnnOptions& options, const Tensor& w, const Tensor& r,
                        const Tensor& b, const Tensor& p) {
  const auto require = [&](bool holds, const char* expected) {
    if (!holds) throw BadInput(name_of(options.cell), expected);
  };
  const Size directions = options.directions();
  // No size may be zero: an empty tensor could claim any other size without holding the data.
  require(w.is(abi::kFloat, 3) && w.shape[0] == directions && w.shape[1] > 0 && w.shape[2] > 0 &&
              w.shape[1] % options.gates() == 0,
          "W of shape [directions, gates * hidden, input]");
  const Size rows = w.shape[1], hidden = rows / options.gates();
  const Size output = p.present ? p.shape[1] : hidden;
  require(!p.present || (output > 0 && p.is_floats({directions, output, hidden})),
          "P of shape [directions, output, hidden]");
  require(r.is_floats({directions, rows, output}), "R of shape [directions, gates * hidden, output]");
  require(!b.present || b.is_floats({directions, 2 * rows}),
          "B of shape [directions, 2 * gates * hidden]");
  return {w.shape[2], hidden, output, w.floats(), r.floats(), b.floats(), p.floats()};
}

RnnBatch read_batch(const RnnOptions& options, const RnnWeights& weights, const Tensor& x,
                    const Tensor& lengths, const Tensor& initial_h, const Tensor& initial_c) {
  const char* name = name_of(options.cell);
  if (!x.is_floats({x.shape[0], weights.input})) {
    throw BadInput(name, "steps of " + std::to_string(weights.input) + " features");
  }
  const Size total = x.shape[0], batch = lengths.shape[0], directions = options.directions();
  check_lengths(name, lengths, total);
  if (initial_h.present && !initial_h.is_floats({directions, batch, weights.output})) {
    throw BadInput(name, "initial_h of shape [directions, batch, output]");
  }
  if (initial_c.present && !initial_c.is_floats({directions, batch, weights.hidden})) {
    throw BadInput(name, "initial_c of shape [directions, batch, hidden]");
  }
  return {total, batch, x.floats(), lengths.integers(), initial_h.floats(), initial_c.floats()};
}

void check_lengths(const char* name, const Tensor& lengths, Size total) {
  if (!lengths.is(abi::kInt64, 1)) throw BadInput(name, "int64 lengths of rank 1");
  Size left = total;
  for (Size i = 0; i < lengths.shape[0]; ++i) {
    const int64_t length = lengths.integers()[i];
    if (length < 0) throw BadInput(name, "lengths that are not negative");
    if (left >= 0) left -= length;
  }
  if (left != 0) throw BadInput(name, "lengths that add up to the number of steps");
}

float* required_output(Call& call, size_t index, std::initializer_list<int64_t> shape,
                       const char* name) {
  float* data = call.output<float>(index, shape);
  if (!data && std::find(shape.begin(), shape.end(), 0) == shape.end()) {
    throw BadInput(name, "a node with all the outputs that its attributes call for");
  }
  return data;
}

}  // namespace onnxseq
