// What each recurrence does to one step of one sequence, after its matrix products.
#pragma once

#include "kernels/isa/functions.h"

namespace onnxseq {
namespace {

template <int Count>
inline void open_gates(const Activations& f, float* gates, Size size, Size stride) {
  for (Size j = 0; j < size; j += kLanes) {
    for (int gate = 0; gate < Count; ++gate) {
      store(gates + gate * stride + j, f.sigmoid(load(gates + gate * stride + j)));
    }
  }
}

inline void lstm_cell(Width width, float* gates, Size stride, float* cell, float* h) {
  const Activations f;
  const Size n = width.padded;
  const float *input = gates, *output = gates + stride, *forget = gates + 2 * stride;
  float* const candidate = gates + 3 * stride;
  // Short loops of independent vectors overlap better than one long chain per vector.
  open_gates<3>(f, gates, n, stride);
  for (Size j = 0; j < n; j += kLanes) {
    const Vec g = f.tanh(load(candidate + j));
    store(candidate + j, g);
    store(cell + j, load(forget + j) * load(cell + j) + load(input + j) * g);
  }
  for (Size j = 0; j < n; j += kLanes) {
    store(h + j, load(output + j) * f.tanh(load(cell + j)), width.hidden - j);
  }
}

inline void gru_gates(Width width, float* gates, Size stride, const float* previous, float* reset_state) {
  const Activations f;
  const Size n = width.padded;
  open_gates<2>(f, gates, n, stride);
  for (Size j = 0; reset_state && j < n; j += kLanes) {
    store(reset_state + j, load(gates + stride + j) * load(previous + j, width.hidden - j));
  }
}

inline void gru_cell(Width width, float* gates, Size stride, const float* recurrent, bool reset_after,
                     const float* previous, float* h) {
  const Activations f;
  const Size n = width.padded;
  const float *update = gates, *reset = gates + stride;
  float* const candidate = gates + 2 * stride;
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
