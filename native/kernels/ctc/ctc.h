// Connectionist temporal classification. onnxseq/ops/ctc defines what each function gives.
#pragma once

#include "kernels/scored_batch.h"
#include "kernels/threads.h"

namespace onnxseq {

struct CtcTargets : Extents {
  const int64_t* labels;
};

struct CtcBatch : ScoredBatch {
  Size blank;
};

// About what a pass over every lattice costs, in multiply-adds of a float32 product.
inline double lattice_work(const CtcBatch& batch, const CtcTargets& targets) {
  double cells = 0;
  for (Size i = 0; i < batch.count(); ++i) {
    cells += static_cast<double>(batch.length(i)) * static_cast<double>(2 * targets.length(i) + 1);
  }
  return 32 * cells;
}

void ctc_loss(const Microkernels&, const CtcBatch&, const CtcTargets&, bool zero_infinity, float* y, Threads&);
void ctc_gradient(const Microkernels&, const CtcBatch&, const CtcTargets&, bool zero_infinity, const float* dy,
                  float* dx, Threads&);
void ctc_align(const CtcBatch&, const CtcTargets&, int64_t* labels, Threads&);

// These write a token at the frame where it starts, and leave the other frames of `emitted` alone.
void ctc_greedy(const CtcBatch&, int64_t* emitted, Threads&);
void ctc_beam_search(const CtcBatch&, Size width, int64_t* emitted, Threads&);

}  // namespace onnxseq
