// The scores are kept in place of pointers: finding the way back takes one column of each step.
#include <cmath>

#include "kernels/crf/crf.h"

namespace onnxseq {
namespace {

bool find_path(const float* x, Size steps, Size tags, CrfWeights weights, bool centred, int64_t* path) {
  if (!is_usable(x, steps * tags)) return false;
  std::vector<float> table(steps * tags, -kInfinity), options(tags);
  for (Size j = 0; j < tags; ++j) table[j] = weights.start[j] + x[j];
  for (Size t = 1; t < steps; ++t) {
    float *const scores = &table[t * tags], *const before = scores - tags;
    const float top = before[best_of(before, tags)];
    if (!std::isfinite(top)) return false;
    for (Size i = 0; i < tags; ++i) {
      const float own = before[i] -= centred ? top : 0, *const from = weights.transitions + i * tags;
#pragma omp simd
      for (Size j = 0; j < tags; ++j) {
        const float option = own + from[j];
        scores[j] = option > scores[j] ? option : scores[j];
      }
    }
    for (Size j = 0; j < tags; ++j) scores[j] += x[t * tags + j];
  }
  for (Size j = 0; j < tags; ++j) options[j] = table[(steps - 1) * tags + j] + weights.end[j];
  Size tag = path[steps - 1] = best_of(options.data(), tags);
  if (!std::isfinite(options[tag])) return false;
  for (Size t = steps - 1; t > 0; --t) {
    for (Size i = 0; i < tags; ++i) {
      options[i] = table[(t - 1) * tags + i] + weights.transitions[i * tags + tag] + x[t * tags + tag];
    }
    tag = path[t - 1] = best_of(options.data(), tags);
  }
  return true;
}

}  // namespace

void crf_viterbi(const ScoredBatch& batch, CrfWeights weights, bool centred, int64_t* tags, Threads& threads) {
  const Size count = batch.classes;
  const bool is_sound =
      is_usable(weights.transitions, count * count) && is_usable(weights.start, count) && is_usable(weights.end, count);
  share_out(threads, batch.count(), 8 * batch.elements() * static_cast<double>(count), [&](Size i) {
    const Size steps = batch.length(i);
    int64_t* const path = tags + batch.start(i);
    if (steps > 0 && !(is_sound && find_path(batch.scores(i), steps, count, weights, centred, path))) {
      std::fill_n(path, steps, kNothing);
    }
  });
}

}  // namespace onnxseq
