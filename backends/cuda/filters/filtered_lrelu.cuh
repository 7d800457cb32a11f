// The two filters of filtered_lrelu.cu, as a warp takes them down its strip step by step.
#pragma once

#include "common/filters/filtered_lrelu.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::resampling {

constexpr int kWarps = 4, kSide = 4, kStrip = kWarpSize * kSide;
using Fine = float[kSide][kSide];

struct Problem : FilteredRelu<float> {
  AnyFloat<float> type;
  void* result;
  float* sums;  // of each warp's results, if wanted
  int rows_a_warp;
  FastDivisor across, warps_a_plane;
  int64_t planes;
};

template <typename Value, int Tag = 0>
__device__ __forceinline__ Value& of_warp() {
  __shared__ Value all[kWarps];
  return all[threadIdx.x / kWarpSize];
}

// Taps wait in shared memory, in the order of their use, and leave the registers to the sums.
template <int Count>
struct alignas(16) Taps {
  float of[Count];
};

// Of seven pixels, a phase reads the middle five, and the first or else the last. Its taps are
// rotated so that this one comes first.
template <int Up, bool IsSquare, int Tag>
class Upsampler {
 public:
  static constexpr int kNew = kSide / Up, kWindow = kTapsAPhase + kNew;

  // At the fine grid's (top, left), and so many steps early.
  __device__ __forceinline__ Upsampler(const Problem& p, const Upsampling<float>& s, int64_t plane,
                                       int top, int left, int early)
      : s_(s), type_(p.type), bias_(s.bias ? s.bias[plane % p.channels] : 0) {
    const int first_y = s.phase_at(top, s.top, Up).pixel,
              first_x = s.phase_at(left, s.left, Up).pixel;
    const int x = first_x + lane_id();
    y_ = first_y + kTapsAPhase - early * kNew;
    line_ = static_cast<const char*>(s.maps) +
            ((plane * s.height + y_) * s.width + x) * size_of(type_.dtype);
    for (int k = 0; k < kLoads; ++k)
      columns_ |= ((k < kNew || lane_id() < kTapsAPhase) && unsigned(x + k * kWarpSize) < s.width)
                  << k;
    for (int r = 1; r < Up; ++r) {
      is_lower_[r] = s.phase_at(top + r, s.top, Up).pixel > first_y;
      is_later_[r] = s.phase_at(left + r, s.left, Up).pixel > first_x;
    }
    const auto tap = [&](int place, int padding, int first, int n) {
      const auto phase = s.phase_at(place, padding, Up);
      return phase.tap + Up * (phase.pixel > first ? (n + kTapsAPhase - 1) % kTapsAPhase : n);
    };
    CVOPS_ROLLED for (int i = lane_id(); i < kTaps; i += kWarpSize) {
      const int down =
          tap(top + i / kLength / kTapsAPhase, s.top, first_y, i / kLength % kTapsAPhase);
      const int across = tap(left + i % kLength / kTapsAPhase, s.left, first_x, i % kTapsAPhase);
      shared().taps.of[i] =
          IsSquare ? s.filter(down, across) * s.gain
          : i < kLength
              ? s.filter(across)
              : s.filter(tap(top + i % kLength / kTapsAPhase, s.top, first_y, i % kTapsAPhase)) *
                    s.gain;
    }
    ask();
  }

  // Takes in the next lines, and asks for those after.
  __device__ __forceinline__ void advance() {
    const int lane = lane_id();
    __syncwarp();
    // One branch on the dtype costs less than a choice for each pixel.
    const auto put = [&](AnyFloat<float> type) {
      for (int k = 0; k < kNew * kLoads; ++k)
        shared().lines[k / kLoads][k % kLoads * kWarpSize + lane] =
            on_map_ >> k & 1 ? type.value(asked_[k]) + bias_ : 0;
    };
    type_.dtype == Dtype::float16   ? put({Dtype::float16})
    : type_.dtype == Dtype::float32 ? put({Dtype::float32})
                                    : put({Dtype::bfloat16});
    __syncwarp();
    ask();
    const Taps<kLength> across = taps_of(0);
#pragma unroll
    for (int line = 0; line < kWindow; ++line) {
      if (line < kTapsAPhase) {
        for (int j = 0; j < kKept; ++j) lines_[line][j] = lines_[line + kNew][j];
        continue;
      }
      struct alignas(kNew * sizeof(float)) {
        float of[kWindow];
      } window;
      window = reinterpret_cast<decltype(window)&>(shared().lines[line - kTapsAPhase][lane * kNew]);
      for (int j = 0; j < kKept; ++j) {
        lines_[line][j] = IsSquare ? window.of[j % kWindow] : 0;
        for (int n = 0; n < kTapsAPhase && !IsSquare; ++n)
          lines_[line][j] += across.of[j % Up * kTapsAPhase + n] * pick(window.of, j, n, is_later_);
      }
    }
  }

  __device__ __forceinline__ void make(Fine& fine) const {
#pragma unroll
    for (int r = 0; r < Up; ++r) {
#pragma unroll
      for (int m = 0; m < kTapsAPhase; ++m) {
        const Taps<kLength> taps = taps_of(IsSquare ? r * kTapsAPhase + m : 1);
#pragma unroll
        for (int i = r; i < kSide; i += Up) {
          float line[kKept];
          for (int j = 0; j < kKept; ++j)
            line[j] = m == 0 && r > 0 && is_lower_[r] ? lines_[i / Up + kTapsAPhase][j]
                                                      : lines_[i / Up + m][j];
          for (int j = 0; j < kSide; ++j) {
            if (m == 0) fine[i][j] = 0;
            if constexpr (IsSquare) {
              for (int n = 0; n < kTapsAPhase; ++n)
                fine[i][j] += taps.of[j % Up * kTapsAPhase + n] * pick(line, j, n, is_later_);
            } else {
              fine[i][j] += taps.of[r * kTapsAPhase + m] * line[j];
            }
          }
        }
      }
    }
  }

 private:
  static constexpr int kLoads = kNew + 1, kKept = IsSquare ? kWindow : kSide;
  static constexpr int kLength = Up * kTapsAPhase, kTaps = kLength * (IsSquare ? kLength : 2);
  struct Shared {
    Taps<kTaps> taps;
    float lines[kNew][kLoads * kWarpSize];
  };
  __device__ static Shared& shared() { return of_warp<Shared, Tag>(); }

  // The nth pixel that fine column j reads.
  __device__ __forceinline__ static float pick(const float* pixels, int j, int n,
                                               const bool (&is_late)[Up]) {
    return n == 0 && j % Up > 0 && is_late[j % Up] ? pixels[j / Up + kTapsAPhase]
                                                   : pixels[j / Up + n];
  }

  // A row of the square; or else those across, and those down.
  __device__ __forceinline__ static Taps<kLength> taps_of(int row) {
    return reinterpret_cast<const Taps<kLength>*>(&shared().taps)[row];
  }

  __device__ __forceinline__ void ask() {
    on_map_ = 0;
    for (int i = 0; i < kNew; ++i, ++y_)
      on_map_ |= unsigned(y_) < s_.height ? columns_ << i * kLoads : 0;
    const auto load = [&](const auto* line) {
      for (int i = 0; i < kNew; ++i, line += s_.width) {
        for (int k = 0; k < kLoads; ++k) {
          if (on_map_ >> (i * kLoads + k) & 1) asked_[i * kLoads + k] = __ldg(line + k * kWarpSize);
        }
      }
      line_ = line;
    };
    type_.dtype == Dtype::float32 ? load(static_cast<const unsigned*>(line_))
                                  : load(static_cast<const uint16_t*>(line_));
  }

  const Upsampling<float>& s_;
  const AnyFloat<float>& type_;
  const void* line_;  // at this lane's first pixel of row y_
  float bias_, lines_[kWindow][kKept] = {};
  int y_;
  unsigned columns_ = 0, on_map_;  // a bit for each load
  bool is_lower_[Up] = {}, is_later_[Up] = {};
  unsigned asked_[kNew * kLoads] = {};
};

template <int Down, bool IsSquare>
class Downsampler {
 public:
  // A lane's results start at its own first column, and read those of the next lanes.
  static constexpr int kLength = Down * kTapsAPhase, kNew = kSide / Down,
                       kWindow = kLength + kSide - Down;
  static constexpr int kLanes = (kStrip - kWindow) / kSide + 1, kColumns = kLanes * kNew;
  static constexpr int kLag = kTapsAPhase - 1;  // rows of results behind the step's own

  __device__ __forceinline__ explicit Downsampler(const ResamplingFilter<float>& filter) {
    CVOPS_ROLLED for (int i = lane_id(); i < kLength * (IsSquare ? kLength : 1); i += kWarpSize)
        of_warp<Filter>()
            .rows[i / kLength]
            .of[i % kLength] = IsSquare ? filter(i / kLength, i % kLength) : filter(i);
  }

  __device__ __forceinline__ void add(const Fine& fine, float (&results)[kNew][kNew]) {
    for (int i = 0; i < kLag + kNew; ++i) {
      for (int j = 0; j < kKept; ++j) sums_[i][j] = i < kLag ? sums_[i + kNew][j] : 0;
    }
    if constexpr (IsSquare) {
      share(fine);
#pragma unroll
      for (int phase = 0; phase < Down; ++phase) {
        Window windows[kNew];
        for (int k = 0; k < kNew; ++k)
          windows[k] = window_of(Down * k + phase, fine[Down * k + phase]);
#pragma unroll
        for (int m = 0; m < kTapsAPhase; ++m) {
          const Taps<kLength> taps = of_warp<Filter>().rows[Down * m + phase];
          for (int k = 0; k < kNew; ++k) add_across(sums_[kLag + k - m], taps, windows[k]);
        }
      }
      for (int k = 0; k < kNew * kNew; ++k) results[k / kNew][k % kNew] = sums_[k / kNew][k % kNew];
    } else {
      const Taps<kLength> taps = of_warp<Filter>().rows[0];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        for (int m = 0; m < kTapsAPhase; ++m) {
          for (int j = 0; j < kSide; ++j)
            sums_[kLag + i / Down - m][j] += taps.of[Down * m + i % Down] * fine[i][j];
        }
      }
      share(reinterpret_cast<const float (&)[kNew][kSide]>(sums_));
      for (int k = 0; k < kNew; ++k) {
        for (float& result : results[k]) result = 0;
        add_across(results[k], taps, window_of(k, sums_[k]));
      }
    }
  }

 private:
  static constexpr int kKept = IsSquare ? kNew : kSide, kPacks = ceil_div(kWindow, kSide);
  using Window = Taps<kPacks * kSide>;
  struct Filter {
    Taps<kLength> rows[IsSquare ? kLength : 1];
  };
  struct Rows {
    float4 of[IsSquare ? kSide : kNew][kWarpSize + kPacks];
  };

  template <int Count>
  __device__ __forceinline__ static void share(const float (&rows)[Count][kSide]) {
    __syncwarp();
    for (int i = 0; i < Count; ++i)
      of_warp<Rows>().of[i][lane_id()] = {rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
    __syncwarp();
  }

  __device__ __forceinline__ static Window window_of(int row, const float (&own)[kSide]) {
    Window window{own[0], own[1], own[2], own[3]};
    for (int i = 1; i < kPacks; ++i)
      reinterpret_cast<float4*>(&window)[i] = of_warp<Rows>().of[row][lane_id() + i];
    return window;
  }

  __device__ __forceinline__ static void add_across(float (&sums)[kNew], const Taps<kLength>& taps,
                                                    const Window& window) {
    for (int t = 0; t < kLength; ++t) {
      for (int j = 0; j < kNew; ++j) sums[j] += taps.of[t] * window.of[j * Down + t];
    }
  }

  float sums_[kLag + kNew][kKept] = {};
};

}  // namespace cvops::cuda::resampling
