// Pages, cache lines, and a thread's scratch.
#pragma once

#include <cstdlib>
#include <utility>

#include "cpu/core/parallel.h"

namespace cvops::cpu {

constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20;

// Of sparse scratch, only the pages that are touched take memory.
enum class Use { dense, sparse };

void* allocate(int64_t bytes, Use use);

// Readies an uninitialised output that all threads will write all over. Left to meet at a new huge
// page, each of them would clear one and all but one would throw theirs away.
void prepare_output(const Context& context, const Tensor& output);

template <typename T>
CVOPS_INLINE void prefetch(const T* data, int64_t count) {
  const char* bytes = reinterpret_cast<const char*>(data);
  for (int64_t i = 0; i < count * int64_t(sizeof(T)); i += kCacheLine)
    __builtin_prefetch(bytes + i);
}

// An uninitialised array that starts on a cache line.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count, Use use = Use::dense)
      : data_(static_cast<T*>(allocate(count * sizeof(T), use))) {}
  Buffer(Buffer&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}
  ~Buffer() { std::free(data_); }

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  T* data_;
};

// Arrays that start at equal distances.
template <typename T>
struct Strided {
  T* first;
  int64_t stride;
  CVOPS_INLINE T* operator[](int index) const { return first + index * stride; }
};

}  // namespace cvops::cpu
