// What an operator sees of onnxruntime: tensors, attributes, threads and exceptions.
#pragma once

#include <atomic>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/threads.h"
#include "ort/abi.h"

namespace onnxseq {

// One process can hold several onnxruntimes, so each kernel carries the table of its own.
abi::Api load_api(const abi::Function* table);
void throw_on_error(const abi::Api& api, abi::Status* status);

// Reported in the form that the portable bodies use too: see onnxseq/graph/checks.py.
struct BadInput : std::runtime_error {
  BadInput(const std::string& layer, const std::string& expected)
      : std::runtime_error("onnxseq check {" + layer + ": expected " + expected + "}") {}
};

struct Tensor {
  static constexpr size_t kMaxRank = 8;  // `shape` is left empty beyond it

  bool present = false;
  int type = 0;
  size_t rank = 0;
  int64_t shape[kMaxRank] = {};
  const void* data = nullptr;

  bool is(abi::ElementType element, size_t axes) const {
    return present && type == element && rank == axes;
  }
  // 0 beyond kMaxRank.
  Size elements() const;
  bool is_floats(std::initializer_list<int64_t> sizes) const;
  // Both are floats, and within kMaxRank.
  bool is_shaped_like(const Tensor& other) const;
  const float* floats() const { return static_cast<const float*>(data); }
  const int64_t* integers() const { return static_cast<const int64_t*>(data); }
};

// A node, while its session is being created.
class Node {
 public:
  Node(const abi::Api& api, const abi::KernelInfo* info) : api_(api), info_(info) {}
  int64_t integer(const char* name, int64_t fallback) const;
  float number(const char* name, float fallback) const;
  std::string text(const char* name, const char* fallback) const;
  bool has_input(size_t index) const;
  // Absent unless the input is the same on every run.
  Tensor constant(size_t index) const;

 private:
  const abi::Api& api_;
  const abi::KernelInfo* info_;
};

// One run of a node.
class Call final : public Threads {
 public:
  Call(const abi::Api& api, abi::KernelContext* context, std::atomic<Size>& threads_seen)
      : api_(api), context_(context), threads_seen_(threads_seen) {}

  Tensor input(size_t index) const;
  size_t output_count() const;
  // Null if the node does not have this output.
  template <typename T>
  T* output(size_t index, std::initializer_list<int64_t> shape) {
    return static_cast<T*>(allocate(index, shape.begin(), shape.size()));
  }

  // Only the rank and the shape of `like` count.
  float* output_like(size_t index, const Tensor& like) {
    return static_cast<float*>(allocate(index, like.shape, like.rank));
  }

  Size width() const override;
  void run(Size count, const std::function<void(Size)>& task) override;

 private:
  void* allocate(size_t index, const int64_t* shape, size_t rank);

  const abi::Api& api_;
  abi::KernelContext* context_;
  std::atomic<Size>& threads_seen_;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // May be called from several threads at once.
  virtual void compute(Call& call) const = 0;
};

template <typename Own>
std::unique_ptr<Kernel> create(const Node& node) {
  return std::make_unique<Own>(node);
}

struct Parameter {
  abi::ElementType type;
  abi::Presence presence;
};

struct Operator {
  const char *domain, *name;
  std::vector<Parameter> inputs, outputs;
  std::function<std::unique_ptr<Kernel>(const Node&)> create;
};

std::vector<Operator> attention_operators();
std::vector<Operator> crf_operators();
std::vector<Operator> ctc_operators();
std::vector<Operator> dense_operators();
std::vector<Operator> dropout_operators();
std::vector<Operator> optimizer_operators();
std::vector<Operator> plan_operators();
std::vector<Operator> rnn_operators();

}  // namespace onnxseq
