#include "ort/dense_weights.h"

#include <map>
#include <mutex>

#include "kernels/gemm/float_matrix.h"
#include "kernels/gemm/int8_matrix.h"

namespace onnxseq {
namespace {

// An address only says where to look: another session's weights may have been there before.
std::shared_ptr<const FloatMatrix> shared(const void* source, std::shared_ptr<const FloatMatrix> packed) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::multimap<const void*, std::weak_ptr<const FloatMatrix>>;
  const std::lock_guard<std::mutex> lock(mutex);
  for (auto entry = known.begin(); entry != known.end();) {
    entry = entry->second.expired() ? known.erase(entry) : std::next(entry);
  }
  for (auto [entry, end] = known.equal_range(source); entry != end; ++entry) {
    if (const auto twin = entry->second.lock(); twin && *twin == *packed) return twin;
  }
  known.emplace(source, packed);
  return packed;
}

void add_bias(Matrix& matrix, const Tensor& bias, const char* layer) {
  if (!bias.present) return;
  if (!bias.is_floats({matrix.block_size()})) throw BadInput(layer, "a bias with one entry per output");
  matrix.add_bias(0, bias.floats());
}

std::shared_ptr<const Matrix> read_int8(const Microkernels& micro, const WeightFormat& format,
                                        const ProductTensors& tensors) {
  const auto& [weights, bias, scale, signs] = tensors;
  const Size depth = signs.shape[0], columns = scale.shape[0];
  if (!(signs.is(abi::kFloat, 1) && depth > 0 && depth <= Int8Matrix::kMaxDepth)) {
    throw BadInput(format.layer, "signs with one entry per input, of at most 65536");
  }
  const int64_t* shape = weights.shape;
  if (!(scale.is(abi::kFloat, 1) && columns > 0 && weights.is(abi::kInt8, 4) &&
        shape[0] == round_up(columns, kInt8Panel) / kInt8Panel &&
        shape[1] == round_up(depth, format.block) / 4 && shape[2] == kInt8Panel && shape[3] == 4)) {
    throw BadInput(format.layer, "a scale per output, and weights of shape [outputs / 16, inputs / 4, 16, 4]");
  }
  auto matrix = std::make_shared<Int8Matrix>(micro, static_cast<const int8_t*>(weights.data), scale.floats(),
                                             depth, columns, signs.floats(), format.block);
  add_bias(*matrix, bias, format.layer);
  return matrix;
}

}  // namespace

std::shared_ptr<const Matrix> read_matrix(const Microkernels& micro, const WeightFormat& format,
                                          const ProductTensors& tensors, bool tied) {
  if (format.int8) return read_int8(micro, format, tensors);
  const Tensor& weights = tensors.weights;
  // An empty tensor could claim any other size without holding the data.
  if (!weights.is(abi::kFloat, 2) || weights.elements() == 0) {
    throw BadInput(format.layer, "weights of rank 2 that are not empty");
  }
  const Size rows = weights.shape[0], columns = weights.shape[1];
  auto matrix = std::make_shared<FloatMatrix>(format.transposed
                                                  ? FloatMatrix(micro, {weights.floats(), 1, rows, columns})
                                                  : FloatMatrix::of_rows(micro, weights.floats(), rows, columns));
  add_bias(*matrix, tensors.bias, format.layer);
  return tied ? shared(weights.data, matrix) : matrix;
}

}  // namespace onnxseq
