// Rows of channels, each shared by a group of neighbouring lanes that load 16 bytes apiece.
#pragma once

#include "cuda/core/launch.cuh"

namespace cvops::cuda {

constexpr int kMaxLoadBytes = 16;

// Width consecutive channels as they are stored, moved by one instruction.
template <typename T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  // Whole words, so that the compiler keeps two 16-bit values in a register.
  using Word =
      std::conditional_t<Width == 1, T, std::conditional_t<sizeof(T) * Width == 8, uint2, uint4>>;
  Word word;

  // Offsets count packs in 32 bits, which makes an address a single multiply-add.
  template <typename Stored>
  __device__ __forceinline__ static Stored* at(Stored* first, unsigned packs) {
    asm("" : "+l"(first));  // or the compiler takes `first` apart again
    __builtin_assume(__isGlobal(first));
    return first + uint64_t(packs) * Width;
  }

  __device__ __forceinline__ static Pack load(const T* source) {
    return {__ldg(reinterpret_cast<const Word*>(source))};
  }

  // Zeros if not wanted.
  __device__ __forceinline__ static Pack load_if(bool wanted, const T* source) {
    if constexpr (std::is_same_v<Word, uint4>) {
      // In C++, the compiler moves the address arithmetic under the condition and triples it.
      uint4 word = {};
      asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(word.x), "+r"(word.y), "+r"(word.z), "+r"(word.w)
          : "l"(source), "r"(int(wanted)));
      return {word};
    } else {
      return wanted ? load(source) : Pack{};
    }
  }

  // Streamed, so that results do not push the inputs out of L2.
  __device__ __forceinline__ static void store(T* target, const Working<T> (&values)[Width]) {
    Pack pack;
    for (int i = 0; i < Width; ++i) reinterpret_cast<T*>(&pack)[i] = T(values[i]);
    __stcs(reinterpret_cast<Word*>(target), pack.word);
  }

  __device__ __forceinline__ Working<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16> && Width > 1) {
      // One instruction each; the library's conversion takes two for the upper half.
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

// These two move two or four bytes. In C++, the compiler branches around each, and waits for it.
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

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
__device__ __forceinline__ void atomic_add(float* target, const float (&values)[4]) {
  atomicAdd(reinterpret_cast<float4*>(target), {values[0], values[1], values[2], values[3]});
}
#endif

// A group of Lanes lanes covers kChannels of a row at a time.
template <int Width, int Lanes>
struct RowLayout {
  static constexpr int kWidth = Width, kLanes = Lanes, kChannels = Width * Lanes;

  __device__ static int lane() { return threadIdx.x % Lanes; }

  template <typename Value>
  __device__ static Value shuffle(Value value, int lane) {
    return __shfl_sync(kFullMask, value, lane, Lanes);
  }
};

// Calls body with the layout that suits these tensors' rows: wide loads if length and alignment
// allow, and no more lanes than a row fills. float64 is for checking, and gets one layout.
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
