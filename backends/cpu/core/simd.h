// SIMD vectors as wide as this build's instruction set, with loads and stores for every float
// dtype. They are GCC's and Clang's vector extension types, so +, - and * work on them, also with a
// scalar operand.
#pragma once

#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/core/tensor.h"

// Lets the compiler vectorise the next loop without proving that its arrays are distinct.
#ifdef __clang__
#define CVOPS_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define CVOPS_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

// Keeps a function with a hot loop out of line, so that the loop has every register to itself.
#define CVOPS_NOINLINE __attribute__((noinline))
// Forces a lambda that is the body of a hot loop to be inlined.
#define CVOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace cvops::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef float FourFloats __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Uint32s __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Uint16s __attribute__((vector_size(kVectorBytes / 2)));

// The vector type in which data stored as T is computed.
template <typename T>
using Vector = std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>;
template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(Working<T>);

template <typename To>
CVOPS_INLINE To read_as(const void* source) {
  To result;
  std::memcpy(&result, source, sizeof(To));
  return result;
}

// x - 0 is x for every x, including -0, so this compiles to a plain broadcast.
template <typename A>
CVOPS_INLINE Vector<A> broadcast(A value) {
  return value - Vector<A>{};
}

CVOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

#ifdef __AVX2__
CVOPS_INLINE FourFloats multiply_add(FourFloats a, FourFloats b, FourFloats c) {
  return _mm_fmadd_ps(a, b, c);
}
#endif

// This is never fused, because float64 serves for checking and should round as plain PyTorch does.
CVOPS_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

// ---- Conversions between 16-bit floats and float32, rounding to nearest even

CVOPS_INLINE Uint32s widen(Uint16s bits) {
#if defined(__AVX512F__)
  return Uint32s(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  return Uint32s(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Uint32s);
#endif
}

CVOPS_INLINE Floats decode(BFloat16, Uint16s bits) { return Floats(widen(bits) << 16); }

CVOPS_INLINE Uint16s encode(BFloat16, Floats values) {
  const Uint32s bits = Uint32s(values);
  const Uint32s rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values == values ? rounded : Uint32s{} + 0x7fc0, Uint16s);
}

CVOPS_INLINE Floats decode(Half, Uint16s bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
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

// ---- Loads and stores, of whole vectors and of their first `count` lanes

template <typename T>
CVOPS_INLINE Vector<T> load(const T* source) {
  if constexpr (sizeof(T) == 2) {
    return decode(T{}, read_as<Uint16s>(source));
  } else {
    return read_as<Vector<T>>(source);
  }
}

template <typename T>
CVOPS_INLINE void store(T* target, Vector<T> values) {
  if constexpr (sizeof(T) == 2) {
    const Uint16s bits = encode(T{}, values);
    std::memcpy(target, &bits, sizeof(bits));
  } else {
    std::memcpy(target, &values, sizeof(values));
  }
}

// Loads the first `count` lanes. The other lanes are zero.
template <typename T>
CVOPS_INLINE Vector<T> load(const T* source, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2) return decode(T{}, Uint16s(_mm256_maskz_loadu_epi16(mask, source)));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, source);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(source, __m256i(Uint32s{0, 1, 2, 3, 4, 5, 6, 7} < uint32_t(count)));
  }
#endif
  T padded[kLanes<T>] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <typename T>
CVOPS_INLINE void store(T* target, Vector<T> values, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 2)
    return _mm256_mask_storeu_epi16(target, mask, __m256i(encode(T{}, values)));
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, mask, values);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    // This stores in pieces, because AMD's processors take dozens of cycles for a masked store.
    if (count == kLanes<T>) return store(target, values);
    __m128 rest = _mm256_castps256_ps128(values);
    if (count & 4) _mm_storeu_ps(target, rest), rest = _mm256_extractf128_ps(values, 1);
    if (count & 2) std::memcpy(target + (count & 4), &rest, 8), rest = _mm_movehl_ps(rest, rest);
    if (count & 1) _mm_store_ss(target + (count & 6), rest);
    return;
  }
#endif
  T padded[kLanes<T>];
  store(padded, values);
  std::memcpy(target, padded, count * sizeof(T));
}

// A masked load of the lanes [first, last). The other lanes are zero, and their memory is not
// touched.
template <typename A>
class LaneRange {
 public:
  CVOPS_INLINE LaneRange(int64_t first, int64_t last)
      : first_(first < 0           ? 0
               : first > kLanes<A> ? kLanes<A>
                                   : first),
        last_(last < first_      ? first_
              : last > kLanes<A> ? kLanes<A>
                                 : last) {}
  CVOPS_INLINE bool is_empty() const { return first_ == last_; }

  CVOPS_INLINE Vector<A> read(const A* source) const {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << last_) - (1u << first_), source);
#elif defined(__AVX2__)
    const Uint32s lanes{0, 1, 2, 3, 4, 5, 6, 7};
    return _mm256_maskload_ps(source, __m256i(lanes - first_ < uint32_t(last_ - first_)));
#else
    if (last_ - first_ == kLanes<A>) return load(source);
    Vector<A> values{};
    for (int lane = first_; lane < last_; ++lane) values[lane] = source[lane];
    return values;
#endif
  }

 private:
  int first_, last_;
};

// Copies `count` elements and converts their dtype.
template <typename From, typename To>
CVOPS_INLINE void convert(const From* source, To* target, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<To> <= count; i += kLanes<To>) store(target + i, load(source + i));
  if (i < count) store(target + i, load(source + i, count - i), count - i);
}

CVOPS_INLINE float horizontal_sum(FourFloats values) {
  return (values[0] + values[2]) + (values[1] + values[3]);
}

#ifdef __AVX2__
CVOPS_INLINE float horizontal_sum(Floats values) {
  FourFloats parts[kLanes<float> / 4];
  std::memcpy(parts, &values, sizeof(values));
  for (int i = 1; i < kLanes<float> / 4; ++i) parts[0] += parts[i];
  return horizontal_sum(parts[0]);
}
#endif

// Adds the horizontal sum of vectors[i] to totals[i], for four vectors at once.
template <typename A>
CVOPS_INLINE void add_lane_sums(const Vector<A> (&vectors)[4], A* totals) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<A, float>) {
    __m256 folded[4];
    for (int i = 0; i < 4; ++i) {
#ifdef __AVX512F__
      folded[i] = _mm512_extractf32x8_ps(vectors[i], 0) + _mm512_extractf32x8_ps(vectors[i], 1);
#else
      folded[i] = vectors[i];
#endif
    }
    // This transposes and adds in the same steps. Horizontal adds would take twice the
    // instructions.
    const auto& [a, b, c, d] = folded;
    const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const __m256 sums = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    const __m128 total = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    return _mm_storeu_ps(totals, _mm_loadu_ps(totals) + total);
  }
#endif
  for (int i = 0; i < 4; ++i) {
    A sum = 0;
    for (int lane = 0; lane < kLanes<A>; ++lane) sum += vectors[i][lane];
    totals[i] += sum;
  }
}

// ---- Comparing lanes

// Packs the result of a vector comparison into one bit per lane.
template <typename Mask>
CVOPS_INLINE unsigned movemask(Mask mask) {
  constexpr int lanes = sizeof(mask) / sizeof(mask[0]);
#if defined(__AVX512F__)
  return lanes == 16 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return lanes == 8 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  unsigned bits = 0;
  for (int i = 0; i < lanes; ++i) bits |= mask[i] & (1 << i);
  return bits;
#endif
}

template <typename Body>
CVOPS_INLINE void for_each_bit(unsigned bits, const Body& body) {
  for (; bits; bits &= bits - 1) body(__builtin_ctz(bits));
}

template <typename Mask, typename Body>
CVOPS_INLINE void for_each_true_lane(Mask mask, const Body& body) {
  for_each_bit(movemask(mask), body);
}

// In a lane where either value is NaN, the result is b's.
template <typename V>
CVOPS_INLINE V lanewise_max(V a, V b) {
  return a > b ? a : b;
}

// No lane may be NaN.
template <typename V>
CVOPS_INLINE auto horizontal_max(V values) {
  if constexpr (sizeof(V) > sizeof(FourFloats)) {
    FourFloats parts[sizeof(V) / sizeof(FourFloats)];
    std::memcpy(parts, &values, sizeof(V));
    for (const FourFloats part : parts) parts[0] = lanewise_max(part, parts[0]);
    return horizontal_max(parts[0]);
  } else if constexpr (sizeof(values[0]) == 4) {
    return lanewise_max(lanewise_max(values[0], values[2]), lanewise_max(values[1], values[3]));
  } else {
    return lanewise_max(values[0], values[1]);
  }
}

// ---- Register blocking over a row of channels

// A block of consecutive channels that fills `Vectors` vectors. If `Partial`, the block ends the
// row and its last vector has only `partial_lanes` lanes.
template <int Vectors, bool Partial = false>
struct ChannelBlock {
  static constexpr int kVectors = Vectors;
  int partial_lanes = 0;

  static constexpr bool is_partial(int vector) { return Partial && vector == Vectors - 1; }

  template <typename T>
  CVOPS_INLINE Vector<T> read(const T* first, int vector) const {
    const T* source = first + vector * kLanes<T>;
    return is_partial(vector) ? load(source, partial_lanes) : load(source);
  }

  template <typename T>
  CVOPS_INLINE void write(T* first, int vector, Vector<T> values) const {
    T* target = first + vector * kLanes<T>;
    is_partial(vector) ? store(target, values, partial_lanes) : store(target, values);
  }
};

// Calls body(block, first element) for each vector of a row of `count` elements.
template <typename T, typename Body>
CVOPS_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes<T> <= count; first += kLanes<T>) body(ChannelBlock<1>{}, first);
  if (first < count) body(ChannelBlock<1, true>{int(count - first)}, first);
}

// Calls body(block, first channel) for blocks that cover a row. A block has at most four vectors,
// which leaves registers for the operands.
template <typename T, typename Body>
CVOPS_INLINE void for_each_block(int64_t channels, const Body& body) {
  constexpr int lanes = kLanes<T>;
  int64_t first = 0;
  for (; first + 4 * lanes <= channels; first += 4 * lanes) body(ChannelBlock<4>{}, first);
  const int vectors = (channels - first) / lanes, rest = channels % lanes;
  // A block of one vector costs nearly as much as one of two.
  if (vectors == 1 && rest) return body(ChannelBlock<2, true>{rest}, first);
  if (vectors == 3) body(ChannelBlock<3>{}, first);
  if (vectors == 2) body(ChannelBlock<2>{}, first);
  if (vectors == 1) body(ChannelBlock<1>{}, first);
  if (rest) body(ChannelBlock<1, true>{rest}, channels - rest);
}

}  // namespace cvops::cpu
