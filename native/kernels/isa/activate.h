// An activation apart from its product, and its gradient, as training needs them.
#pragma once

#include "kernels/isa/functions.h"

namespace onnxseq {
namespace {

inline void activate(Activation activation, const float* x, const float* dy, Size size, float* y) {
  const auto with = [=](auto value, auto slope) ONNXSEQ_INLINE {
    for (Size k = 0; k < size; k += kLanes) {
      const Vec given = load(x + k, size - k);
      store(y + k, dy ? load(dy + k, size - k) * slope(given) : value(given), size - k);
    }
  };
  const Rectifiers r;
  const Exponentials e;
  switch (activation) {
    case Activation::kNone:
      return with([](Vec v) { return v; }, [](Vec) { return splat(1); });
    case Activation::kRelu:
      return with([&](Vec v) { return r.relu(v); }, [&](Vec v) { return r.relu_slope(v); });
    case Activation::kGelu:
      return with([&](Vec v) { return r.gelu(v); }, [&](Vec v) { return r.gelu_slope(v); });
    case Activation::kGeluTanh:
      return with([&](Vec v) { return e.gelu_tanh(v); }, [&](Vec v) { return e.gelu_tanh_slope(v); });
    case Activation::kSilu:
      return with([&](Vec v) { return e.silu(v); }, [&](Vec v) { return e.silu_slope(v); });
  }
}

}  // namespace
}  // namespace onnxseq
