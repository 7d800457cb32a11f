// Converts SIMD vectors between the 16-bit floats and float32, rounding to nearest even.
#pragma once

#include "cpu/core/vector_types.h"

namespace cvops::cpu {

CVOPS_INLINE Uint32s widen(Uint16s bits) {
#if defined(__AVX512F__)
  return Uint32s(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  return Uint32s(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Uint32s);
#endif
}

CVOPS_INLINE Floats decode(BFloat16, Uint16s bits) {
#ifdef __aarch64__
  return Floats(vshll_n_u16(bits, 16));
#else
  return Floats(widen(bits) << 16);
#endif
}

CVOPS_INLINE Uint16s encode(BFloat16, Floats values) {
#ifdef __aarch64__
  // BFCVTN needs ARMv8.6. ADDHN adds and keeps the upper halves, and `is_odd` is 0 or -1.
  const Uint32s bits = values == values ? Uint32s(values) : Uint32s{} + 0x7fc00000;
  const Uint32s is_odd = vtstq_u32(bits, vdupq_n_u32(0x10000));
  return vaddhn_u32(bits, 0x7fff - is_odd);
#else
  const Uint32s bits = Uint32s(values);
  const Uint32s rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values == values ? rounded : Uint32s{} + 0x7fc0, Uint16s);
#endif
}

CVOPS_INLINE Floats decode(Half, Uint16s bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(bits));
#else
  // Exponents are biased by 15 and by 127, and float32 has 13 more bits of fraction.
  const Uint32s sign = (widen(bits) & 0x8000) << 16, magnitude = widen(bits) & 0x7fff;
  const Uint32s normal = (magnitude << 13) + (112 << 23);
  const Uint32s subnormal = Uint32s(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Uint32s finite = magnitude < 0x400 ? subnormal : normal;
  return Floats(sign | (magnitude >= 0x7c00 ? normal | 0x7f800000 : finite));
#endif
}

CVOPS_INLINE Uint16s encode(Half, Floats values) {
#if defined(__AVX512F__)
  return Uint16s(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Uint16s(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return vreinterpret_u16_f16(vcvt_f16_f32(values));
#else
  const Uint32s sign = Uint32s(values) >> 16 & 0x8000, bits = Uint32s(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Uint32s normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // One ulp of 0.5 is 2^-24, the spacing of subnormal float16 values, so the addition does the
  // rounding.
  const Uint32s subnormal = Uint32s(magnitude + 0.5f) - Uint32s(broadcast(0.5f));
  const Uint32s finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Uint32s special = magnitude == magnitude ? Uint32s{} + 0x7c00 : Uint32s{} + 0x7e00;
  return __builtin_convertvector(sign | (magnitude < 0x1p16f ? finite : special), Uint16s);
#endif
}

}  // namespace cvops::cpu
