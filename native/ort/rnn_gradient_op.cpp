#include "kernels/rnn/backward.h"
#include "ort/rnn_inputs.h"

namespace onnxseq {
namespace {

const char* gradient_name(Cell cell) {
  return cell == Cell::kLstm ? "LSTMGrad" : cell == Cell::kGru ? "GRUGrad" : "RNNGrad";
}

class GradientKernel final : public Kernel {
 public:
  GradientKernel(Cell cell, const Node& node)
      : micro_(choose_microkernels()), options_(read_options(cell, node)) {}

  void compute(Call& call) const override {
    const char* name = gradient_name(options_.cell);
    const Tensor saved = call.input(0), previous = call.input(1), lengths = call.input(2),
                 r = call.input(3), dy = call.input(4), d_final_h = call.input(5),
                 d_final_c = call.input(6), p = call.input(7);
    const auto require = [&](bool holds) {
      if (!holds) throw BadInput(name, "inputs shaped as the forward operator takes and gives them");
    };
    const Size directions = options_.directions(), rows = r.shape[1], output = r.shape[2];
    require(r.is_floats({directions, rows, output}) && rows > 0 && output > 0 &&
            rows % options_.gates() == 0);
    const Size hidden = rows / options_.gates(), total = dy.shape[0], batch = lengths.shape[0];
    require(p.present ? p.is_floats({directions, output, hidden}) : output == hidden);
    require(dy.is_floats({total, directions * output}));
    require(saved.is_floats({directions, total, options_.saved_blocks() * hidden}));
    require(previous.is_floats({directions, total, output}));
    check_lengths(name, lengths, total);
    require(!d_final_h.present || d_final_h.is_floats({directions, batch, output}));
    require(!d_final_c.present || d_final_c.is_floats({directions, batch, hidden}));

    const bool lstm = options_.cell == Cell::kLstm;
    const RnnBackward backward{
        total, batch, hidden, output, lengths.integers(),
        saved.floats(), previous.floats(), r.floats(), dy.floats(),
        d_final_h.floats(), d_final_c.floats(), p.floats(),
        required_output(call, 0, {directions, total, rows}, name),
        required_output(call, 1, {directions, batch, output}, name),
        lstm ? required_output(call, 2, {directions, batch, hidden}, name) : nullptr,
        p.present ? required_output(call, 3, {directions, total, output}, name) : nullptr};
    rnn_backward(micro_, options_, backward, call);
  }

 private:
  const Microkernels& micro_;
  const RnnOptions options_;
};

}  // namespace

Operator rnn_gradient_operator(Cell cell) {
  const Parameter floats{abi::kFloat, abi::kRequired}, optional{abi::kFloat, abi::kOptional};
  Operator op{"onnxseq.rnn", gradient_name(cell),
              {floats, floats, {abi::kInt64, abi::kRequired}, floats, floats, optional},
              {floats, floats},
              [cell](const Node& node) { return std::make_unique<GradientKernel>(cell, node); }};
  if (cell == Cell::kLstm) {
    op.inputs.insert(op.inputs.end(), 2, optional);
    op.outputs.insert(op.outputs.end(), {floats, optional});
  }
  return op;
}

}  // namespace onnxseq
