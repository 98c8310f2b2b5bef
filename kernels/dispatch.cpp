// Asks the CPU which instruction sets it has. This file is built for the oldest of them.

#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace paceline {

extern const Kernels kAvx512Vnni, kAvxVnni, kAvx2, kNeonDot, kNeon, kPortable;

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers, but not every compiler's
  // version of it knows F16C and AVX-VNNI.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
      found.push_back(&kAvx512Vnni);
    }
    if (avx_vnni) found.push_back(&kAvxVnni);
    found.push_back(&kAvx2);
  }
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeonDot);
#elif defined(__APPLE__)
  found.push_back(&kNeonDot);
#endif
  found.push_back(&kNeon);
#endif
  found.push_back(&kPortable);
  found.push_back(nullptr);
  return found;
}

}  // namespace

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> supported = detect();
  return supported.data();
}

}  // namespace paceline
