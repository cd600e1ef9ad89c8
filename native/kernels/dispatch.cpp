#include <cstdlib>
#include <stdexcept>
#include <string>

#include "kernels/microkernels.h"

namespace onnxseq {

namespace isa {
extern const Microkernels baseline, avx2, avx512;
}

const Microkernels& choose_microkernels() {
  const char* setting = std::getenv("ONNXSEQ_MAX_ISA");
  const std::string limit = setting && *setting ? setting : "avx512";
  if (limit != "avx512" && limit != "avx2" && limit != "baseline") {
    throw std::runtime_error("ONNXSEQ_MAX_ISA must be avx512, avx2 or baseline, not '" + limit + "'");
  }
#ifdef __x86_64__
#ifdef ONNXSEQ_EMULATE_AVX512
  if (limit == "avx512") return isa::avx512;
#endif
  if (limit == "avx512" && __builtin_cpu_supports("avx512f")) return isa::avx512;
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return isa::avx2;
  }
#endif
  return isa::baseline;
}

}  // namespace onnxseq
