#include "ort/rnn_inputs.h"

namespace onnxseq {
namespace {

class RnnKernel final : public Kernel {
 public:
  RnnKernel(Cell cell, const Node& node)
      : micro_(choose_microkernels()), options_(read_options(cell, node)),
        final_state_(node.integer("final_state", 0) != 0), save_(node.integer("save", 0) != 0) {
    for (const RnnInput input : {kW, kR, kB, kP}) {
      if (node.has_input(input) && !node.constant(input).present) return;
    }
    const RnnWeights weights = read_weights(options_, node.constant(kW), node.constant(kR),
                                            node.constant(kB), node.constant(kP));
    constant_weights_ = pack_weights(micro_, options_, weights);
  }

  void compute(Call& call) const override {
    const RnnWeights weights =
        read_weights(options_, call.input(kW), call.input(kR), call.input(kB), call.input(kP));
    const RnnBatch batch = read_batch(options_, weights, call.input(kX), call.input(kLengths),
                                      call.input(kInitialH), call.input(kInitialC));
    const Size directions = options_.directions();
    RnnResults results{};
    size_t index = 0;
    const auto next = [&](std::initializer_list<int64_t> shape) {
      return required_output(call, index++, shape, name_of(options_.cell));
    };
    results.y = next({batch.total, directions * weights.output});
    if (final_state_) {
      results.final_h = next({directions, batch.size, weights.output});
      if (options_.cell == Cell::kLstm) results.final_c = next({directions, batch.size, weights.hidden});
    }
    if (save_) {
      results.saved = next({directions, batch.total, options_.saved_blocks() * weights.hidden});
      results.previous = next({directions, batch.total, weights.output});
    }

    const RnnCall rnn{micro_, options_, weights, batch};
    if (constant_weights_.empty()) {
      rnn_forward(rnn, pack_weights(micro_, options_, weights), results, call);
    } else {
      rnn_forward(rnn, constant_weights_, results, call);
    }
  }

 private:
  const Microkernels& micro_;
  const RnnOptions options_;
  const bool final_state_, save_;
  std::vector<PackedDirection> constant_weights_;
};

}  // namespace

std::vector<Operator> rnn_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, optional{abi::kFloat, abi::kOptional};
  const Parameter lengths{abi::kInt64, abi::kRequired};
  std::vector<Operator> operators;
  for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kRnn}) {
    Operator op{"onnxseq.rnn", name_of(cell),
                {floats, lengths, floats, floats, optional, optional},
                {floats, optional, optional, optional},
                [cell](const Node& node) { return std::make_unique<RnnKernel>(cell, node); }};
    if (cell == Cell::kLstm) {
      op.inputs.insert(op.inputs.end(), 2, optional);
      op.outputs.push_back(optional);
    }
    operators.push_back(op);
    operators.push_back(rnn_gradient_operator(cell));
  }
  return operators;
}

}  // namespace onnxseq
