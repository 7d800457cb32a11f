// The upsampling and downsampling filters of filtered_lrelu.cu. Each is a sliding window that a
// warp moves down its strip, one step of four upsampled rows at a time.
#pragma once

#include "common/filters/filtered_lrelu.h"
#include "cuda/core/divisor.cuh"
#include "cuda/core/mixed_precision.cuh"
#include "cuda/core/warp.cuh"

namespace cvops::cuda::resampling {

constexpr int kWarps = 4, kTileSize = 4, kStripWidth = kWarpSize * kTileSize;
using LaneTile = float[kTileSize][kTileSize];

struct Problem : FilteredRelu<float> {
  FloatDecoder<float> type;
  void* result;
  float* sums;  // the sum of each warp's results, for the bias's gradient; may be null
  int rows_per_warp;
  // `across` is the number of strips in a plane.
  FastDivisor across, warps_per_plane;
  int64_t planes;
};

// Returns this warp's own Value in shared memory. `Tag` separates two uses of the same type.
template <typename Value, int Tag = 0>
__device__ __forceinline__ Value& warp_shared() {
  __shared__ Value all[kWarps];
  return all[threadIdx.x / kWarpSize];
}

// Filter taps are kept in shared memory, in the order of their use, which leaves the registers to
// the accumulators.
template <int Count>
struct alignas(16) Taps {
  float values[Count];
};

// Produces a lane's 4 x 4 tile of upsampled values at each step. `history_` holds the last input
// rows in registers. With a 1-D filter, they are already filtered along x.
//
// Along an axis, `Up` consecutive upsampled values use the filter's `Up` phases, and each reads six
// consecutive input pixels. Call the first value's pixels 0 to 5. Each other value reads either
// those or 1 to 6, depending on the padding (`is_shifted_x_` along x, `is_shifted_y_` along y). In
// the second case its taps are rotated, so that it reads 6, 1, 2, 3, 4, 5. Then only the first
// operand is selected at run time, and all register indices are constants.
template <int Up, bool Is2d, int Tag>
class Upsampler {
 public:
  static constexpr int kPerStep = kTileSize / Up, kWindow = kTapsPerPhase + kPerStep;

  // Starts at (top, left) of the upsampled grid, but `early` steps before it, to fill the history.
  __device__ __forceinline__ Upsampler(const Problem& p, const Upsampling<float>& s, int64_t plane,
                                       int top, int left, int early)
      : s_(s), type_(p.type), bias_(s.bias ? s.bias[plane % p.channels] : 0) {
    const int first_y = s.phase_at(top, s.top, Up).pixel,
              first_x = s.phase_at(left, s.left, Up).pixel;
    const int x = first_x + lane_id();
    y_ = first_y + kTapsPerPhase - early * kPerStep;
    next_row_ = static_cast<const char*>(s.maps) +
                ((plane * s.height + y_) * s.width + x) * size_of(type_.dtype);
    for (int k = 0; k < kLoads; ++k)
      columns_ |=
          ((k < kPerStep || lane_id() < kTapsPerPhase) && unsigned(x + k * kWarpSize) < s.width)
          << k;
    for (int r = 1; r < Up; ++r) {
      is_shifted_y_[r] = s.phase_at(top + r, s.top, Up).pixel > first_y;
      is_shifted_x_[r] = s.phase_at(left + r, s.left, Up).pixel > first_x;
    }
    const auto tap = [&](int position, int padding, int first, int n) {
      const auto phase = s.phase_at(position, padding, Up);
      return phase.tap + Up * (phase.pixel > first ? (n + kTapsPerPhase - 1) % kTapsPerPhase : n);
    };
    CVOPS_NO_UNROLL for (int i = lane_id(); i < kTaps; i += kWarpSize) {
      const int down =
          tap(top + i / kLength / kTapsPerPhase, s.top, first_y, i / kLength % kTapsPerPhase);
      const int across =
          tap(left + i % kLength / kTapsPerPhase, s.left, first_x, i % kTapsPerPhase);
      shared().taps.values[i] = Is2d          ? s.filter(down, across) * s.gain
                                : i < kLength ? s.filter(across)
                                              : s.filter(tap(top + i % kLength / kTapsPerPhase,
                                                             s.top, first_y, i % kTapsPerPhase)) *
                                                    s.gain;
    }
    load_next_rows();
  }

  // Moves the loaded input rows through shared memory into the history, and starts loading the next
  // rows.
  __device__ __forceinline__ void advance() {
    const int lane = lane_id();
    __syncwarp();
    // One branch on the dtype costs less than a select for each pixel.
    const auto put = [&](FloatDecoder<float> type) {
      for (int k = 0; k < kPerStep * kLoads; ++k)
        shared().input_rows[k / kLoads][k % kLoads * kWarpSize + lane] =
            on_map_ >> k & 1 ? type.value(loaded_[k]) + bias_ : 0;
    };
    type_.dtype == Dtype::float16   ? put({Dtype::float16})
    : type_.dtype == Dtype::float32 ? put({Dtype::float32})
                                    : put({Dtype::bfloat16});
    __syncwarp();
    load_next_rows();
    const Taps<kLength> across = taps_of(0);
#pragma unroll
    for (int input_row = 0; input_row < kWindow; ++input_row) {
      if (input_row < kTapsPerPhase) {
        for (int j = 0; j < kRowWidth; ++j)
          history_[input_row][j] = history_[input_row + kPerStep][j];
        continue;
      }
      struct alignas(kPerStep * sizeof(float)) {
        float values[kWindow];
      } window;
      window = reinterpret_cast<decltype(window)&>(
          shared().input_rows[input_row - kTapsPerPhase][lane * kPerStep]);
      for (int j = 0; j < kRowWidth; ++j) {
        history_[input_row][j] = Is2d ? window.values[j % kWindow] : 0;
        for (int n = 0; n < kTapsPerPhase && !Is2d; ++n)
          history_[input_row][j] +=
              across.values[j % Up * kTapsPerPhase + n] * pick(window.values, j, n, is_shifted_x_);
      }
    }
  }

  // Computes this lane's tile from the history.
  __device__ __forceinline__ void make(LaneTile& tile) const {
#pragma unroll
    for (int r = 0; r < Up; ++r) {
#pragma unroll
      for (int m = 0; m < kTapsPerPhase; ++m) {
        const Taps<kLength> taps = taps_of(Is2d ? r * kTapsPerPhase + m : 1);
#pragma unroll
        for (int i = r; i < kTileSize; i += Up) {
          float input_row[kRowWidth];
          for (int j = 0; j < kRowWidth; ++j)
            input_row[j] = m == 0 && r > 0 && is_shifted_y_[r] ? history_[i / Up + kTapsPerPhase][j]
                                                               : history_[i / Up + m][j];
          for (int j = 0; j < kTileSize; ++j) {
            if (m == 0) tile[i][j] = 0;
            if constexpr (Is2d) {
              for (int n = 0; n < kTapsPerPhase; ++n)
                tile[i][j] +=
                    taps.values[j % Up * kTapsPerPhase + n] * pick(input_row, j, n, is_shifted_x_);
            } else {
              tile[i][j] += taps.values[r * kTapsPerPhase + m] * input_row[j];
            }
          }
        }
      }
    }
  }

 private:
  static constexpr int kLoads = kPerStep + 1, kRowWidth = Is2d ? kWindow : kTileSize;
  static constexpr int kLength = Up * kTapsPerPhase, kTaps = kLength * (Is2d ? kLength : 2);
  struct Shared {
    Taps<kTaps> taps;
    float input_rows[kPerStep][kLoads * kWarpSize];
  };
  __device__ static Shared& shared() { return warp_shared<Shared, Tag>(); }

  // Returns the nth pixel that column j of the tile reads, in the rotated order of the taps.
  __device__ __forceinline__ static float pick(const float* pixels, int j, int n,
                                               const bool (&starts_later)[Up]) {
    return n == 0 && j % Up > 0 && starts_later[j % Up] ? pixels[j / Up + kTapsPerPhase]
                                                        : pixels[j / Up + n];
  }

  // Returns one row of a 2-D filter. For a 1-D filter, row 0 has the taps along x and row 1 those
  // along y.
  __device__ __forceinline__ static Taps<kLength> taps_of(int row) {
    return reinterpret_cast<const Taps<kLength>*>(&shared().taps)[row];
  }

  __device__ __forceinline__ void load_next_rows() {
    on_map_ = 0;
    for (int i = 0; i < kPerStep; ++i, ++y_)
      on_map_ |= unsigned(y_) < s_.height ? columns_ << i * kLoads : 0;
    const auto load = [&](const auto* input_row) {
      for (int i = 0; i < kPerStep; ++i, input_row += s_.width) {
        for (int k = 0; k < kLoads; ++k) {
          if (on_map_ >> (i * kLoads + k) & 1)
            loaded_[i * kLoads + k] = __ldg(input_row + k * kWarpSize);
        }
      }
      next_row_ = input_row;
    };
    type_.dtype == Dtype::float32 ? load(static_cast<const unsigned*>(next_row_))
                                  : load(static_cast<const uint16_t*>(next_row_));
  }

  const Upsampling<float>& s_;
  const FloatDecoder<float>& type_;
  const void* next_row_;  // points at this lane's first pixel of row y_
  float bias_, history_[kWindow][kRowWidth] = {};
  int y_;
  unsigned columns_ = 0, on_map_;  // bit masks of the loads that fall inside the map
  bool is_shifted_y_[Up] = {}, is_shifted_x_[Up] = {};
  unsigned loaded_[kPerStep * kLoads] = {};
};

// Takes a lane's 4 x 4 tile at each step, and returns the results that the tile completes. The
// unfinished sums stay in registers, and neighbouring lanes exchange columns through shared memory.
template <int Down, bool Is2d>
class Downsampler {
 public:
  // A lane's results start at its own first column, and also read the columns of the next lanes. So
  // only the first kLanes lanes produce results.
  static constexpr int kLength = Down * kTapsPerPhase, kPerStep = kTileSize / Down,
                       kWindow = kLength + kTileSize - Down;
  static constexpr int kLanes = (kStripWidth - kWindow) / kTileSize + 1,
                       kColumns = kLanes * kPerStep;
  static constexpr int kLag = kTapsPerPhase - 1;  // how many rows the results lag behind the input

  __device__ __forceinline__ explicit Downsampler(const ResamplingFilter<float>& filter) {
    CVOPS_NO_UNROLL for (int i = lane_id(); i < kLength * (Is2d ? kLength : 1); i += kWarpSize)
        warp_shared<Filter>()
            .rows[i / kLength]
            .values[i % kLength] = Is2d ? filter(i / kLength, i % kLength) : filter(i);
  }

  __device__ __forceinline__ void add(const LaneTile& tile, float (&results)[kPerStep][kPerStep]) {
    for (int i = 0; i < kLag + kPerStep; ++i) {
      for (int j = 0; j < kRowWidth; ++j) sums_[i][j] = i < kLag ? sums_[i + kPerStep][j] : 0;
    }
    if constexpr (Is2d) {
      stage_rows(tile);
#pragma unroll
      for (int phase = 0; phase < Down; ++phase) {
        Window windows[kPerStep];
        for (int k = 0; k < kPerStep; ++k)
          windows[k] = window_of(Down * k + phase, tile[Down * k + phase]);
#pragma unroll
        for (int m = 0; m < kTapsPerPhase; ++m) {
          const Taps<kLength> taps = warp_shared<Filter>().rows[Down * m + phase];
          for (int k = 0; k < kPerStep; ++k) filter_along_x(sums_[kLag + k - m], taps, windows[k]);
        }
      }
      for (int k = 0; k < kPerStep * kPerStep; ++k)
        results[k / kPerStep][k % kPerStep] = sums_[k / kPerStep][k % kPerStep];
    } else {
      const Taps<kLength> taps = warp_shared<Filter>().rows[0];
#pragma unroll
      for (int i = 0; i < kTileSize; ++i) {
        for (int m = 0; m < kTapsPerPhase; ++m) {
          for (int j = 0; j < kTileSize; ++j)
            sums_[kLag + i / Down - m][j] += taps.values[Down * m + i % Down] * tile[i][j];
        }
      }
      stage_rows(reinterpret_cast<const float (&)[kPerStep][kTileSize]>(sums_));
      for (int k = 0; k < kPerStep; ++k) {
        for (float& result : results[k]) result = 0;
        filter_along_x(results[k], taps, window_of(k, sums_[k]));
      }
    }
  }

 private:
  static constexpr int kRowWidth = Is2d ? kPerStep : kTileSize,
                       kPacks = ceil_div(kWindow, kTileSize);
  using Window = Taps<kPacks * kTileSize>;
  struct Filter {
    Taps<kLength> rows[Is2d ? kLength : 1];
  };
  struct Rows {
    float4 values[Is2d ? kTileSize : kPerStep][kWarpSize + kPacks];
  };

  template <int Count>
  __device__ __forceinline__ static void stage_rows(const float (&rows)[Count][kTileSize]) {
    __syncwarp();
    for (int i = 0; i < Count; ++i)
      warp_shared<Rows>().values[i][lane_id()] = {rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
    __syncwarp();
  }

  __device__ __forceinline__ static Window window_of(int row,
                                                     const float (&lane_values)[kTileSize]) {
    Window window{lane_values[0], lane_values[1], lane_values[2], lane_values[3]};
    for (int i = 1; i < kPacks; ++i)
      reinterpret_cast<float4*>(&window)[i] = warp_shared<Rows>().values[row][lane_id() + i];
    return window;
  }

  __device__ __forceinline__ static void filter_along_x(float (&sums)[kPerStep],
                                                        const Taps<kLength>& taps,
                                                        const Window& window) {
    for (int t = 0; t < kLength; ++t) {
      for (int j = 0; j < kPerStep; ++j) sums[j] += taps.values[t] * window.values[j * Down + t];
    }
  }

  float sums_[kLag + kPerStep][kRowWidth] = {};
};

}  // namespace cvops::cuda::resampling
