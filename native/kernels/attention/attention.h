// Multi-head attention within each sequence of a ragged batch: see GeneralAttention in docs/operators.md.
#pragma once

#include <cstdint>

#include "kernels/threads.h"

namespace onnxseq {

// A padded tensor that is added to the scores. A stride of 0 broadcasts.
struct AttentionBias {
  const float* values = nullptr;
  Size sequence_stride = 0, head_stride = 0, query_stride = 0;
};

struct AttentionCall {
  Size batch, heads, key_heads;
  const int64_t* lengths;  // of the keys
  const int64_t* owners;   // The sequence of each query. If it is null, the queries are the keys.
  AttentionBias bias;
  Size distance_stride;  // from head to head
  // Of the whole batch and the first head. Its keys, bias, `skips` and scratch are not read.
  AttentionSpan whole;
};

void attend(const Microkernels& micro, const AttentionCall& call, Threads& threads);

// Adds to `whole.gradients`. It takes no relative terms.
void attend_backward(const Microkernels& micro, const AttentionCall& call, Threads& threads);

}  // namespace onnxseq
