// The part of onnxruntime's C interface that we call. Its wheel ships no header, and its function
// table only ever grows, so a position never changes. tests/programs/check_abi.cpp compares this
// file with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnxseq::abi {

constexpr uint32_t kVersion = 17;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TensorInfo;
struct CustomOp;

// X(position, name, result, parameters)
#define ONNXSEQ_ORT_FUNCTIONS(X)                                                                  \
  X(0, CreateStatus, Status*, (int, const char*))                                                 \
  X(2, GetErrorMessage, const char*, (const Status*))                                             \
  X(26, CreateCustomOpDomain, Status*, (const char*, Domain**))                                   \
  X(27, CustomOpDomain_Add, Status*, (Domain*, const CustomOp*))                                  \
  X(28, AddCustomOpDomain, Status*, (SessionOptions*, Domain*))                                   \
  X(51, GetTensorMutableData, Status*, (Value*, void**))                                          \
  X(60, GetTensorElementType, Status*, (const TensorInfo*, int*))                                 \
  X(61, GetDimensionsCount, Status*, (const TensorInfo*, size_t*))                                \
  X(62, GetDimensions, Status*, (const TensorInfo*, int64_t*, size_t))                            \
  X(65, GetTensorTypeAndShape, Status*, (const Value*, TensorInfo**))                             \
  X(85, KernelInfoGetAttribute_float, Status*, (const KernelInfo*, const char*, float*))          \
  X(86, KernelInfoGetAttribute_int64, Status*, (const KernelInfo*, const char*, int64_t*))        \
  X(87, KernelInfoGetAttribute_string, Status*, (const KernelInfo*, const char*, char*, size_t*)) \
  X(88, KernelContext_GetInputCount, Status*, (const KernelContext*, size_t*))                    \
  X(89, KernelContext_GetOutputCount, Status*, (const KernelContext*, size_t*))                   \
  X(90, KernelContext_GetInput, Status*, (const KernelContext*, size_t, const Value**))           \
  X(91, KernelContext_GetOutput, Status*, (KernelContext*, size_t, const int64_t*, size_t, Value**)) \
  X(93, ReleaseStatus, void, (Status*))                                                           \
  X(99, ReleaseTensorTypeAndShapeInfo, void, (TensorInfo*))                                       \
  X(230, KernelInfo_GetInputCount, Status*, (const KernelInfo*, size_t*))                         \
  X(232, KernelInfo_GetInputName, Status*, (const KernelInfo*, size_t, char*, size_t*))           \
  X(249, KernelInfoGetConstantInput_tensor, Status*, (const KernelInfo*, size_t, int*, const Value**)) \
  X(274, KernelContext_ParallelFor, Status*,                                                      \
    (const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

using Function = void (*)();

struct Api {
#define ONNXSEQ_DECLARE(position, name, result, parameters) result(*name) parameters;
  ONNXSEQ_ORT_FUNCTIONS(ONNXSEQ_DECLARE)
#undef ONNXSEQ_DECLARE
};

struct ApiBase {
  const Function* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int { kFloat = 1, kInt8 = 3, kInt64 = 7, kBool = 9 };
enum Presence : int { kRequired = 0, kOptional = 1 };

struct CustomOp {
  uint32_t version;
  Function CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Function KernelCompute;
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  Function InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

}  // namespace onnxseq::abi
