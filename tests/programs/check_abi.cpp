// Compiles only if native/ort/abi.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include "ort/abi.h"

namespace abi = onnxseq::abi;

// The two sides name their types differently, so parameters are compared by number and size.
template <typename Result, typename... Parameters>
constexpr size_t fingerprint(Result (*)(Parameters...)) {
  size_t code = 1;
  ((code = code * 16 + sizeof(Parameters)), ...);
  return code;
}

#define CHECK_FUNCTION(position, name, result, parameters)             \
  static_assert(offsetof(OrtApi, name) == position * sizeof(void*));   \
  static_assert(fingerprint(decltype(OrtApi::name){}) == fingerprint(decltype(abi::Api::name){}));
ONNXSEQ_ORT_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_FIELD(name) static_assert(offsetof(OrtCustomOp, name) == offsetof(abi::CustomOp, name))
CHECK_FIELD(GetName);
CHECK_FIELD(GetExecutionProviderType);
CHECK_FIELD(GetInputType);
CHECK_FIELD(GetInputTypeCount);
CHECK_FIELD(GetOutputType);
CHECK_FIELD(GetOutputTypeCount);
CHECK_FIELD(KernelDestroy);
CHECK_FIELD(GetInputCharacteristic);
CHECK_FIELD(GetOutputCharacteristic);
CHECK_FIELD(GetInputMemoryType);
CHECK_FIELD(GetVariadicInputMinArity);
CHECK_FIELD(GetVariadicInputHomogeneity);
CHECK_FIELD(GetVariadicOutputMinArity);
CHECK_FIELD(GetVariadicOutputHomogeneity);
CHECK_FIELD(CreateKernelV2);
CHECK_FIELD(KernelComputeV2);
CHECK_FIELD(InferOutputShapeFn);
CHECK_FIELD(GetStartVersion);
CHECK_FIELD(GetEndVersion);

static_assert(offsetof(OrtApiBase, GetApi) == offsetof(abi::ApiBase, GetApi));
static_assert(int{ORT_FAIL} == abi::kFail && int{ORT_INVALID_ARGUMENT} == abi::kInvalidArgument);
static_assert(int{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT} == abi::kFloat);
static_assert(int{ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8} == abi::kInt8);
static_assert(int{ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64} == abi::kInt64);
static_assert(int{ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL} == abi::kBool);
static_assert(int{INPUT_OUTPUT_REQUIRED} == abi::kRequired);
static_assert(int{INPUT_OUTPUT_OPTIONAL} == abi::kOptional);
