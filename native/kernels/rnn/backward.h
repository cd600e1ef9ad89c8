// Backpropagation through time, as far as the gates. The caller has checked every size.
#pragma once

#include <cstdint>

#include "kernels/rnn/weights.h"
#include "kernels/threads.h"

namespace onnxseq {

// Shapes are those in onnxseq/ops/rnn/gradient.py.
struct RnnBackward {
  Size total, batch, hidden, output;
  const int64_t* lengths;
  const float *saved, *previous, *r, *dy;
  const float *d_final_h, *d_final_c, *p;  // each may be null
  float *dgates, *d_initial_h;
  float* d_initial_c;  // for an LSTM
  float* dh;           // with a projection
};

void rnn_backward(const Microkernels& micro, const RnnOptions& options, const RnnBackward& call,
                  Threads& threads);

}  // namespace onnxseq
