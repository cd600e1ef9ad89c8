#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <stdexcept>
#include <string>

#include "kernels/microkernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace onnxseq {

namespace isa {
extern const Microkernels baseline, avx2, avx512;
void avxvnni(const Int8Product&);
void avx512vnni(const Int8Product&);
void neondot(const Int8Product&);
}  // namespace isa

namespace {

constexpr const char* kBestFirst[] = {"avx512vnni", "avx512", "avxvnni", "avx2", "neondot", "baseline"};

template <void (*Multiply)(const Int8Product&)>
const Microkernels* with_dot_product(const Microkernels& base, const char* name) {
  static const Microkernels set = [&] {
    Microkernels changed = base;
    changed.name = name;
    changed.multiply_int8 = Multiply;
    return changed;
  }();
  return &set;
}

// Null unless this build has the set, and this processor runs it.
const Microkernels* usable(const std::string& name) {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ONNXSEQ_EMULATE
  const bool has_avx512 = true, has_avx512vnni = true, has_avxvnni = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool has_avx512vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned eax = 0, ebx, ecx, edx;
  [[maybe_unused]] const bool has_avxvnni =
      has_avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1u << 4);
#endif
  if (name == "avx512vnni" && has_avx512vnni) return with_dot_product<isa::avx512vnni>(isa::avx512, "avx512vnni");
  if (name == "avx512" && has_avx512) return &isa::avx512;
#ifdef ONNXSEQ_AVXVNNI
  if (name == "avxvnni" && has_avxvnni) return with_dot_product<isa::avxvnni>(isa::avx2, "avxvnni");
#endif
  if (name == "avx2" && has_avx2) return &isa::avx2;
#elif defined(ONNXSEQ_NEONDOT)
#ifdef __linux__
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dot = true;  // Every Apple processor has it.
#endif
  if (name == "neondot" && has_dot) return with_dot_product<isa::neondot>(isa::baseline, "neondot");
#endif
  return name == "baseline" ? &isa::baseline : nullptr;
}

}  // namespace

const Microkernels& choose_microkernels() {
  const char* setting = std::getenv("ONNXSEQ_MAX_ISA");
  const std::string limit = setting && *setting ? setting : kBestFirst[0];
  for (auto name = std::find(kBestFirst, std::end(kBestFirst), limit); name != std::end(kBestFirst); ++name) {
    if (const Microkernels* set = usable(*name)) return *set;
  }
  throw std::runtime_error(
      "ONNXSEQ_MAX_ISA must be avx512vnni, avx512, avxvnni, avx2, neondot or baseline, not '" + limit + "'");
}

}  // namespace onnxseq
