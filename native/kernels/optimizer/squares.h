#pragma once

#include "kernels/threads.h"

namespace onnxseq {

// Its bits do not depend on the threads.
float sum_of_squares(const float* x, Size size, Threads& threads);

}  // namespace onnxseq
