#include "ort/rnn_inputs.h"

namespace onnxseq {
namespace {

// Positions of the inputs. Only an LSTM has the last two. An int8 node has W_scale and R_scale after
// R, which moves the rest.
enum Input : size_t { kX, kLengths, kW, kR, kB, kInitialH, kInitialC, kP };
constexpr size_t kWScale = kR + 1, kRScale = kR + 2;

class RnnKernel final : public Kernel {
 public:
  RnnKernel(Cell cell, bool int8, const Node& node)
      : micro_(choose_microkernels()),
        options_(read_options(cell, node, int8)),
        shift_(int8 ? 2 : 0),
        final_state_(node.integer("final_state", 0) != 0),
        save_(!int8 && node.integer("save", 0) != 0) {
    bool constant = true;
    const WeightTensors tensors = weight_tensors([&](size_t index) {
      const Tensor tensor = node.constant(index);
      constant = constant && tensor.present == node.has_input(index);
      return tensor;
    });
    if (!constant) return;
    constant_weights_ = read_weights(options_, tensors);
    packed_ = pack_weights(micro_, options_, constant_weights_);
  }

  void compute(Call& call) const override {
    const auto input = [&](size_t index) { return call.input(index); };
    const RnnWeights weights =
        packed_.empty() ? read_weights(options_, weight_tensors(input)) : constant_weights_;
    const RnnBatch batch = read_batch(options_, weights, input(kX), input(kLengths),
                                      input(kInitialH + shift_), input(kInitialC + shift_));
    const Size directions = options_.directions();
    RnnResults results{};
    size_t index = 0;
    const auto next = [&](std::initializer_list<int64_t> shape) {
      return required_output(call, index++, shape, name_of(options_.cell, options_.int8));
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
    if (packed_.empty()) {
      rnn_forward(rnn, pack_weights(micro_, options_, weights), results, call);
    } else {
      rnn_forward(rnn, packed_, results, call);
    }
  }

 private:
  template <typename Read>
  WeightTensors weight_tensors(const Read& read) const {
    const auto scale = [&](size_t index) { return options_.int8 ? read(index) : Tensor{}; };
    return {read(kW), read(kR), scale(kWScale), scale(kRScale), read(kB + shift_), read(kP + shift_)};
  }

  const Microkernels& micro_;
  const RnnOptions options_;
  const size_t shift_;
  const bool final_state_, save_;
  RnnWeights constant_weights_{};  // A run reads only its sizes, and which parts it has.
  std::vector<PackedDirection> packed_;
};

Operator rnn_operator(Cell cell, bool int8) {
  const Parameter floats{abi::kFloat, abi::kRequired}, optional{abi::kFloat, abi::kOptional};
  const Parameter weights{int8 ? abi::kInt8 : abi::kFloat, abi::kRequired};
  const bool lstm = cell == Cell::kLstm;
  Operator op{"onnxseq.rnn", name_of(cell, int8),
              {floats, {abi::kInt64, abi::kRequired}, weights, weights},
              {floats},
              [=](const Node& node) { return std::make_unique<RnnKernel>(cell, int8, node); }};
  op.inputs.insert(op.inputs.end(), int8 ? 2 : 0, floats);
  op.inputs.insert(op.inputs.end(), lstm ? 4 : 2, optional);
  op.outputs.insert(op.outputs.end(), (lstm ? 2 : 1) + (int8 ? 0 : 2), optional);
  return op;
}

}  // namespace

std::vector<Operator> rnn_operators() {
  std::vector<Operator> operators;
  for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kRnn}) {
    operators.push_back(rnn_operator(cell, false));
    operators.push_back(rnn_gradient_operator(cell));
    if (cell != Cell::kRnn) operators.push_back(rnn_operator(cell, true));
  }
  return operators;
}

}  // namespace onnxseq
