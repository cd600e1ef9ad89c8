#include <cmath>

#include "kernels/attention/attention.h"
#include "ort/boundary.h"

namespace onnxseq {
namespace {

// AttentionAt has its steps after the lengths, which moves the rest.
enum AttentionInput { kQ, kK, kV, kLengths, kBias, kPositions, kSteps = kBias };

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

void check_steps(const Tensor& steps, Size queries, Size total) {
  const char* within = "one step per query, within the batch";
  expect(steps.is(abi::kInt64, 1) && steps.shape[0] == queries, within);
  for (Size i = 0; i < queries; ++i) expect(steps.integers()[i] >= -total && steps.integers()[i] < total, within);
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
  AttentionKernel(const Node& node, bool has_steps)
      : micro_(choose_microkernels()), heads_(node.integer("heads", 0)), has_steps_(has_steps) {
    expect(heads_ > 0, "at least one head");
  }

  void compute(Call& call) const override {
    const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV);
    const Tensor lengths = call.input(kLengths);
    const Tensor steps = has_steps_ ? call.input(kSteps) : Tensor{};
    const Size total = k.shape[0], width = k.shape[1], batch = lengths.shape[0];
    const Size queries = has_steps_ ? q.shape[0] : total;
    expect(q.is_floats({queries, width}) && k.is(abi::kFloat, 2) && v.is_floats({total, width}) &&
               width > 0 && width % heads_ == 0,
           has_steps_ ? "k and v of one shape, [total steps, heads * head size], and q as wide"
                      : "q, k and v of one shape, [total steps, heads * head size]");
    check_lengths(lengths, total);
    if (has_steps_) check_steps(steps, queries, total);
    const AttentionBias bias = read_bias(call.input(kBias + has_steps_),
                                         call.input(kPositions + has_steps_), batch, heads_, total);
    float* y = call.output<float>(0, {queries, width});
    expect(y || queries == 0, "an output y");
    const Size head_size = width / heads_;
    attend(micro_,
           {batch, heads_, head_size, 1 / std::sqrt(static_cast<float>(head_size)),
            lengths.integers(), steps.integers(), queries, q.floats(), k.floats(), v.floats(), bias, y},
           call);
  }

 private:
  const Microkernels& micro_;
  const Size heads_;
  const bool has_steps_;
};

}  // namespace

std::vector<Operator> attention_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, integers{abi::kInt64, abi::kRequired};
  const auto define = [&](const char* name, bool has_steps) {
    Operator op{"onnxseq.attention", name, {floats, floats, floats, integers}, {floats},
                [=](const Node& node) { return std::make_unique<AttentionKernel>(node, has_steps); }};
    op.inputs.insert(op.inputs.end(), has_steps, integers);
    op.inputs.insert(op.inputs.end(), {{abi::kFloat, abi::kOptional}, {abi::kInt64, abi::kOptional}});
    return op;
  };
  return {define("Attention", false), define("AttentionAt", true)};
}

}  // namespace onnxseq
