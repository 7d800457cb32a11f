// A rulebook with the empty entries of each row left out, which is the ELLPACK format of sparse
// matrices. A row is a list of 32-bit pairs, with the input row above the tap's bits. It is read in
// quads of 16 bytes. The last quad has at least one end mark, and nothing after it is written.
#pragma once

#include "common/sparse/geometry.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {

struct RowLists {
  static constexpr int kQuad = 4;
  // A list ends with one of these. The second says that its row has a bad site.
  static constexpr unsigned kEnd = unsigned(sparse::kNoPair), kBadEnd = unsigned(sparse::kBadSite);

  unsigned* pairs;
  unsigned stride;
  int tap_bits;

  RowLists(const Tensor& lists, int64_t taps)
      : pairs(lists.data<unsigned>()), stride(lists.sizes[1]), tap_bits(bits_for(taps - 1)) {}

  __device__ unsigned* of(unsigned row) const { return pairs + uint64_t(row) * stride; }
  __device__ unsigned pair(unsigned in_row, unsigned tap) const { return in_row << tap_bits | tap; }
  __device__ unsigned in_row(unsigned pair) const { return pair >> tap_bits; }
  __device__ unsigned tap(unsigned pair) const { return pair & ((1u << tap_bits) - 1); }
  __device__ static bool is_pair(unsigned entry) { return entry < kBadEnd; }
  __device__ static int end_marks(int count) { return kQuad - count % kQuad; }
};

}  // namespace cvops::cuda
