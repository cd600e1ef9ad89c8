// Multi-head attention within each sequence of a ragged batch.
#pragma once

#include <cstdint>

#include "kernels/threads.h"

namespace onnxseq {

// A padded tensor that is added to the scores. A stride of 0 broadcasts.
struct AttentionBias {
  const float* values = nullptr;
  const int64_t* positions = nullptr;  // of each step, along the query and key axes
  Size sequence_stride = 0, head_stride = 0, query_stride = 0;
};

struct AttentionCall {
  Size batch, heads, head_size;
  float scale;
  const int64_t* lengths;
  // Unless it is null, q and y have rows for these steps only. A negative one counts from the end.
  const int64_t* steps;
  Size queries;
  const float *q, *k, *v;  // [total steps, heads * head_size], like y
  AttentionBias bias;
  float* y;
};

void attend(const Microkernels& micro, const AttentionCall& call, Threads& threads);

}  // namespace onnxseq
