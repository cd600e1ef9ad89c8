#pragma once

#include "kernels/threads.h"

namespace onnxseq {

// `ratio` is from 0 to 1.
Draws draws_for(int64_t seed, float ratio);

void drop(const Draws& draws, const float* x, Size size, float* y, Threads& threads);

}  // namespace onnxseq
