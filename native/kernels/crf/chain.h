// The forward algorithm on one sequence, in double precision.
#pragma once

#include "kernels/crf/crf.h"

namespace onnxseq {

// The transitions as factors of at most 1. Each tag's best way in is taken out, as its `peak`.
struct CrfFactors {
  CrfFactors(CrfWeights weights, Size tags);

  CrfWeights weights;
  Size tags;
  std::vector<double> peaks, from, into;  // [to], [from][to], [to][from]
};

// It multiplies probabilities, which takes one exponential for each tag and step. Should one come
// near underflow, it starts again with logarithms, which take one for each pair of tags.
class Chain {
 public:
  // `steps` is at least 1.
  Chain(const CrfFactors& factors, const float* x, Size steps);

  double log_partition() const { return log_partition_; }
  // The probability of each tag at the last step, or NaN if there is no path.
  void last_marginals(double* to) const;
  // `scale` times the probability of each tag at step t - 1, given `tag` at step t.
  void sources(Size t, Size tag, double scale, double* to) const;

 private:
  double own_score(Size t, Size tag) const;
  bool multiply();
  void add_logarithms();

  const CrfFactors& factors_;
  const float* x_;
  Size steps_, tags_;
  // [steps][tags]: each tag's share of the paths up to a step, and the same before its own score.
  std::vector<double> alpha_, reached_;
  double log_partition_ = 0;
  bool in_logarithms_;
};

}  // namespace onnxseq
