// A linear-chain conditional random field. onnxseq/ops/crf defines what each function gives.
#pragma once

#include "kernels/scored_batch.h"
#include "kernels/threads.h"

namespace onnxseq {

struct CrfWeights {
  const float *transitions, *start, *end;  // [from][to], [tags], [tags]
};

struct CrfGradients {
  float *x, *transitions, *start, *end;
};

// `tags` may be null.
void crf_likelihood(const ScoredBatch&, CrfWeights, const int64_t* tags, float* y, Threads&);
void crf_likelihood_gradients(const ScoredBatch&, CrfWeights, const int64_t* tags, const float* dy,
                              CrfGradients, Threads&);
void crf_marginals(const ScoredBatch&, CrfWeights, float* y, Threads&);
void crf_marginal_gradients(const ScoredBatch&, CrfWeights, const float* dy, CrfGradients, Threads&);
void crf_viterbi(const ScoredBatch&, CrfWeights, bool centred, int64_t* tags, Threads&);

}  // namespace onnxseq
