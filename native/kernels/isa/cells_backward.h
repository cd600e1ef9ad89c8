// The gradient of one step of one sequence, up to its matrix products.
#pragma once

#include "kernels/isa/functions.h"

namespace onnxseq {
namespace {

// The vector at one position of each block of `hidden` floats.
template <typename Float>
struct Blocks {
  Float* data;
  Size hidden, j;
  Vec operator[](Size block) const { return load(data + block * hidden + j, hidden - j); }
  void set(Size block, Vec value) const { store(data + block * hidden + j, value, hidden - j); }
};

inline void lstm_backward(Width width, const float* saved, const float* dh, float* dc, float* dgates) {
  const Activations activate;
  for (Size j = 0; j < width.padded; j += kLanes) {
    const Blocks<const float> from{saved, width.hidden, j};
    const Blocks<float> to{dgates, width.hidden, j};
    const Vec i = from[0], o = from[1], f = from[2], g = from[3], old_c = from[4];
    const Vec squashed = activate.tanh(f * old_c + i * g), through_o = load(dh + j) * o;
    const Vec total = load(dc + j) + through_o * (1.f - squashed * squashed);
    to.set(0, total * g * i * (1.f - i));
    to.set(1, through_o * squashed * (1.f - o));
    to.set(2, total * old_c * f * (1.f - f));
    to.set(3, total * i * (1.f - g * g));
    store(dc + j, total * f);
  }
}

inline void gru_backward_update(Width width, const float* saved, const float* previous,
                                bool reset_after, float* dh, float* dgates, float* operand) {
  for (Size j = 0; j < width.padded; j += kLanes) {
    const Blocks<const float> from{saved, width.hidden, j};
    const Blocks<float> to{dgates, width.hidden, j};
    const Vec z = from[0], n = from[2], h = load(previous + j, width.hidden - j);
    const Vec kept = load(dh + j) * z, dn = load(dh + j) * (1.f - z) * (1.f - n * n);
    to.set(0, kept * (h - n) * (1.f - z));
    to.set(2, dn);
    store(operand + j, reset_after ? dn * from[1] : dn);
    store(dh + j, kept);
  }
}

inline void gru_backward_reset(Width width, const float* saved, const float* previous,
                               bool reset_after, const float* product, float* dh, float* dgates) {
  for (Size j = 0; j < width.padded; j += kLanes) {
    const Blocks<const float> from{saved, width.hidden, j};
    const Blocks<float> to{dgates, width.hidden, j};
    const Vec r = from[1], back = load(product + j);
    const Vec dr = reset_after ? to[2] * from[3] : back * load(previous + j, width.hidden - j);
    to.set(1, dr * r * (1.f - r));
    store(dh + j, load(dh + j) + (reset_after ? back : back * r));
  }
}

inline void rnn_backward(Width width, const float* saved, bool relu, const float* dh, float* dgates) {
  for (Size j = 0; j < width.padded; j += kLanes) {
    const Vec h = load(saved + j, width.hidden - j), d = load(dh + j);
    store(dgates + j, relu ? (h > Vec{} ? d : Vec{}) : d * (1.f - h * h), width.hidden - j);
  }
}

}  // namespace
}  // namespace onnxseq
