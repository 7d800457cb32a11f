// Vectorised access to rows of channels. A group of consecutive lanes shares a row, and each lane
// loads up to 16 bytes of it.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

constexpr int kMaxLoadBytes = 16;

// A pack: `Width` consecutive channels in their stored type, which one instruction loads or stores.
template <typename T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  // The pack is held as whole words, so that the compiler keeps two 16-bit values in one register.
  using Word =
      std::conditional_t<Width == 1, T, std::conditional_t<sizeof(T) * Width == 8, uint2, uint4>>;
  Word word;

  // Returns the address `packs` packs after `first`. The offset has 32 bits, which makes the
  // address a single multiply-add.
  template <typename Stored>
  __device__ __forceinline__ static Stored* at(Stored* first, unsigned packs) {
    // The empty asm keeps the compiler from splitting `first` into a base and an offset again.
    asm("" : "+l"(first));
    __builtin_assume(__isGlobal(first));
    return first + uint64_t(packs) * Width;
  }

  __device__ __forceinline__ static Pack load(const T* source) {
    return {__ldg(reinterpret_cast<const Word*>(source))};
  }

  // A predicated load, which returns zeros if `wanted` is false.
  __device__ __forceinline__ static Pack load_if(bool wanted, const T* source) {
    if constexpr (std::is_same_v<Word, uint4>) {
      // This is PTX because, given C++, the compiler moves the address arithmetic under the
      // condition and triples it.
      uint4 word = {};
      asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
          : "l"(source), "r"(int(wanted)));
      return {word};
    } else {
      return wanted ? load(source) : Pack{};
    }
  }

  // This is a streaming store, so that results do not evict the inputs from L2.
  __device__ __forceinline__ static void store(T* target, const Working<T> (&values)[Width]) {
    Pack pack;
    for (int i = 0; i < Width; ++i) reinterpret_cast<T*>(&pack)[i] = T(values[i]);
    __stcs(reinterpret_cast<Word*>(target), pack.word);
  }

  __device__ __forceinline__ Working<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16> && Width > 1) {
      // Each half takes one instruction. The toolkit's conversion takes two for the upper half.
      const unsigned pair = reinterpret_cast<const unsigned*>(this)[i / 2];
      return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return Working<T>(reinterpret_cast<const T*>(this)[i]);
    }
  }
};

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A predicated load and store of two or four bytes. They are PTX because, given C++, the compiler
// branches around each access and waits for it.
template <typename T>
__device__ __forceinline__ T load_if(bool wanted, const T* source) {
  std::conditional_t<sizeof(T) == 2, uint16_t, unsigned> bits = 0;
  if constexpr (sizeof(T) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b16 %0, [%1]; }"
                 : "+h"(bits)
                 : "l"(source), "r"(int(wanted)));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
                 : "+r"(bits)
                 : "l"(source), "r"(int(wanted)));
  }
  return reinterpret_cast<T&>(bits);
}

template <typename T>
__device__ __forceinline__ void store_if(bool wanted, T* target, T value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(target),
                 "h"(reinterpret_cast<uint16_t&>(value)), "r"(int(wanted)));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(target),
                 "r"(reinterpret_cast<unsigned&>(value)), "r"(int(wanted)));
  }
}

template <int Width>
__device__ __forceinline__ void atomic_add(float* target, const float (&values)[Width]) {
  for (int i = 0; i < Width; ++i) atomicAdd(target + i, values[i]);
}

// Adds to 16 aligned bytes. An atomic instruction costs L2 the same for each sector that it
// touches, however few of its words it changes, so lanes 2i and 2i + 1 should share a sector.
__device__ __forceinline__ void atomic_add(float* target, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target), {values[0], values[1], values[2], values[3]});
#else
  // Four scalar atomics would touch the sector four times. So eight lanes that arrive together
  // transpose their values, and then each instruction serves one pair of them, a word to a lane.
  const unsigned lane = threadIdx.x % kWarpSize, active = __activemask();
  const int pair = lane / 2 % 4;
  float words[4] = {values[0], values[1], values[2], values[3]};
  for (int bit = 1; bit < 4; bit *= 2) {
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const float other = __shfl_xor_sync(active, pair & bit ? words[i] : words[i + bit], 2 * bit);
      words[i] = pair & bit ? other : words[i],
      words[i + bit] = pair & bit ? words[i + bit] : other;
    }
  }
  const bool is_complete = (active >> (lane & ~7) & 0xff) == 0xff;
  for (int i = 0; i < 4; ++i) {
    const auto served = reinterpret_cast<float*>(
        __shfl_sync(active, reinterpret_cast<uintptr_t>(target), 2 * i + lane % 2, 8));
    float* const address = is_complete ? served + pair : target + i;
    __builtin_assume(__isGlobal(address));
    atomicAdd(address, is_complete ? words[i] : values[i]);
  }
#endif
}

// How lanes share a row: `Lanes` lanes load `Width` channels each, and so cover kChannels at a
// time.
template <int Width, int Lanes>
struct RowLayout {
  static constexpr int kWidth = Width, kLanes = Lanes, kChannels = Width * Lanes;

  __device__ static int lane() { return threadIdx.x % Lanes; }

  template <typename Value>
  __device__ static Value shuffle(Value value, int lane) {
    return __shfl_sync(kFullMask, value, lane, Lanes);
  }
};

// Calls body with the RowLayout that suits these tensors. It has 16-byte loads if the row length
// and the alignment allow them, and no more lanes than a row fills. float64 is not tuned for speed,
// and gets a single layout.
template <typename T, typename Body>
void with_row_layout(int64_t channels, std::initializer_list<const void*> tensors, Body&& body) {
  if constexpr (!std::is_same_v<T, double>) {
    constexpr int width = kMaxLoadBytes / sizeof(T);
    bool wide = channels % width == 0;
    for (const void* data : tensors) wide &= reinterpret_cast<uintptr_t>(data) % kMaxLoadBytes == 0;
    if (wide && channels <= 2 * width) return body(RowLayout<width, 2>{});
    if (wide && channels <= 4 * width) return body(RowLayout<width, 4>{});
    if (wide) return body(RowLayout<width, 8>{});
  }
  body(RowLayout<1, 8>{});
}

}  // namespace cvops::cuda
