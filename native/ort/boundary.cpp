#include "ort/boundary.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <mutex>
#include <numeric>
#include <thread>

namespace onnxseq {
namespace {

Tensor read_tensor(const abi::Api& api, const abi::Value* value) {
  Tensor tensor;
  if (!value) return tensor;
  abi::TensorInfo* info = nullptr;
  throw_on_error(api, api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<abi::TensorInfo, void (*)(abi::TensorInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  throw_on_error(api, api.GetTensorElementType(info, &tensor.type));
  throw_on_error(api, api.GetDimensionsCount(info, &tensor.rank));
  if (tensor.rank <= Tensor::kMaxRank) {
    throw_on_error(api, api.GetDimensions(info, tensor.shape, tensor.rank));
  }
  void* data = nullptr;
  throw_on_error(api, api.GetTensorMutableData(const_cast<abi::Value*>(value), &data));
  tensor.data = data;
  tensor.present = true;
  return tensor;
}

// Only onnxruntime's message tells a missing attribute from one of another type.
bool is_missing(const abi::Api& api, abi::Status* status, const char* name, const char* kind) {
  if (!status) return false;
  const bool mistyped = std::strstr(api.GetErrorMessage(status), "type don't match");
  api.ReleaseStatus(status);
  if (mistyped) throw std::runtime_error(std::string("onnxseq: ") + name + " must be " + kind);
  return true;
}

Size processors() {
  static const Size count = std::max(1u, std::thread::hardware_concurrency());
  return count;
}

}  // namespace

abi::Api load_api(const abi::Function* table) {
  abi::Api api;
#define ONNXSEQ_LOAD(position, name, result, parameters) \
  api.name = reinterpret_cast<decltype(api.name)>(table[position]);
  using namespace abi;
  ONNXSEQ_ORT_FUNCTIONS(ONNXSEQ_LOAD)
#undef ONNXSEQ_LOAD
  return api;
}

void throw_on_error(const abi::Api& api, abi::Status* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

Size Tensor::elements() const {
  if (rank > kMaxRank || std::find(shape, shape + rank, 0) != shape + rank) return 0;
  return std::accumulate(shape, shape + rank, Size{1}, std::multiplies<Size>());
}

bool Tensor::is_floats(std::initializer_list<int64_t> sizes) const {
  return is(abi::kFloat, sizes.size()) && std::equal(sizes.begin(), sizes.end(), shape);
}

bool Tensor::is_shaped_like(const Tensor& other) const {
  return rank <= kMaxRank && is(abi::kFloat, rank) && other.is(abi::kFloat, rank) &&
         std::equal(shape, shape + rank, other.shape);
}

int64_t Node::integer(const char* name, int64_t fallback) const {
  int64_t value = 0;
  abi::Status* status = api_.KernelInfoGetAttribute_int64(info_, name, &value);
  return is_missing(api_, status, name, "an integer") ? fallback : value;
}

float Node::number(const char* name, float fallback) const {
  float value = 0;
  abi::Status* status = api_.KernelInfoGetAttribute_float(info_, name, &value);
  return is_missing(api_, status, name, "a float") ? fallback : value;
}

std::string Node::text(const char* name, const char* fallback) const {
  size_t size = 0;
  abi::Status* status = api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size);
  if (is_missing(api_, status, name, "a string")) return fallback;
  std::string value(size, '\0');
  throw_on_error(api_, api_.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  value.pop_back();
  return value;
}

bool Node::has_input(size_t index) const {
  size_t count = 0, name_size = 0;
  throw_on_error(api_, api_.KernelInfo_GetInputCount(info_, &count));
  if (index >= count) return false;
  throw_on_error(api_, api_.KernelInfo_GetInputName(info_, index, nullptr, &name_size));
  return name_size > 1;
}

Tensor Node::constant(size_t index) const {
  if (!has_input(index)) return {};
  int is_constant = 0;
  const abi::Value* value = nullptr;
  throw_on_error(api_, api_.KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  return read_tensor(api_, is_constant ? value : nullptr);
}

Tensor Call::input(size_t index) const {
  size_t count = 0;
  const abi::Value* value = nullptr;
  throw_on_error(api_, api_.KernelContext_GetInputCount(context_, &count));
  if (index < count) throw_on_error(api_, api_.KernelContext_GetInput(context_, index, &value));
  return read_tensor(api_, value);
}

size_t Call::output_count() const {
  size_t count = 0;
  throw_on_error(api_, api_.KernelContext_GetOutputCount(context_, &count));
  return count;
}

void* Call::allocate(size_t index, const int64_t* shape, size_t rank) {
  if (index >= output_count()) return nullptr;
  abi::Value* value = nullptr;
  throw_on_error(api_,
                 api_.KernelContext_GetOutput(context_, index, shape, rank, &value));
  void* data = nullptr;
  if (value) throw_on_error(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

// onnxruntime does not tell a kernel the size of its pool. The first run assumes the whole
// machine, and later ones the most threads that any run was given.
Size Call::width() const {
  const Size seen = threads_seen_.load(std::memory_order_relaxed);
  return seen > 0 ? seen : processors();
}

void Call::run(Size count, const std::function<void(Size)>& task) {
  if (count == 0) return;
  struct Shared {
    Size count;
    const std::function<void(Size)>& task;
    std::mutex mutex{};
    std::vector<std::thread::id> threads{};
    std::exception_ptr error{};
  } shared{count, task};
  const auto enter = [](void* pointer, size_t index) {
    Shared& s = *static_cast<Shared*>(pointer);
    s.threads[index] = std::this_thread::get_id();
    try {
      if (static_cast<Size>(index) < s.count) s.task(index);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(s.mutex);
      s.error = std::current_exception();
    }
  };
  // One empty task beyond the known width lets a thread that has not been seen yet show up.
  const Size offered = std::max(count, std::min(width() + 1, processors()));
  auto& threads = shared.threads;
  threads.resize(offered);
  throw_on_error(api_, api_.KernelContext_ParallelFor(context_, enter, offered, 0, &shared));
  if (shared.error) std::rethrow_exception(shared.error);

  std::sort(threads.begin(), threads.end());
  const Size seen = std::unique(threads.begin(), threads.end()) - threads.begin();
  if (seen > threads_seen_.load(std::memory_order_relaxed)) {
    threads_seen_.store(seen, std::memory_order_relaxed);
  }
}

}  // namespace onnxseq
