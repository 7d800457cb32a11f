// Rotates the orientation channels of features (ReDet) and of filters (S2ANet) on the CPU.
#include "common/rearrange/orientations.h"

#include <vector>

#include "common/core/indices.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// `input` and `output` are contiguous (boxes, features, orientations, bins), and `angles` is
// (boxes). Threads take features. A feature's orientations form one circular array, which is
// blended in contiguous pieces between the points where an index wraps, so that the loop
// vectorises.
CVOPS_KERNEL(blend_orientations, const Context& context, Arg<kFloat32Or64, 4> input,
             Arg<kWorking, 1> angles, Arg<kSame, 4> output, bool is_backward) {
  const int64_t features = input.sizes[1], bins = input.sizes[3], length = input.sizes[2] * bins;
  dispatch_working_type(input.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, input.sizes[0], features, 2 * input.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t box, int64_t first, int64_t last) {
        const Blend<A> blend(angles.data<A>()[box], input.sizes[2], is_backward);
        for (int64_t row = box * features + first; row < box * features + last; ++row) {
          const A* source = input.data<A>() + row * length;
          A* target = output.data<A>() + row * length;
          for (int64_t done = 0, count; done < length; done += count) {
            const int64_t first_source = (blend.first * bins + done) % length,
                          next_source = (first_source + bins) % length;
            count = length - std::max({done, first_source, next_source});
            CVOPS_INDEPENDENT_ITERATIONS
            for (int64_t i = 0; i < count; ++i)
              target[done + i] = blend.apply(source[first_source + i], source[next_source + i]);
          }
        }
      });
    });
  });
}

// `count` consecutive filters of one output channel, and the same filters in its first rotated
// copy.
template <typename A>
struct Filters {
  A *original, *turned;
  int64_t count, taps, rotations, rotation_stride;
};

// `sources` is (rotations, taps), and gives the tap that each tap of the result reads.
template <typename A>
void rotate_scalar(const Filters<A> f, const uint32_t* sources, bool is_backward) {
  if (is_backward) std::fill_n(f.original, f.count * f.taps, A(0));
  for (int64_t r = 0; r < f.rotations; ++r, sources += f.taps) {
    A* turned = f.turned + r * f.rotation_stride;
    for (int64_t i = 0; i < f.count * f.taps; i += f.taps) {
      for (int64_t tap = 0; tap < f.taps; ++tap) {
        is_backward ? f.original[i + tap] += turned[i + sources[tap]]
                    : turned[i + tap] = f.original[i + sources[tap]];
      }
    }
  }
}

constexpr int kMaxShuffledTaps = 16;  // this many taps fit in at most four registers

#if defined(__AVX2__) || defined(__aarch64__)
// Permutes up to kMaxShuffledTaps taps. It may read that many, even from a shorter filter.
CVOPS_INLINE Floats shuffled(const float* taps, const uint32_t* sources) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, read_as<__m512i>(sources), load(taps));
#elif defined(__aarch64__)
  // TBL selects bytes, so each tap's index becomes the indices of its four bytes.
  const Uint32s bytes = read_as<Uint32s>(sources) * 0x04040404 + 0x03020100;
  return Floats(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(taps)), uint8x16_t(bytes)));
#else
  const auto half = [&](int first) {
    return Floats(_mm256_permutevar8x32_ps(load(taps + first), read_as<__m256i>(sources)));
  };
  return read_as<Uint32s>(sources) < 8 ? half(0) : half(8);
#endif
}

// Rotates small filters with register permutes. The whole-vector accesses for one filter run over
// into the next filters, so the last few are left for rotate_scalar. Returns how many filters it
// has done.
template <bool IsBackward>
int64_t rotate_by_shuffles(const Filters<float> f, const uint32_t* sources) {
  const int64_t count = std::max<int64_t>(f.count - (kMaxShuffledTaps - 1) / f.taps, 0);
  for (int64_t i = 0; i < count * f.taps; i += f.taps) {
    for (int tap = 0; tap < kMaxShuffledTaps; tap += kLanes<float>) {
      Floats sum{};
      for (int64_t r = 0; r < f.rotations; ++r) {
        float* turned = f.turned + r * f.rotation_stride + i;
        const Floats moved =
            shuffled(IsBackward ? turned : f.original + i, sources + r * f.taps + tap);
        IsBackward ? void(sum += moved) : store(turned + tap, moved);
      }
      if (IsBackward) store(f.original + i + tap, sum);
    }
  }
  return count;
}
#endif

// `filters` is (outputs, inputs, orientations, height, width), and its last three axes are a
// filter's taps. `indices` is (orientations, height, width, rotations), and says where each
// rotation sends each tap, counting from 1. `turned` is (outputs, rotations, inputs, taps). All are
// contiguous.
//
// The forward pass writes `turned`. The backward pass reads it, and writes the sum over the
// rotations to `filters`. Threads take ranges of filters, so no two write to the same element.
CVOPS_KERNEL(active_rotated_filter, const Context& context, Arg<kFloat32Or64, 5> filters,
             Arg<kIndex, 4> indices, Arg<kSame, 4> turned, bool is_backward) {
  const int64_t rotations = turned.sizes[1], inputs = turned.sizes[2], taps = turned.sizes[3];
  if (taps == 0) return;
  std::vector<uint32_t> sources(rotations * taps + kMaxShuffledTaps);
  for (int64_t i = 0; i < taps * rotations; ++i) {
    const int64_t tap = i / rotations, target_tap = Indices(indices)[i] - 1;
    if (target_tap < 0 || target_tap >= taps) reject("an index names no tap");
    sources[i % rotations * taps + (is_backward ? tap : target_tap)] =
        is_backward ? target_tap : tap;
  }
  dispatch_working_type(filters.dtype, [&](auto number) {
    using A = decltype(number);
    parallel_region(context, filters.sizes[0], inputs, 2 * turned.numel(), [&](WorkQueue& queue) {
      queue.for_each_range([&](int64_t output, int64_t first, int64_t last) {
        const auto rest = [&] {
          return Filters<A>{filters.data<A>() + (output * inputs + first) * taps,
                            turned.data<A>() + (output * rotations * inputs + first) * taps,
                            last - first,
                            taps,
                            rotations,
                            inputs * taps};
        };
#if defined(__AVX2__) || defined(__aarch64__)
        if constexpr (std::is_same_v<A, float>) {
          const auto rotate = is_backward ? rotate_by_shuffles<true> : rotate_by_shuffles<false>;
          if (taps <= kMaxShuffledTaps) first += rotate(rest(), sources.data());
        }
#endif
        rotate_scalar(rest(), sources.data(), is_backward);
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
