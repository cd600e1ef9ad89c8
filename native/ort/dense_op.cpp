// The domain onnxseq.dense. onnxseq/ops/dense says what each operator computes.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/dense/backward.h"
#include "kernels/dense/dense.h"
#include "ort/dense_weights.h"

namespace onnxseq {
namespace {

constexpr size_t kNowhere = SIZE_MAX, kMaxProducts = 3;
constexpr const char* kRows = "x of rank 1 to 8, whose last axis has one entry per input";
constexpr const char* kOutputs = "an output for each result";

// The positions of a product's inputs.
struct ProductInputs {
  size_t weights = kNowhere, bias = kNowhere, scale = kNowhere, signs = kNowhere;
};

enum class Form { kDense, kFeedForward, kProjections };

struct Signature {
  const char* name;
  Form form;
  size_t required, count;                            // inputs
  std::array<ProductInputs, kMaxProducts> products;  // of a feed-forward block: up, down and gate

  bool is_int8() const { return products[0].scale != kNowhere; }
  // The norm's scale and bias follow it.
  size_t residual() const { return form == Form::kProjections ? kNowhere : count - 3; }
};

constexpr Signature kSignatures[] = {
    {"Dense", Form::kDense, 2, 6, {{{1, 2}}}},
    {"FeedForward", Form::kFeedForward, 3, 10, {{{1, 3}, {2, 4}, {5, 6}}}},
    {"Projections", Form::kProjections, 3, 7, {{{1, 3}, {2, 4}, {5, 6}}}},
    {"DenseInt8", Form::kDense, 4, 8, {{{2, 4, 3, 1}}}},
    {"FeedForwardInt8", Form::kFeedForward, 7, 15, {{{3, 7, 4, 1}, {5, 8, 6, 2}, {9, 11, 10, 1}}}},
    {"ProjectionsInt8", Form::kProjections, 6, 11, {{{2, 6, 3, 1}, {4, 7, 5, 1}, {8, 10, 9, 1}}}},
};

Activation read_activation(const Node& node, const char* layer) {
  const std::string name = node.text("activation", "none");
  if (name == "none") return Activation::kNone;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  throw BadInput(layer, "activation none, gelu, gelu_tanh, relu or silu");
}

class NormOptions {
 public:
  NormOptions(const Node& node, const char* layer, const char* usual)
      : layer_(layer), kind_(node.text("norm", usual)), epsilon_(node.number("epsilon", 1e-5f)) {
    if (kind_ != usual && kind_ != "layer" && kind_ != "rms") throw BadInput(layer, "a norm that is layer or rms");
    if (!(std::isfinite(epsilon_) && epsilon_ >= 0)) throw BadInput(layer, "an epsilon that is finite and not negative");
  }

  std::optional<Normalisation> with(const Tensor& scale, const Tensor& bias, Size width) const {
    for (const Tensor* part : {&scale, &bias}) {
      if (part->present && (kind_ == "none" || !part->is_floats({width}))) {
        throw BadInput(layer_, "a norm's scale and bias to have a norm, and one entry per output");
      }
    }
    if (kind_ == "none") return {};
    return Normalisation{kind_ == "layer", epsilon_, scale.floats(), bias.floats()};
  }

 private:
  const char* const layer_;
  const std::string kind_;
  const float epsilon_;
};

// 0 for what is not rows of floats.
Size width_of(const Tensor& x) {
  const bool is_rows = x.present && x.type == abi::kFloat && x.rank >= 1 && x.rank <= Tensor::kMaxRank;
  return is_rows ? x.shape[x.rank - 1] : 0;
}

// The shape of a result with rows of `width`, which is the residual's if there is one.
Tensor result_like(Tensor x, const Tensor& residual, Size width, const char* layer) {
  if (!residual.present) {
    x.shape[x.rank - 1] = width;
    return x;
  }
  if (width_of(residual) != width || residual.elements() / width != x.elements() / width_of(x)) {
    throw BadInput(layer, "a residual with as many rows as x, and one entry per output");
  }
  return residual;
}

float* allocate(Call& call, size_t index, const Tensor& like, const char* layer) {
  float* const y = call.output_like(index, like);
  if (!y && like.elements() > 0) throw BadInput(layer, kOutputs);
  return y;
}

class DenseKernel final : public Kernel {
 public:
  DenseKernel(const Signature& signature, const Node& node)
      : micro_(choose_microkernels()),
        signature_(signature),
        format_{signature.name, signature.is_int8(), node.integer("transposed", 0) != 0, node.integer("block", 128)},
        activation_(signature.form == Form::kProjections ? Activation::kNone : read_activation(node, signature.name)),
        norm_(node, signature.name, "none") {
    const int64_t block = format_.block;
    expect(block == 16 || block == 32 || block == 64 || block == 128, "a block of 16, 32, 64 or 128");
    for (size_t i = 0; i < kMaxProducts; ++i) {
      const ProductInputs& at = signature.products[i];
      if (!node.has_input(at.weights)) {
        expect(i >= (signature.form == Form::kDense ? 1u : 2u) && !node.has_input(at.bias) && !node.has_input(at.scale), "weights for each bias and scale");
        continue;
      }
      is_given_[i] = true;
      bool is_constant = true;
      const ProductTensors tensors = read(at, [&](size_t index) {
        const Tensor tensor = node.constant(index);
        is_constant = is_constant && tensor.present == node.has_input(index);
        return tensor;
      });
      if (is_constant) constants_[i] = read_matrix(micro_, format_, tensors, true);
    }
  }

  void compute(Call& call) const override {
    const auto input = [&](size_t index) { return call.input(index); };
    Matrices matrices = constants_;
    for (size_t i = 0; i < kMaxProducts; ++i) {
      if (!is_given_[i] || matrices[i]) continue;
      matrices[i] = read_matrix(micro_, format_, read(signature_.products[i], input), false);
    }
    DenseCall dense = arrange(matrices);
    expect(static_cast<Size>(call.output_count()) == dense.outputs, kOutputs);
    const Tensor x = input(0);
    expect(width_of(x) == matrices[0]->depth(), kRows);
    dense.rows = x.elements() / width_of(x);
    dense.x = x.floats();

    Tensor residual;
    if (const size_t at = signature_.residual(); at != kNowhere) {
      residual = input(at);
      dense.residual = residual.floats();
      dense.norm = norm_.with(input(at + 1), input(at + 2), dense.matrices[0]->block_size());
    }
    for (Size i = 0; i < dense.outputs; ++i) {
      const Tensor like = result_like(x, residual, dense.matrices[i]->block_size(), signature_.name);
      dense.y[i] = allocate(call, i, like, signature_.name);
    }
    run_dense(micro_, dense, call);
  }

 private:
  using Matrices = std::array<std::shared_ptr<const Matrix>, kMaxProducts>;

  void expect(bool holds, const char* expected) const {
    if (!holds) throw BadInput(signature_.name, expected);
  }

  template <typename Read>
  static ProductTensors read(const ProductInputs& at, const Read& input) {
    return {input(at.weights), input(at.bias), input(at.scale), input(at.signs)};
  }

  DenseCall arrange(const Matrices& matrices) const {
    const auto& [first, second, third] = matrices;
    DenseCall dense{};
    dense.activation = activation_;
    if (signature_.form == Form::kFeedForward) {
      const Size hidden = first->block_size();
      expect(second->depth() == hidden && (!third || (third->block_size() == hidden && third->depth() == first->depth())),
             "weights whose sizes fit each other");
      dense.up = first.get();
      dense.gate = third.get();
      dense.matrices[dense.outputs++] = second.get();
      return dense;
    }
    for (const auto& matrix : matrices) {
      if (!matrix) continue;
      expect(matrix->depth() == first->depth(), "weights whose sizes fit each other");
      dense.matrices[dense.outputs++] = matrix.get();
    }
    return dense;
  }

  const Microkernels& micro_;
  const Signature& signature_;
  const WeightFormat format_;
  const Activation activation_;
  const NormOptions norm_;
  bool is_given_[kMaxProducts] = {};
  Matrices constants_;  // The others are packed on each run.
};

class NormKernel final : public Kernel {
 public:
  explicit NormKernel(const Node& node) : micro_(choose_microkernels()), norm_(node, "Norm", "layer") {}

  void compute(Call& call) const override {
    const Tensor x = call.input(0), residual = call.input(1);
    const Size width = width_of(x);
    if (width == 0) throw BadInput("Norm", kRows);
    const Normalisation norm = *norm_.with(call.input(2), call.input(3), width);
    float* const y = allocate(call, 0, result_like(x, residual, width, "Norm"), "Norm");
    normalise_rows(micro_, norm, x.floats(), residual.floats(), x.elements() / width, width, y, call);
  }

 private:
  const Microkernels& micro_;
  const NormOptions norm_;
};

class DenseGradKernel final : public Kernel {
 public:
  explicit DenseGradKernel(const Node& node)
      : micro_(choose_microkernels()), transposed_(node.integer("transposed", 0) != 0) {}

  void compute(Call& call) const override {
    const Tensor dy = call.input(0), x = call.input(1), weights = call.input(2);
    const Size inputs = width_of(x), outputs = width_of(dy);
    const Tensor &a = transposed_ ? dy : x, &b = transposed_ ? x : dy;
    if (!(inputs && outputs && weights.is_floats({width_of(a), width_of(b)}) &&
          x.elements() / inputs == dy.elements() / outputs)) {
      throw BadInput(kName, "dy and x with as many rows, of rank 1 to 8, whose widths are those of W");
    }
    const Size rows = x.elements() / inputs;
    float *const d_weights = allocate(call, 0, weights, kName), *const d_bias = call.output<float>(1, {outputs});
    if (!d_bias) throw BadInput(kName, kOutputs);
    multiply_columns(micro_, a.floats(), width_of(a), b.floats(), width_of(b), rows, d_weights, call);
    sum_columns(dy.floats(), rows, outputs, d_bias);
  }

 private:
  static constexpr const char* kName = "DenseGrad";

  const Microkernels& micro_;
  const bool transposed_;
};

// With two inputs, dy and x, it gives the gradient.
template <size_t Inputs>
class ActivationKernel final : public Kernel {
 public:
  explicit ActivationKernel(const Node& node) : micro_(choose_microkernels()), activation_(read_activation(node, kName)) {}

  void compute(Call& call) const override {
    const Tensor dy = call.input(0), x = call.input(Inputs - 1);
    if (!x.is_shaped_like(dy)) throw BadInput(kName, "x of rank 8 at most, and any dy shaped like it");
    float* const y = allocate(call, 0, x, kName);
    share_runs(call, x.elements(), 1 << 14, 16 * static_cast<double>(x.elements()), [&](Size first, Size end) {
      micro_.activate(activation_, x.floats() + first, Inputs > 1 ? dy.floats() + first : nullptr, end - first, y + first);
    });
  }

 private:
  static constexpr const char* kName = "Activation";

  const Microkernels& micro_;
  const Activation activation_;
};

class NormGradKernel final : public Kernel {
 public:
  explicit NormGradKernel(const Node& node) : micro_(choose_microkernels()), norm_(node, kName, "layer") {}

  void compute(Call& call) const override {
    const Tensor dy = call.input(0), x = call.input(1), scale = call.input(2), residual = call.input(3);
    const Size width = width_of(x);
    if (!(width && x.is_shaped_like(dy) && (!residual.present || residual.is_shaped_like(dy)) && scale.is_floats({width}))) {
      throw BadInput(kName, "dy, x and any residual of one shape, of rank 1 to 8, and a scale for each entry of a row");
    }
    normalise_backward(micro_,
                       {*norm_.with(scale, {}, width), x.elements() / width, width, dy.floats(), x.floats(), residual.floats(),
                        allocate(call, 0, x, kName), allocate(call, 1, scale, kName), allocate(call, 2, scale, kName)},
                       call);
  }

 private:
  static constexpr const char* kName = "NormGrad";

  const Microkernels& micro_;
  const NormOptions norm_;
};

class GatherGradKernel final : public Kernel {
 public:
  explicit GatherGradKernel(const Node&) {}

  void compute(Call& call) const override {
    const Tensor dy = call.input(0), indices = call.input(1), table = call.input(2);
    const Size count = indices.shape[0], rows = table.shape[0], width = table.shape[1];
    if (!(indices.is(abi::kInt64, 1) && table.is(abi::kFloat, 2) && dy.is_floats({count, width}))) {
      throw BadInput(kName, "a table of rank 2, and in dy one such row for each index");
    }
    const int64_t* const first = indices.integers();
    if (!std::all_of(first, first + count, [=](int64_t index) { return -rows <= index && index < rows; })) {
      throw BadInput(kName, "indices within the table");
    }
    float* const sums = allocate(call, 0, table, kName);
    if (table.elements()) sum_by_index(dy.floats(), first, count, width, sums, rows);
  }

 private:
  static constexpr const char* kName = "GatherGrad";
};

Operator define(const Signature& signature) {
  const Parameter floats{abi::kFloat, abi::kRequired}, optional{abi::kFloat, abi::kOptional};
  Operator op{"onnxseq.dense", signature.name, std::vector(signature.count, optional), {floats},
              [&](const Node& node) { return std::make_unique<DenseKernel>(signature, node); }};
  std::fill_n(op.inputs.begin(), signature.required, floats);
  for (const ProductInputs& at : signature.products) {
    if (at.scale != kNowhere) op.inputs[at.weights].type = abi::kInt8;
  }
  if (signature.form == Form::kProjections) op.outputs = {floats, floats, optional};
  return op;
}

}  // namespace

std::vector<Operator> dense_operators() {
  const Parameter floats{abi::kFloat, abi::kRequired}, optional{abi::kFloat, abi::kOptional};
  std::vector<Operator> operators{
      {"onnxseq.dense", "Norm", {floats, optional, optional, optional}, {floats}, create<NormKernel>},
      {"onnxseq.dense", "NormGrad", {floats, floats, floats, optional}, {floats, floats, floats}, create<NormGradKernel>},
      {"onnxseq.dense", "DenseGrad", {floats, floats, floats}, {floats, floats}, create<DenseGradKernel>},
      {"onnxseq.dense", "GatherGrad", {floats, {abi::kInt64, abi::kRequired}, floats}, {floats}, create<GatherGradKernel>},
      {"onnxseq.dense", "Activation", {floats}, {floats}, create<ActivationKernel<1>>},
      {"onnxseq.dense", "ActivationGrad", {floats, floats}, {floats}, create<ActivationKernel<2>>}};
  for (const Signature& signature : kSignatures) operators.push_back(define(signature));
  return operators;
}

}  // namespace onnxseq
