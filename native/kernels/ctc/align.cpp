#include "kernels/ctc/ctc.h"

namespace onnxseq {
namespace {

bool find_alignment(const CtcBatch& batch, const CtcTargets& targets, Size index, int64_t* labels) {
  const Size frames = batch.length(index), states = 2 * targets.length(index) + 1;
  std::vector<int64_t> classes(states, batch.blank);
  for (Size s = 1; s < states; s += 2) classes[s] = targets.labels[targets.start(index) + s / 2];
  std::vector<uint8_t> moves(frames * states);
  std::vector<double> row(states + 2, -kInfinity);
  double* const scores = row.data() + 2;
  scores[0] = 0;
  for (Size t = 0; t < frames; ++t) {
    const float* const frame = batch.scores(index) + t * batch.classes;
    for (Size s = states - 1; s >= 0; --s) {
      const float own = frame[classes[s]];
      if (!(own < kInfinity)) return false;
      const double near = std::max(scores[s], scores[s - 1]);
      const double skip = s > 1 && classes[s] != classes[s - 2] ? scores[s - 2] : -kInfinity;
      moves[t * states + s] = skip > near ? 2 : scores[s - 1] > scores[s];
      scores[s] = std::max(near, skip) + own;
    }
  }
  Size state = states - 1 - (scores[states - 2] > scores[states - 1]);
  if (scores[state] == -kInfinity) return false;
  for (Size t = frames - 1; t >= 0; --t) {
    labels[t] = classes[state];
    state -= moves[t * states + state];
  }
  return true;
}

}  // namespace

void ctc_align(const CtcBatch& batch, const CtcTargets& targets, int64_t* labels, Threads& threads) {
  share_out(threads, batch.count(), lattice_work(batch, targets), [&](Size i) {
    int64_t* const own = labels + batch.start(i);
    if (!find_alignment(batch, targets, i, own)) std::fill_n(own, batch.length(i), kNothing);
  });
}

}  // namespace onnxseq
