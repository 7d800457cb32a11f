// Scratch memory for CPU kernels, and helpers for pages and cache lines.
#pragma once

#include <utility>

#include "cpu/core/parallel.h"

namespace cvops::cpu {

constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20;

// How much of a scratch buffer will be touched. A sparse buffer avoids huge pages, so that only the
// small pages that are touched take memory.
enum class Use { dense, sparse };

void* allocate(int64_t bytes, Use use);
void release(void* data);

// Faults in the huge pages of an uninitialised output, each from one thread. Call it when all
// threads will write all over the output. Otherwise several threads that fault on the same huge
// page each clear a page of their own, and all but one are thrown away.
void prefault_output(const Context& context, const Tensor& output);

template <typename T>
CVOPS_INLINE void prefetch(const T* data, int64_t count) {
  const char* bytes = reinterpret_cast<const char*>(data);
  for (int64_t i = 0; i < count * int64_t(sizeof(T)); i += kCacheLine)
    __builtin_prefetch(bytes + i);
}

// An owned, uninitialised array that is aligned to a cache line.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count, Use use = Use::dense)
      : data_(static_cast<T*>(allocate(count * sizeof(T), use))) {}
  Buffer(Buffer&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}
  ~Buffer() { release(data_); }

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  T* data_;
};

// A series of arrays that start `stride` elements apart. Indexing gives a pointer to one of them.
template <typename T>
struct Strided {
  T* first;
  int64_t stride;
  CVOPS_INLINE T* operator[](int index) const { return first + index * stride; }
};

}  // namespace cvops::cpu
