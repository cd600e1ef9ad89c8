// Compiled for each instruction set that only adds an int8 dot product to another one.
#include "kernels/isa/multiply_int8.h"

namespace onnxseq::isa {

void ONNXSEQ_ISA(const Int8Product& p) { cover<Int8Tiles<Headroom::kNone, true>>(p); }

}  // namespace onnxseq::isa
