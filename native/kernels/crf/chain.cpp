#include "kernels/crf/chain.h"

#include <cmath>

namespace onnxseq {
namespace {

// While every tag is reached with this much, what underflows is under 1e-100 of any sum.
constexpr double kLeastReached = 1e-100;

double highest(const double* scores, Size count) {
  double top = -kInfinity;
  for (Size i = 0; i < count; ++i) top = scores[i] > top ? scores[i] : top;
  return top;
}

// NaN if a score is NaN or +inf.
double log_sum(const double* scores, Size count) {
  const double top = highest(scores, count), shift = top > -kInfinity ? top : 0;
  double sum = 0;
  for (Size i = 0; i < count; ++i) sum += std::exp(scores[i] - shift);
  return std::log(sum) + shift;
}

}  // namespace

CrfFactors::CrfFactors(CrfWeights crf, Size count)
    : weights(crf), tags(count), peaks(count), from(count * count), into(count * count) {
  for (Size j = 0; j < tags; ++j) {
    double* row = &into[j * tags];
    for (Size i = 0; i < tags; ++i) row[i] = weights.transitions[i * tags + j];
    peaks[j] = highest(row, tags);
    for (Size i = 0; i < tags; ++i) {
      const bool is_shut = row[i] == -kInfinity && peaks[j] == -kInfinity;
      from[i * tags + j] = row[i] = is_shut ? 1 : std::exp(row[i] - peaks[j]);
    }
  }
}

Chain::Chain(const CrfFactors& factors, const float* x, Size steps)
    : factors_(factors), x_(x), steps_(steps), tags_(factors.tags), alpha_(steps * tags_), reached_(steps * tags_) {
  in_logarithms_ = !multiply();
  if (in_logarithms_) add_logarithms();
}

double Chain::own_score(Size t, Size tag) const {
  const double start = t == 0 ? factors_.weights.start[tag] : 0;
  return x_[t * tags_ + tag] + start + (t == steps_ - 1 ? factors_.weights.end[tag] : 0);
}

bool Chain::multiply() {
  const Size tags = tags_;
  for (Size t = 0; t < steps_; ++t) {
    double *const alpha = &alpha_[t * tags], *const reached = &reached_[t * tags];
    for (Size i = 0; i < tags; ++i) {
      alpha[i] = own_score(t, i) + (t > 0 ? factors_.peaks[i] : 0);
      if (t == 0) {
        reached[i] = 1;
        continue;
      }
      const double before = alpha[i - tags], *const from = &factors_.from[i * tags];
#pragma omp simd
      for (Size j = 0; j < tags; ++j) reached[j] += before * from[j];
    }
    const double top = highest(alpha, tags);
    double sum = 0;
    for (Size j = 0; j < tags; ++j) {
      if (!(reached[j] >= kLeastReached)) return false;
      sum += alpha[j] = std::exp(alpha[j] - top) * reached[j];
    }
    if (!(sum > 0)) return false;
    for (Size j = 0; j < tags; ++j) alpha[j] *= 1 / sum;
    log_partition_ += top + std::log(sum);
  }
  return true;
}

void Chain::add_logarithms() {
  std::vector<double> options(tags_);
  for (Size t = 0; t < steps_; ++t) {
    for (Size j = 0; j < tags_; ++j) {
      for (Size i = 0; t > 0 && i < tags_; ++i) {
        options[i] = alpha_[(t - 1) * tags_ + i] + factors_.weights.transitions[i * tags_ + j];
      }
      reached_[t * tags_ + j] = t > 0 ? log_sum(options.data(), tags_) : 0;
      alpha_[t * tags_ + j] = reached_[t * tags_ + j] + own_score(t, j);
    }
  }
  log_partition_ = log_sum(&alpha_[(steps_ - 1) * tags_], tags_);
}

void Chain::last_marginals(double* to) const {
  const double* alpha = &alpha_[(steps_ - 1) * tags_];
  for (Size j = 0; j < tags_; ++j) to[j] = in_logarithms_ ? std::exp(alpha[j] - log_partition_) : alpha[j];
}

void Chain::sources(Size t, Size tag, double scale, double* to) const {
  const Size tags = tags_;
  const double *const before = &alpha_[(t - 1) * tags], reached = reached_[t * tags + tag];
  if (in_logarithms_) {
    const double shift = reached > -kInfinity ? reached : 0;
    for (Size i = 0; i < tags; ++i) {
      to[i] = scale * std::exp(before[i] + factors_.weights.transitions[i * tags + tag] - shift);
    }
    return;
  }
  const double *const into = &factors_.into[tag * tags], factor = scale / reached;
#pragma omp simd
  for (Size i = 0; i < tags; ++i) to[i] = factor * before[i] * into[i];
}

}  // namespace onnxseq
