#include "kernels/dropout/dropout.h"
#include "ort/boundary.h"

namespace onnxseq {
namespace {

class DropoutKernel final : public Kernel {
 public:
  explicit DropoutKernel(const Node&) {}

  void compute(Call& call) const override {
    const Tensor x = call.input(0), seed = call.input(1), ratio = call.input(2);
    if (!(x.is_shaped_like(x) && seed.is(abi::kInt64, 0) && ratio.is_floats({}))) {
      throw BadInput("Dropout", "x of rank 8 at most, and a seed and a ratio of rank 0");
    }
    if (!(*ratio.floats() >= 0 && *ratio.floats() <= 1)) throw BadInput("Dropout", "a ratio from 0 to 1");
    float* const y = call.output_like(0, x);
    if (y) drop(draws_for(*seed.integers(), *ratio.floats()), x.floats(), x.elements(), y, call);
  }
};

}  // namespace

std::vector<Operator> dropout_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, integers{abi::kInt64, abi::kRequired};
  return {{"onnxseq.dropout", "SeededDropout", {floats, integers, floats}, {floats}, create<DropoutKernel>}};
}

}  // namespace onnxseq
