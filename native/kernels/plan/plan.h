#pragma once

#include <cstdint>

#include "kernels/microkernels.h"

namespace onnxseq {

// The Plan operator: first-fit-decreasing, in O(batch log batch). Lengths are not negative.
void plan_rows(const int64_t* lengths, Size batch, int64_t gap, int64_t* rows, int64_t* offsets);

}  // namespace onnxseq
