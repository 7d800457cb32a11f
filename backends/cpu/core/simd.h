// Loads and stores of SIMD vectors for every float dtype, and operations across their lanes.
#pragma once

#include "common/core/arithmetic.h"
#include "cpu/core/float16.h"
#include "cpu/core/vector_types.h"

namespace cvops::cpu {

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
#ifdef __aarch64__
  } else if constexpr (sizeof(T) == 4) {
    // GCC treats a memcpy of 16 bytes as an integer's, and may route it through two X registers.
    vst1q_f32(target, values);
#endif
  } else {
    std::memcpy(target, &values, sizeof(values));
  }
}

#ifdef __aarch64__
// NEON has no masked loads or stores, so these move the lanes [first, last) one at a time. A lane's
// number must be a constant, or the vector would take a detour through the stack.
template <typename V>
CVOPS_INLINE V load_lanes(const void* source, int first, int last) {
  V values{};
  using Lane = std::decay_t<decltype(values[0])>;
#pragma GCC unroll 4
  for (int i = 0; i < int(sizeof(V) / sizeof(Lane)); ++i) {
    if (i >= first && i < last) values[i] = read_as<Lane>(static_cast<const Lane*>(source) + i);
  }
  return values;
}

template <typename V>
CVOPS_INLINE void store_lanes(void* target, V values, int last) {
  using Lane = std::decay_t<decltype(values[0])>;
#pragma GCC unroll 4
  for (int i = 0; i < int(sizeof(V) / sizeof(Lane)); ++i) {
    const Lane value = values[i];
    if (i < last) std::memcpy(static_cast<Lane*>(target) + i, &value, sizeof(Lane));
  }
}
#endif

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
#elif defined(__aarch64__)
  if constexpr (sizeof(T) == 2) return decode(T{}, load_lanes<Uint16s>(source, 0, count));
  if constexpr (sizeof(T) == 4) return load_lanes<Floats>(source, 0, count);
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
#elif defined(__aarch64__)
  if constexpr (sizeof(T) == 2) return store_lanes(target, encode(T{}, values), count);
  if constexpr (sizeof(T) == 4) return store_lanes(target, values, count);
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
#elif defined(__aarch64__)
    if (__builtin_expect(last_ - first_ == kLanes<A>, true)) return load(source);
    return load_lanes<Vector<A>>(source, first_, last_);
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
#ifdef __aarch64__
  return vaddv_f32(vget_low_f32(values) + vget_high_f32(values));
#else
  return (values[0] + values[2]) + (values[1] + values[3]);
#endif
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
#if defined(__AVX2__)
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
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<A, float>) {
    const auto& [a, b, c, d] = vectors;
    return store(totals, load(totals) + Floats(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))));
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
#elif defined(__aarch64__)
  return lanes == 4 ? vaddvq_u32(uint32x4_t(mask) & uint32x4_t{1, 2, 4, 8})
                    : vaddvq_u64(uint64x2_t(mask) & uint64x2_t{1, 2});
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

#ifdef __aarch64__
// NEON's maximum propagates NaN by itself, so one instruction replaces two comparisons and two
// selects. It differs from them only in preferring 0 to -0.
using cvops::max_or_nan;
CVOPS_INLINE Floats max_or_nan(Floats a, Floats b) { return vmaxq_f32(a, b); }
#endif

// No lane may be NaN.
template <typename V>
CVOPS_INLINE auto horizontal_max(V values) {
  if constexpr (sizeof(V) > sizeof(FourFloats)) {
    FourFloats parts[sizeof(V) / sizeof(FourFloats)];
    std::memcpy(parts, &values, sizeof(V));
    for (const FourFloats part : parts) parts[0] = lanewise_max(part, parts[0]);
    return horizontal_max(parts[0]);
  } else if constexpr (sizeof(values[0]) == 4) {
#ifdef __aarch64__
    return vmaxvq_f32(values);
#else
    return lanewise_max(lanewise_max(values[0], values[2]), lanewise_max(values[1], values[3]));
#endif
  } else {
    return lanewise_max(values[0], values[1]);
  }
}

// ---- Register blocking over a row of channels

// Returns the pointer, but on Arm hides how it was computed. GCC then addresses a block's vectors
// by constant offsets from it, two to an LDP, where it would otherwise spend a register on each.
template <typename T>
CVOPS_INLINE T* as_base_address(T* pointer) {
#ifdef __aarch64__
  asm("" : "+r"(pointer));
#endif
  return pointer;
}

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

// The most vectors in a block, which leaves registers for the operands. NEON has many narrow
// registers, so it takes eight to spread a block's scalar work over as many channels as AVX2 does.
#ifdef __aarch64__
constexpr int kMaxBlockVectors = 8;
#else
constexpr int kMaxBlockVectors = 4;
#endif

// Calls body(block, first channel) for blocks that cover a row.
template <typename T, typename Body>
CVOPS_INLINE void for_each_block(int64_t channels, const Body& body) {
  constexpr int lanes = kLanes<T>;
  int64_t first = 0;
  for (; first + kMaxBlockVectors * lanes <= channels; first += kMaxBlockVectors * lanes)
    body(ChannelBlock<kMaxBlockVectors>{}, first);
  if constexpr (kMaxBlockVectors > 4) {
    if (first + 4 * lanes <= channels) body(ChannelBlock<4>{}, first), first += 4 * lanes;
  }
  const int vectors = (channels - first) / lanes, rest = channels % lanes;
  // A block of one vector costs nearly as much as one of two.
  if (vectors == 1 && rest) return body(ChannelBlock<2, true>{rest}, first);
  if (vectors == 3) body(ChannelBlock<3>{}, first);
  if (vectors == 2) body(ChannelBlock<2>{}, first);
  if (vectors == 1) body(ChannelBlock<1>{}, first);
  if (rest) body(ChannelBlock<1, true>{rest}, channels - rest);
}

}  // namespace cvops::cpu
