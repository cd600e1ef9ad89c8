#include <cmath>

#include "kernels/attention/attention.h"
#include "ort/boundary.h"

namespace onnxseq {
namespace {

enum AttentionInput { kQ, kK, kV, kLengths, kBias, kPositions };

void expect(bool holds, const char* expected) {
  if (!holds) throw BadInput("Attention", expected);
}

void check_lengths(const Tensor& lengths, Size total) {
  expect(lengths.is(abi::kInt64, 1), "int64 lengths of rank 1");
  for (Size i = 0; i < lengths.shape[0]; ++i) {
    expect(lengths.integers()[i] >= 0, "lengths that are not negative");
    if (total >= 0) total -= lengths.integers()[i];
  }
  expect(total == 0, "lengths that add up to the number of steps");
}

AttentionBias read_bias(const Tensor& bias, const Tensor& positions, Size batch, Size heads,
                        Size total) {
  expect(bias.present == positions.present, "bias and positions together, or neither");
  if (!bias.present) return {};
  const int64_t* shape = bias.shape;
  const Size steps = shape[3];
  const auto fits = [&](int axis, Size whole) { return shape[axis] == 1 || shape[axis] == whole; };
  expect(bias.is(abi::kFloat, 4) && fits(0, batch) && fits(1, heads) && fits(2, steps),
         "bias of shape [batch or 1, heads or 1, steps or 1, steps]");
  const char* within = "one position per step, within the bias";
  expect(positions.is(abi::kInt64, 1) && positions.shape[0] == total, within);
  for (Size i = 0; i < total; ++i) {
    expect(positions.integers()[i] >= 0 && positions.integers()[i] < steps, within);
  }
  return {bias.floats(), positions.integers(), shape[0] == 1 ? 0 : shape[1] * shape[2] * steps,
          shape[1] == 1 ? 0 : shape[2] * steps, shape[2] == 1 ? 0 : steps};
}

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const Node& node)
      : micro_(choose_microkernels()), heads_(node.integer("heads", 0)) {
    expect(heads_ > 0, "at least one head");
  }

  void compute(Call& call) const override {
    const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV);
    const Tensor lengths = call.input(kLengths);
    const Size total = q.shape[0], width = q.shape[1], batch = lengths.shape[0];
    expect(q.is(abi::kFloat, 2) && k.is_floats({total, width}) && v.is_floats({total, width}) &&
               width > 0 && width % heads_ == 0,
           "q, k and v of one shape, [total steps, heads * head size]");
    check_lengths(lengths, total);
    const AttentionBias bias =
        read_bias(call.input(kBias), call.input(kPositions), batch, heads_, total);
    float* y = call.output<float>(0, {total, width});
    expect(y || total == 0, "an output y");
    const Size head_size = width / heads_;
    attend(micro_,
           {batch, heads_, head_size, 1 / std::sqrt(static_cast<float>(head_size)),
            lengths.integers(), q.floats(), k.floats(), v.floats(), bias, y},
           call);
  }

 private:
  const Microkernels& micro_;
  const Size heads_;
};

}  // namespace

std::vector<Operator> attention_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, lengths{abi::kInt64, abi::kRequired};
  return {{"onnxseq.attention",
           "Attention",
           {floats, floats, floats, lengths, {abi::kFloat, abi::kOptional},
            {abi::kInt64, abi::kOptional}},
           {floats},
           [](const Node& node) { return std::make_unique<AttentionKernel>(node); }}};
}

}  // namespace onnxseq
