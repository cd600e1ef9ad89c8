// What each recurrence does to one step of one sequence, after its matrix products.
#pragma once

#include "kernels/isa/simd.h"

namespace onnxseq {
namespace {

inline void lstm_cell(Width width, float* gates, float* cell, float* h) {
  const Activations f;
  const Size n = width.padded;
  const float *input = gates, *output = gates + n, *forget = gates + 2 * n;
  float* const candidate = gates + 3 * n;
  // Short loops of independent vectors overlap better than one long chain per vector.
  for (Size j = 0; j < 3 * n; j += kLanes) store(gates + j, f.sigmoid(load(gates + j)));
  for (Size j = 0; j < n; j += kLanes) {
    const Vec g = f.tanh(load(candidate + j));
    store(candidate + j, g);
    store(cell + j, load(forget + j) * load(cell + j) + load(input + j) * g);
  }
  for (Size j = 0; j < n; j += kLanes) {
    store(h + j, load(output + j) * f.tanh(load(cell + j)), width.hidden - j);
  }
}

inline void gru_gates(Width width, float* gates, const float* previous, float* reset_state) {
  const Activations f;
  const Size n = width.padded;
  for (Size j = 0; j < 2 * n; j += kLanes) store(gates + j, f.sigmoid(load(gates + j)));
  for (Size j = 0; j < n; j += kLanes) {
    store(reset_state + j, load(gates + n + j) * load(previous + j, width.hidden - j));
  }
}

inline void gru_cell(Width width, float* gates, const float* recurrent, bool reset_after,
                     const float* previous, float* h) {
  const Activations f;
  const Size n = width.padded;
  const float *update = gates, *reset = gates + n;
  float* const candidate = gates + 2 * n;
  for (Size j = 0; j < n; j += kLanes) {
    const Vec scale = reset_after ? load(reset + j) : splat(1);
    const Vec g = f.tanh(load(candidate + j) + scale * load(recurrent + j));
    const Vec z = load(update + j);
    store(candidate + j, g);
    store(h + j, (1.f - z) * g + z * load(previous + j, width.hidden - j), width.hidden - j);
  }
}

inline void rnn_cell(Width width, const float* gates, bool relu, float* h) {
  const Activations f;
  for (Size j = 0; j < width.padded; j += kLanes) {
    const Vec x = load(gates + j);
    store(h + j, relu ? at_least(x, Vec{}) : f.tanh(x), width.hidden - j);
  }
}

}  // namespace
}  // namespace onnxseq
