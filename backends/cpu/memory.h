// Pages, cache lines, and a thread's scratch.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/parallel.h"

namespace cvops::cpu {

constexpr int64_t kCacheLine = 64;
constexpr uintptr_t kHugePage = 2 << 20;

// Large scratch gets whole huge pages, as threads that fault in small ones hold each other up.
inline void* allocate(size_t bytes) {
  const size_t unit = bytes >= kHugePage / 2 ? kHugePage : kCacheLine;
  bytes = std::max<size_t>(ceil_div(bytes, unit), 1) * unit;
  void* data = std::aligned_alloc(unit, bytes);
  if (!data) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (unit == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

// Readies an uninitialised output that all threads will write all over. Left to meet at a new huge
// page, each of them would clear one and all but one would throw theirs away.
template <typename T>
void prepare_output(const Context& context, const Tensor& output) {
  constexpr int64_t per_page = kHugePage / sizeof(T);
  T* data = output.data<T>();
  for_each_in_parallel(context, output.numel() / per_page, output.numel(),
                       [&](int64_t page) { data[page * per_page] = T{}; });
}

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
  explicit Buffer(int64_t count) : data_(static_cast<T*>(allocate(count * sizeof(T)))) {}

  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

// Arrays that start at equal distances.
template <typename T>
struct Strided {
  T* first;
  int64_t stride;
  CVOPS_INLINE T* operator[](int index) const { return first + index * stride; }
};

}  // namespace cvops::cpu
