#include <algorithm>

#include "kernels/plan/plan.h"
#include "ort/boundary.h"

namespace onnxseq {
namespace {

constexpr int64_t kMaxLength = INT32_MAX;  // Far from where sums of lengths could overflow.

class PlanKernel final : public Kernel {
 public:
  explicit PlanKernel(const Node& node) : gap_(node.integer("gap", 1)) {
    if (gap_ < 0 || gap_ > kMaxLength) throw BadInput("Plan", "a gap from 0 to 2147483647");
  }

  void compute(Call& call) const override {
    const Tensor lengths = call.input(0);
    if (!lengths.is(abi::kInt64, 1)) throw BadInput("Plan", "int64 lengths of rank 1");
    const int64_t batch = lengths.shape[0], *first = lengths.integers();
    if (std::any_of(first, first + batch, [](int64_t n) { return n < 0 || n > kMaxLength; })) {
      throw BadInput("Plan", "lengths that are not negative, and at most 2147483647");
    }
    int64_t* rows = call.output<int64_t>(0, {batch});
    int64_t* offsets = call.output<int64_t>(1, {batch});
    if (batch > 0 && !(rows && offsets)) throw BadInput("Plan", "a node with two outputs");
    plan_rows(first, batch, gap_, rows, offsets);
  }

 private:
  int64_t gap_;
};

}  // namespace

std::vector<Operator> plan_operators() {
  const Parameter integers{abi::kInt64, abi::kRequired};
  return {{"onnxseq.variable_length", "Plan", {integers}, {integers, integers},
           [](const Node& node) { return std::make_unique<PlanKernel>(node); }}};
}

}  // namespace onnxseq
