#include "kernels/crf/chain.h"

namespace onnxseq {
namespace {

using Doubles = std::vector<double>;

// In multiply-adds of a float32 product.
double work_of(const ScoredBatch& batch) { return 16 * batch.elements() * static_cast<double>(batch.classes); }

void add(const double* from, Size count, double* to) {
#pragma omp simd
  for (Size i = 0; i < count; ++i) to[i] += from[i];
}

// The weights' gradients, summed over some sequences.
struct Sums {
  explicit Sums(Size tags) : into(tags * tags), start(tags), end(tags) {}
  Doubles into, start, end;
};

// Writes `scale` times each step's marginals, and adds those of its pairs, first and last to `sums`.
void add_expectations(const Chain& chain, Size steps, Size tags, double scale, float* y, Sums& sums) {
  Doubles marginals(tags), earlier(tags), pairs(tags);
  chain.last_marginals(marginals.data());
  for (double& marginal : marginals) marginal *= scale;
  add(marginals.data(), tags, sums.end.data());
  for (Size t = steps - 1;; --t) {
    for (Size j = 0; j < tags; ++j) y[t * tags + j] = static_cast<float>(marginals[j]);
    if (t == 0) return add(marginals.data(), tags, sums.start.data());
    std::fill(earlier.begin(), earlier.end(), 0);
    for (Size j = 0; j < tags; ++j) {
      chain.sources(t, j, marginals[j], pairs.data());
      add(pairs.data(), tags, earlier.data());
      add(pairs.data(), tags, &sums.into[j * tags]);
    }
    marginals.swap(earlier);
  }
}

// The same for the covariance of each use with the sum of `dy` along the path.
void add_covariances(const Chain& chain, Size steps, Size tags, const float* dy, float* dx, Sums& sums) {
  // That sum's expected part up to each step, given the step's tag.
  Doubles so_far(dy, dy + steps * tags), sources(tags);
  for (Size t = 1; t < steps; ++t) {
    for (Size j = 0; j < tags; ++j) {
      chain.sources(t, j, 1, sources.data());
      for (Size i = 0; i < tags; ++i) so_far[t * tags + j] += sources[i] * so_far[(t - 1) * tags + i];
    }
  }
  Doubles marginals(tags), covariances(tags);
  chain.last_marginals(marginals.data());
  const double* const whole = &so_far[(steps - 1) * tags];
  double mean = 0;
  for (Size j = 0; j < tags; ++j) mean += marginals[j] * whole[j];
  for (Size j = 0; j < tags; ++j) covariances[j] = marginals[j] * (whole[j] - mean);
  add(covariances.data(), tags, sums.end.data());
  for (Size t = steps - 1;; --t) {
    for (Size j = 0; j < tags; ++j) dx[t * tags + j] = static_cast<float>(covariances[j]);
    if (t == 0) return add(covariances.data(), tags, sums.start.data());
    Doubles earlier(tags), earlier_covariances(tags);
    for (Size j = 0; j < tags; ++j) {
      chain.sources(t, j, 1, sources.data());
      const double inherited = so_far[t * tags + j] - dy[t * tags + j];
      for (Size i = 0; i < tags; ++i) {
        const double pair = sources[i] * marginals[j];
        const double covariance = sources[i] * covariances[j] + pair * (so_far[(t - 1) * tags + i] - inherited);
        earlier[i] += pair;
        earlier_covariances[i] += covariance;
        sums.into[j * tags + i] += covariance;
      }
    }
    marginals.swap(earlier);
    covariances.swap(earlier_covariances);
  }
}

// Visits each sequence that has steps. The parts depend on the batch alone, so the bits of their
// total do not depend on the threads.
Sums sum_over(const ScoredBatch& batch, CrfWeights weights, Threads& threads,
              const std::function<void(Size, const Chain&, Sums&)>& visit) {
  constexpr Size kMostParts = 16;
  const Size tags = batch.classes, count = std::clamp<Size>(batch.count(), 1, kMostParts);
  const CrfFactors factors(weights, tags);
  std::vector<Sums> parts(count, Sums(tags));
  share_out(threads, count, work_of(batch), [&](Size part) {
    for (Size i = part; i < batch.count(); i += count) {
      if (batch.length(i) > 0) visit(i, Chain(factors, batch.scores(i), batch.length(i)), parts[part]);
    }
  });
  for (Size part = 1; part < count; ++part) {
    add(parts[part].into.data(), tags * tags, parts[0].into.data());
    add(parts[part].start.data(), tags, parts[0].start.data());
    add(parts[part].end.data(), tags, parts[0].end.data());
  }
  return std::move(parts[0]);
}

void store(const Sums& sums, Size tags, CrfGradients to) {
  for (Size i = 0; i < tags; ++i) {
    for (Size j = 0; j < tags; ++j) to.transitions[i * tags + j] = static_cast<float>(sums.into[j * tags + i]);
    to.start[i] = static_cast<float>(sums.start[i]);
    to.end[i] = static_cast<float>(sums.end[i]);
  }
}

double path_score(const float* x, Size steps, Size tags, CrfWeights weights, const int64_t* path) {
  double score = double{weights.start[path[0]]} + weights.end[path[steps - 1]];
  for (Size t = 0; t < steps; ++t) score += x[t * tags + path[t]];
  for (Size t = 1; t < steps; ++t) score += weights.transitions[path[t - 1] * tags + path[t]];
  return score;
}

}  // namespace

void crf_likelihood(const ScoredBatch& batch, CrfWeights weights, const int64_t* tags, float* y, Threads& threads) {
  const CrfFactors factors(weights, batch.classes);
  share_out(threads, batch.count(), work_of(batch), [&](Size i) {
    const Size steps = batch.length(i);
    y[i] = 0;
    if (steps == 0) return;
    const double score = tags ? path_score(batch.scores(i), steps, batch.classes, weights, tags + batch.start(i)) : 0;
    y[i] = static_cast<float>(score - Chain(factors, batch.scores(i), steps).log_partition());
  });
}

void crf_likelihood_gradients(const ScoredBatch& batch, CrfWeights weights, const int64_t* tags, const float* dy,
                              CrfGradients gradients, Threads& threads) {
  const Size count = batch.classes;
  const auto visit = [&](Size i, const Chain& chain, Sums& sums) {
    const Size steps = batch.length(i);
    float* const dx = gradients.x + batch.start(i) * count;
    add_expectations(chain, steps, count, -dy[i], dx, sums);
    if (!tags) return;
    const int64_t* const path = tags + batch.start(i);
    for (Size t = 0; t < steps; ++t) dx[t * count + path[t]] += dy[i];
    for (Size t = 1; t < steps; ++t) sums.into[path[t] * count + path[t - 1]] += dy[i];
    sums.start[path[0]] += dy[i];
    sums.end[path[steps - 1]] += dy[i];
  };
  store(sum_over(batch, weights, threads, visit), count, gradients);
}

void crf_marginals(const ScoredBatch& batch, CrfWeights weights, float* y, Threads& threads) {
  sum_over(batch, weights, threads, [&](Size i, const Chain& chain, Sums& unused) {
    add_expectations(chain, batch.length(i), batch.classes, 1, y + batch.start(i) * batch.classes, unused);
  });
}

void crf_marginal_gradients(const ScoredBatch& batch, CrfWeights weights, const float* dy, CrfGradients gradients,
                            Threads& threads) {
  const auto visit = [&](Size i, const Chain& chain, Sums& sums) {
    const Size first = batch.start(i) * batch.classes;
    add_covariances(chain, batch.length(i), batch.classes, dy + first, gradients.x + first, sums);
  };
  store(sum_over(batch, weights, threads, visit), batch.classes, gradients);
}

}  // namespace onnxseq
