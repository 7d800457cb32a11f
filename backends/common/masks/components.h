// Finds the connected components of masks, by a lock-free union-find over runs of pixels. A run is
// a longest series of set bits within one 32-pixel word of a row. README.md lists the steps.
#pragma once

#include <climits>
#include <cstring>

#include "common/core/portable.h"

namespace CVOPS_BACKEND {
namespace {

constexpr int kWordBits = 32;
constexpr Dtypes kByte = kBool | kUint8 | only(Dtype::int8);

// The argument of the first two must not be 0.
#ifdef __CUDACC__
__device__ inline int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }
__device__ inline int highest_bit(unsigned bits) { return kWordBits - 1 - __clz(bits); }
__device__ inline void add_atomically(int* target, int value) { atomicAdd(target, value); }
#else
inline int lowest_bit(unsigned bits) { return __builtin_ctz(bits); }
inline int highest_bit(unsigned bits) { return kWordBits - 1 - __builtin_clz(bits); }
inline void add_atomically(int* target, int value) {
  __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
}
#endif

// Returns a bit for each of `count` bytes that is not 0.
CVOPS_DEVICE inline unsigned packed(const uint8_t* pixels, int count) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  unsigned bits = 0;
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    uint64_t bytes;
    memcpy(&bytes, pixels + i, 8);
    // The sum carries into the top bit of each byte that has another bit set. The product then
    // gathers those eight bits in its top byte.
    const uint64_t tops = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
    bits |= unsigned(tops * 0x0002040810204081 >> 56) << i;
  }
  for (; i < count; ++i) bits |= unsigned(pixels[i] != 0) << i;
  return bits;
}

struct Component {
  int label, area;
};

// The rows of all masks are numbered in sequence. Two runs cannot start in the same pair of pixels,
// so a run's node is the number of that pair, which keeps the nodes in raster order.
struct Forest {
  int height, width, words, pairs;  // The last two count those of one row.
  unsigned* bits;
  int* parents;  // In the end, a root has its label here.
  int* areas;    // In the end, a root has its area here, and any other node ~root.

  CVOPS_DEVICE unsigned word_at(int64_t row, int word) const {
    return word < 0 || word >= words ? 0 : bits[row * words + word];
  }
  CVOPS_DEVICE int pixels_in(int word) const {
    return word + 1 < words ? kWordBits : width - word * kWordBits;
  }

  // Returns the node of the run that holds the set pixel at column x.
  CVOPS_DEVICE int node_at(int64_t row, int x) const {
    const int word = x / kWordBits;
    const unsigned gaps = ~bits[row * words + word] & ((1u << x % kWordBits) - 1);
    return row * pairs + (word * kWordBits + (gaps ? highest_bit(gaps) + 1 : 0)) / 2;
  }

  // Calls body(node, first column, length) for each run of a word.
  template <typename Body>
  CVOPS_DEVICE void for_each_run(int64_t row, int word, const Body& body) const {
    const unsigned set = bits[row * words + word];
    for (unsigned firsts = set & ~(set << 1), lasts = set & ~(set >> 1); firsts;
         firsts &= firsts - 1, lasts &= lasts - 1) {
      const int first = lowest_bit(firsts), x = word * kWordBits + first;
      body(int(row * pairs + x / 2), x, lowest_bit(lasts) - first + 1);
    }
  }

  // This halves the path as it goes. A stale parent is still an ancestor, so races do no harm.
  CVOPS_DEVICE int root_of(int node) const {
    for (int parent; (parent = load_relaxed(parents + node)) != node;) {
      const int grandparent = load_relaxed(parents + parent);
      if (grandparent == parent) return parent;
      store_relaxed(parents + node, grandparent);
      node = grandparent;
    }
    return node;
  }

  // Hangs the higher root under the lower. If another thread has moved it first, it follows.
  CVOPS_DEVICE void unite(int a, int b) const {
    for (a = root_of(a), b = root_of(b); a != b;) {
      const int low = a < b ? a : b, high = a < b ? b : a;
      const int parent = atomic_cas(reinterpret_cast<unsigned*>(parents + high), high, low);
      if (parent == high) return;
      a = root_of(parent), b = low;
    }
  }

  CVOPS_DEVICE void unite_with_row_above(int64_t row, int word, bool joins_corners) const {
    const unsigned here = word_at(row, word), above = word_at(row - 1, word);
    if (!here) return;
    // These return the left or the right neighbour of each of the word's pixels.
    const auto left = [&](int64_t y) { return word_at(y, word) << 1 | word_at(y, word - 1) >> 31; };
    const auto right = [&](int64_t y) {
      return word_at(y, word) >> 1 | word_at(y, word + 1) << 31;
    };
    // Two runs that touch need only one union. It is made at the first pixel where they share a
    // side, or else at the corner where they meet.
    const unsigned sides = here & above & ~(left(row) & left(row - 1));
    const unsigned open = joins_corners ? here & ~above : 0;
    const unsigned to_left = open & ~left(row) & left(row - 1);
    const unsigned to_right = open & ~right(row) & right(row - 1);
    CVOPS_NO_UNROLL for (int shift = -1; shift <= 1; ++shift) {
      for (unsigned rest = shift < 0 ? to_left : shift ? to_right : sides; rest; rest &= rest - 1) {
        const int x = word * kWordBits + lowest_bit(rest);
        unite(node_at(row, x), node_at(row - 1, x + shift));
      }
    }
  }

  // This is valid once find_components has returned.
  CVOPS_DEVICE Component component_of(int node) const {
    const int root = areas[node] < 0 ? ~areas[node] : node;
    return {parents[root], areas[root]};
  }
};

// Returns the number of ints of scratch that find_components needs for `masks` (B, H, W).
int64_t scratch_size(const Tensor& masks) {
  const int64_t height = masks.sizes[1], width = masks.sizes[2], rows = masks.sizes[0] * height;
  const int64_t words = ceil_div(width, kWordBits), pairs = ceil_div(width, 2);
  if (height * width > INT_MAX || rows * pairs > INT_MAX)
    reject("a mask has 2^31 pixels or more, or the batch has as many pairs of them");
  return 2 * rows * (words + pairs);
}

// `masks` is (B, H, W) and contiguous. The result points into `scratch`.
Forest find_components(const Context& context, const Tensor& masks, bool joins_corners,
                       int* scratch) {
  const int64_t height = masks.sizes[1], width = masks.sizes[2], rows = masks.sizes[0] * height;
  const int64_t words = ceil_div(width, kWordBits), pairs = ceil_div(width, 2);
  int *counts = scratch, *bits = counts + rows * words, *parents = bits + rows * words;
  const Forest forest{int(height),
                      int(width),
                      int(words),
                      int(pairs),
                      reinterpret_cast<unsigned*>(bits),
                      parents,
                      parents + rows * pairs};
  const uint8_t* pixels = masks.data<uint8_t>();

  for_each(context, rows, words, [=] CVOPS_DEVICE(int64_t row, int64_t word) {
    forest.bits[row * words + word] =
        packed(pixels + row * width + word * kWordBits, forest.pixels_in(word));
  });
  for_each(context, rows, words, [=] CVOPS_DEVICE(int64_t row, int64_t word) {
    forest.for_each_run(row, word, [&](int node, int x, int) {
      const bool goes_on = x % kWordBits == 0 && forest.word_at(row, word - 1) >> 31;
      forest.parents[node] = goes_on ? forest.node_at(row, x - 1) : node;
      forest.areas[node] = 0;
    });
  });
  for_each(context, rows, words, [=] CVOPS_DEVICE(int64_t row, int64_t word) {
    if (int(row) % forest.height) forest.unite_with_row_above(row, word, joins_corners);
  });
  for_each(context, rows, words, [=] CVOPS_DEVICE(int64_t row, int64_t word) {
    // Consecutive runs with the same root share one atomic addition.
    int count = 0, pending_root = 0, pending_area = 0;
    forest.for_each_run(row, word, [&](int node, int, int length) {
      const int root = forest.root_of(node);
      if (root == node) {
        ++count;
      } else {
        forest.areas[node] = ~root;
      }
      if (pending_area && root != pending_root)
        add_atomically(forest.areas + pending_root, pending_area), pending_area = 0;
      pending_root = root, pending_area += length;
    });
    if (pending_area) add_atomically(forest.areas + pending_root, pending_area);
    counts[row * words + word] = count;
  });
  inclusive_scan(context, counts, rows * words);
  for_each(context, rows, words, [=] CVOPS_DEVICE(int64_t row, int64_t word) {
    const auto roots_before = [&](int64_t i) { return i > 0 ? counts[i - 1] : 0; };
    const int64_t i = row * words + word;
    if (counts[i] == roots_before(i)) return;
    int label = roots_before(i) - roots_before((row - int(row) % forest.height) * words);
    forest.for_each_run(row, word, [&](int node, int, int) {
      if (forest.areas[node] > 0) forest.parents[node] = ++label;
    });
  });
  return forest;
}

}  // namespace
}  // namespace CVOPS_BACKEND
