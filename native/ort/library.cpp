// The library's entry points. No exception leaves this file.
#include <cstdio>
#include <map>
#include <mutex>

#include "ort/boundary.h"

#ifdef _WIN32
#define ONNXSEQ_EXPORT extern "C" __declspec(dllexport)
#else
#define ONNXSEQ_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace onnxseq {
namespace {

template <typename Action>
abi::Status* as_status(const abi::Api& api, const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const BadInput& error) {
    return api.CreateStatus(abi::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(abi::kFail, error.what());
  }
}

struct LiveKernel {
  abi::Api api;
  std::unique_ptr<Kernel> kernel;
  std::atomic<Size> threads_seen{0};
};

// An Operator in the form that onnxruntime calls.
struct Registered : abi::CustomOp {
  using Self = const abi::CustomOp*;
  static const Operator& of(Self self) { return static_cast<const Registered*>(self)->definition; }

  explicit Registered(Operator from) : abi::CustomOp{}, definition(std::move(from)) {
    version = abi::kVersion;
    GetName = [](Self self) { return of(self).name; };
    GetExecutionProviderType = [](Self) -> const char* { return nullptr; };
    GetInputTypeCount = [](Self self) { return of(self).inputs.size(); };
    GetInputType = [](Self self, size_t i) { return of(self).inputs[i].type; };
    GetInputCharacteristic = [](Self self, size_t i) { return of(self).inputs[i].presence; };
    GetInputMemoryType = [](Self, size_t) { return 0; };
    GetOutputTypeCount = [](Self self) { return of(self).outputs.size(); };
    GetOutputType = [](Self self, size_t i) { return of(self).outputs[i].type; };
    GetOutputCharacteristic = [](Self self, size_t i) { return of(self).outputs[i].presence; };
    GetVariadicInputMinArity = GetVariadicInputHomogeneity = [](Self) { return 1; };
    GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](Self) { return 1; };
    GetStartVersion = GetEndVersion = [](Self) { return 1; };
    CreateKernelV2 = [](Self self, const void* table, const abi::KernelInfo* info, void** out) {
      const abi::Api api = load_api(static_cast<const abi::Function*>(table));
      return as_status(api, [&] { *out = new LiveKernel{api, of(self).create(Node(api, info))}; });
    };
    KernelComputeV2 = [](void* kernel, abi::KernelContext* context) {
      LiveKernel& live = *static_cast<LiveKernel*>(kernel);
      return as_status(live.api, [&] {
        Call call(live.api, context, live.threads_seen);
        live.kernel->compute(call);
      });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<LiveKernel*>(kernel); };
  }

  Operator definition;
};

// Never freed, like all that a session borrows: a host's static session outlives our statics.
const std::vector<Registered>& operators() {
  static const auto& all = *[] {
    auto* list = new std::vector<Registered>;
    for (const auto& family : {attention_operators(), dense_operators(), optimizer_operators(),
                               plan_operators(), rnn_operators(), dropout_operators(), crf_operators(),
                               ctc_operators()}) {
      for (const Operator& definition : family) list->emplace_back(definition);
    }
    return list;
  }();
  return all;
}

// Sessions borrow their domains, so each onnxruntime gets one set for the life of the process.
using Domains = std::map<std::string, abi::Domain*>;

const Domains& domains_for(const abi::Function* table, const abi::Api& api) {
  static auto& mutex = *new std::mutex;
  static auto& by_runtime = *new std::map<const abi::Function*, Domains>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (by_runtime.count(table) == 0) {
    Domains domains;
    for (const Registered& op : operators()) {
      abi::Domain*& domain = domains[op.definition.domain];
      if (!domain) throw_on_error(api, api.CreateCustomOpDomain(op.definition.domain, &domain));
      throw_on_error(api, api.CustomOpDomain_Add(domain, &op));
    }
    by_runtime[table] = std::move(domains);
  }
  return by_runtime[table];
}

}  // namespace

ONNXSEQ_EXPORT abi::Status* RegisterCustomOps(abi::SessionOptions* options, const abi::ApiBase* base) {
  const abi::Function* table = base->GetApi(abi::kVersion);
  if (!table) {
    const auto create = reinterpret_cast<decltype(abi::Api::CreateStatus)>(base->GetApi(1)[0]);
    return create(abi::kFail, "onnxseq needs onnxruntime 1.17 or later");
  }
  const abi::Api api = load_api(table);
  return as_status(api, [&] {
    choose_microkernels();  // Reports a wrong ONNXSEQ_MAX_ISA now.
    for (const auto& entry : domains_for(table, api)) {
      throw_on_error(api, api.AddCustomOpDomain(options, entry.second));
    }
  });
}

// For `onnxseq info`: the instruction set, then "domain::Name" for each kernel, one to a line.
// Returns 0, or 1 with an error message in their place.
ONNXSEQ_EXPORT int OnnxseqDescribe(char* text, size_t capacity) {
  try {
    std::string lines = choose_microkernels().name;
    for (const Registered& op : operators()) {
      lines += std::string("\n") + op.definition.domain + "::" + op.definition.name;
    }
    std::snprintf(text, capacity, "%s", lines.c_str());
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(text, capacity, "%s", error.what());
    return 1;
  }
}

}  // namespace onnxseq
