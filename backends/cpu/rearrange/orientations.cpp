// Turning the orientation channels of features and of filters.
#include "common/rearrange/orientations.h"

#include <vector>

#include "common/core/indices.h"
#include "cpu/core/parallel.h"
#include "cpu/core/simd.h"

namespace cvops::cpu {
namespace {

// (K, features, O, bins). A feature's orientations are one array, read round its end in stretches.
CVOPS_KERNEL(blend_orientations, const Context& context, Arg<kWideFloat, 4> input,
             Arg<kWorking, 1> angles, Arg<kSame, 4> output, bool is_backward) {
  const int64_t features = input.sizes[1], bins = input.sizes[3], length = input.sizes[2] * bins;
  with_working_type(input.dtype, [&](auto number) {
    using A = decltype(number);
    in_parallel(context, input.sizes[0], features, 2 * input.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t box, int64_t first, int64_t last) {
        const Blend<A> blend(angles.data<A>()[box], input.sizes[2], is_backward);
        for (int64_t row = box * features + first; row < box * features + last; ++row) {
          const A* source = input.data<A>() + row * length;
          A* target = output.data<A>() + row * length;
          for (int64_t done = 0, count; done < length; done += count) {
            const int64_t own = (blend.first * bins + done) % length, next = (own + bins) % length;
            count = length - std::max({done, own, next});
            CVOPS_INDEPENDENT_ITERATIONS
            for (int64_t i = 0; i < count; ++i)
              target[done + i] = blend.of(source[own + i], source[next + i]);
          }
        }
      });
    });
  });
}

// Some filters of one output, and the same in its first turned copy.
template <typename A>
struct Filters {
  A *plain, *turned;
  int64_t count, taps, turns, turn_stride;
};

// `sources` is (R, L): the tap that each tap of the result reads.
template <typename A>
void turn_by_taps(const Filters<A> f, const uint32_t* sources, bool is_backward) {
  if (is_backward) std::fill_n(f.plain, f.count * f.taps, A(0));
  for (int64_t r = 0; r < f.turns; ++r, sources += f.taps) {
    A* turned = f.turned + r * f.turn_stride;
    for (int64_t i = 0; i < f.count * f.taps; i += f.taps) {
      for (int64_t tap = 0; tap < f.taps; ++tap) {
        is_backward ? f.plain[i + tap] += turned[i + sources[tap]]
                    : turned[i + tap] = f.plain[i + sources[tap]];
      }
    }
  }
}

constexpr int kShuffled = 16;  // taps, which one or two registers hold

#ifdef __AVX2__
// Of up to kShuffled taps. It may read that many.
CVOPS_INLINE Floats shuffled(const float* taps, const uint32_t* sources) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(0xffff, read_as<__m512i>(sources), load(taps));
#else
  const auto half = [&](int first) {
    return Floats(_mm256_permutevar8x32_ps(load(taps + first), read_as<__m256i>(sources)));
  };
  return read_as<Words>(sources) < 8 ? half(0) : half(8);
#endif
}

// Each filter spills into the next ones, so the last few are left. Returns how many it did.
template <bool IsBackward>
int64_t turn_by_shuffles(const Filters<float> f, const uint32_t* sources) {
  const int64_t count = std::max<int64_t>(f.count - (kShuffled - 1) / f.taps, 0);
  for (int64_t i = 0; i < count * f.taps; i += f.taps) {
    for (int tap = 0; tap < kShuffled; tap += kLanes<float>) {
      Floats sum{};
      for (int64_t r = 0; r < f.turns; ++r) {
        float* turned = f.turned + r * f.turn_stride + i;
        const Floats moved =
            shuffled(IsBackward ? turned : f.plain + i, sources + r * f.taps + tap);
        IsBackward ? void(sum += moved) : store(turned + tap, moved);
      }
      if (IsBackward) store(f.plain + i + tap, sum);
    }
  }
  return count;
}
#endif

// Filters are (P, Q, L), their turned copies (P, R, Q, L), and indices (L, R).
CVOPS_KERNEL(active_rotated_filter, const Context& context, Arg<kWideFloat, 5> filters,
             Arg<kIndex, 4> indices, Arg<kSame, 4> turned, bool is_backward) {
  const int64_t turns = turned.sizes[1], inputs = turned.sizes[2], taps = turned.sizes[3];
  if (taps == 0) return;
  std::vector<uint32_t> sources(turns * taps + kShuffled);
  for (int64_t i = 0; i < taps * turns; ++i) {
    const int64_t tap = i / turns, place = Indices(indices)[i] - 1;
    if (place < 0 || place >= taps) reject("an index names no tap");
    sources[i % turns * taps + (is_backward ? tap : place)] = is_backward ? place : tap;
  }
  with_working_type(filters.dtype, [&](auto number) {
    using A = decltype(number);
    in_parallel(context, filters.sizes[0], inputs, 2 * turned.numel(), [&](WorkQueue& queue) {
      queue.take([&](int64_t output, int64_t first, int64_t last) {
        const auto rest = [&] {
          return Filters<A>{filters.data<A>() + (output * inputs + first) * taps,
                            turned.data<A>() + (output * turns * inputs + first) * taps,
                            last - first,
                            taps,
                            turns,
                            inputs * taps};
        };
#ifdef __AVX2__
        if constexpr (std::is_same_v<A, float>) {
          const auto turn = is_backward ? turn_by_shuffles<true> : turn_by_shuffles<false>;
          if (taps <= kShuffled) first += turn(rest(), sources.data());
        }
#endif
        turn_by_taps(rest(), sources.data(), is_backward);
      });
    });
  });
}

}  // namespace
}  // namespace cvops::cpu
