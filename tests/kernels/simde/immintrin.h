// Stands in for the compiler's header, so that a CPU with only AVX2 can run the VNNI kernels.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include_next <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstring>

// SIMDe 0.7 lacks these. Each is its 256-bit form, twice; the kernels' masks are always full.
template <class Result, class Half, class Input, class Convert>
static inline Result on_both_halves(Input input, Convert convert) {
  Half halves[2];
  std::memcpy(halves, &input, sizeof halves);
  const decltype(convert(halves[0])) converted[2] = {convert(halves[0]), convert(halves[1])};
  Result result;
  std::memcpy(&result, converted, sizeof result);
  return result;
}

#define _mm512_maskz_cvtph_ps(mask, x) \
  on_both_halves<__m512, __m128i>(x, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_maskz_cvtepu16_epi32(mask, x) \
  on_both_halves<__m512i, __m128i>(x, [](__m128i half) { return _mm256_cvtepu16_epi32(half); })

// SIMDe's own is a multiply and then an add, which rounds twice.
static inline __m512 fused_multiply_add(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps fused_multiply_add

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
