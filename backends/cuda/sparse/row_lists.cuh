// A rulebook with the empty entries of each row left out, which is the ELLPACK format of sparse
// matrices. A row is a list of 32-bit pairs, with the input row above the tap's bits. It is read in
// quads of 16 bytes. The last quad has at least one end mark, and nothing after it is read.
#pragma once

#include "common/sparse/geometry.h"
#include "cuda/core/launch.cuh"

namespace cvops::cuda {

struct RowLists {
  static constexpr int kQuad = 4;
  // A list ends with one of these. The second says that its row has a bad site.
  static constexpr unsigned kEnd = unsigned(sparse::kNoPair), kBadEnd = unsigned(sparse::kBadSite);

  uint4* quads;
  unsigned row_stride, quad_stride;
  int tap_bits;

  // `lists` is (M, K / 4 + 1, 4). Short lists are stored by quad and then by row, so that adjacent
  // rows share sectors and the quads that few rows reach are never moved.
  RowLists(const Tensor& lists, int64_t taps)
      : quads(lists.data<uint4>()),
        row_stride(are_short(taps) ? 1 : lists.sizes[1]),
        quad_stride(are_short(taps) ? lists.sizes[0] : 1),
        tap_bits(bits_for(taps - 1)) {}

  static bool are_short(int64_t taps) { return taps <= kWarpSize; }
  __device__ uint4* first_quad(unsigned row) const { return quads + uint64_t(row) * row_stride; }
  __device__ unsigned& at(unsigned row, unsigned i) const {
    return reinterpret_cast<unsigned*>(first_quad(row) +
                                       uint64_t(i / kQuad) * quad_stride)[i % kQuad];
  }
  __device__ unsigned pair(unsigned in_row, unsigned tap) const { return in_row << tap_bits | tap; }
  __device__ unsigned in_row(unsigned pair) const { return pair >> tap_bits; }
  __device__ unsigned tap(unsigned pair) const { return pair & ((1u << tap_bits) - 1); }
  __device__ static bool is_pair(unsigned entry) { return entry < kBadEnd; }
  __device__ static int end_marks(int count) { return kQuad - count % kQuad; }
};

}  // namespace cvops::cuda
