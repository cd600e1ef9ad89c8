#include <cstdlib>
#include <stdexcept>
#include <string>

#include "kernels/microkernels.h"

namespace onnxseq {

namespace isa {
extern const Microkernels baseline, avx2, avx512, avx512vnni;
}

const Microkernels& choose_microkernels() {
  const char* setting = std::getenv("ONNXSEQ_MAX_ISA");
  const std::string limit = setting && *setting ? setting : "avx512vnni";
  if (limit != "avx512vnni" && limit != "avx512" && limit != "avx2" && limit != "baseline") {
    throw std::runtime_error("ONNXSEQ_MAX_ISA must be avx512vnni, avx512, avx2 or baseline, not '" +
                             limit + "'");
  }
#ifdef __x86_64__
#ifdef ONNXSEQ_EMULATE_AVX512
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  if (limit == "avx512vnni" && has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    return isa::avx512vnni;
  }
#endif
  if (limit != "avx2" && limit != "baseline" && has_avx512) return isa::avx512;
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return isa::avx2;
  }
#endif
  return isa::baseline;
}

}  // namespace onnxseq
