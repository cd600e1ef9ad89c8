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

#ifdef __x86_64__
// Read from CPUID, since not every toolchain links what __builtin_cpu_supports needs.
struct Extensions {
  bool avx2 = false, avxvnni = false, avx512 = false, avx512vnni = false;

  Extensions() {
    const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
    unsigned eax, ebx, ecx, edx, saved_state;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA)) return;
    // The system must also save the wider registers when it switches threads.
    constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6, kAvxVnni = 1u << 4;
    __asm__("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
    if (!has(saved_state, kAvxState) || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
    avx2 = has(ebx, bit_AVX2);
    avx512 = has(saved_state, kAvx512State) && has(ebx, bit_AVX512F | bit_AVX512BW);
    avx512vnni = avx512 && has(ecx, bit_AVX512VNNI);
    avxvnni = avx2 && eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has(eax, kAvxVnni);
  }
};
#endif

// Null unless this build has the set, and this processor runs it.
const Microkernels* usable(const std::string& name) {
#ifdef __x86_64__
  static const Extensions found;  // A virtual machine traps each CPUID.
  Extensions has = found;
#ifdef ONNXSEQ_EMULATE
  has.avx512 = has.avx512vnni = true, has.avxvnni = has.avx2;
#endif
  if (name == "avx512vnni" && has.avx512vnni) return with_dot_product<isa::avx512vnni>(isa::avx512, "avx512vnni");
  if (name == "avx512" && has.avx512) return &isa::avx512;
#ifdef ONNXSEQ_AVXVNNI
  if (name == "avxvnni" && has.avxvnni) return with_dot_product<isa::avxvnni>(isa::avx2, "avxvnni");
#endif
  if (name == "avx2" && has.avx2) return &isa::avx2;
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
