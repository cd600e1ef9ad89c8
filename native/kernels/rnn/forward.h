// LSTM, GRU and RNN over a ragged batch. The caller has checked every size.
#pragma once

#include <cstdint>

#include "kernels/rnn/weights.h"
#include "kernels/threads.h"

namespace onnxseq {

struct RnnBatch {
  Size total, size;        // steps, sequences
  const float* x;          // [total, input]
  const int64_t* lengths;  // [size]
  const float* initial_h;  // [directions, size, output], or null for zeros
  const float* initial_c;  // [directions, size, hidden], or null for zeros
};

struct RnnResults {
  float* y;        // [total, directions * output]
  float* final_h;  // like initial_h, or null
  float* final_c;  // like initial_c, or null
  float* saved;     // [directions, total, saved_blocks * hidden], or null
  float* previous;  // [directions, total, output], or null
};

struct RnnCall {
  const Microkernels& micro;
  const RnnOptions& options;
  const RnnWeights& weights;
  const RnnBatch& batch;
};

void rnn_forward(const RnnCall& call, const std::vector<PackedDirection>& packed,
                 const RnnResults& results, Threads& threads);

}  // namespace onnxseq
