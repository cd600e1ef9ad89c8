#include "ort/rnn_inputs.h"

namespace onnxseq {
namespace {

class RnnKernel final : public Kernel {
 public:
  RnnKernel(Cell cell, const Node& node)
      : micro_(choose_microkernels()), options_(read_options(cell, node)) {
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
    const RnnResults results{call.output<float>(0, {batch.total, directions * weights.output}),
                             call.output<float>(1, {directions, batch.size, weights.output}),
                             call.output<float>(2, {directions, batch.size, weights.hidden})};
    if (batch.total > 0 && !results.y) throw BadInput(name_of(options_.cell), "an output y");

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
                {floats, optional},
                [cell](const Node& node) { return std::make_unique<RnnKernel>(cell, node); }};
    if (cell == Cell::kLstm) {
      op.inputs.insert(op.inputs.end(), 2, optional);
      op.outputs.push_back(optional);
    }
    operators.push_back(op);
  }
  return operators;
}

}  // namespace onnxseq
