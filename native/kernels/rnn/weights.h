// The description of a recurrent layer, and its weights repacked for the forward pass.
#pragma once

#include <vector>

#include "kernels/rnn/state_matrix.h"

namespace onnxseq {

enum class Cell { kLstm, kGru, kRnn };
enum class Direction { kForward, kReverse, kBoth };

struct RnnOptions {
  Cell cell;
  Direction direction;
  bool reset_after;  // GRU: ONNX's linear_before_reset
  bool relu;         // RNN
  bool int8;         // LSTM and GRU

  Size gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
  Size saved_blocks() const { return gates() + (cell != Cell::kRnn); }
  Size directions() const { return direction == Direction::kBoth ? 2 : 1; }
  bool is_reverse(Size index) const { return direction == Direction::kReverse || index == 1; }
};

// W or R: floats, or int8 with a scale for each row.
struct GateWeights {
  const void* data;
  const float* scales;  // null for floats
};

// Weights as ONNX lays them out. `b` and `p` may be null.
struct RnnWeights {
  Size input, hidden;
  Size output;     // the size of the state that is fed back: `hidden` unless projected
  GateWeights w;   // [directions, gates * hidden, input]
  GateWeights r;   // [directions, gates * hidden, output]
  const float* b;  // [directions, 2 * gates * hidden]
  const float* p;  // [directions, output, hidden]
};

// A step's gates lie in ONNX's order. Before them, a GRU has its candidate's recurrent term.
struct PackedDirection {
  std::unique_ptr<Matrix> input;  // holds every bias that is simply added
  // For a GRU, the recurrent term and then z and r, or if it resets first, z and r only.
  std::unique_ptr<Matrix> recurrent;
  const StateMatrix* in_halves = nullptr;  // `recurrent`, if it is one
  std::unique_ptr<Matrix> candidate;       // of a GRU that resets first
  FloatMatrix projection;                 // of a projected LSTM
};

std::vector<PackedDirection> pack_weights(const Microkernels& micro, const RnnOptions& options,
                                          const RnnWeights& weights);

}  // namespace onnxseq
