// Pages, cache lines, and a thread's scratch.
#pragma once

#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/parallel.h"

namespace cvops::cpu {

constexpr int64_t kCacheLine = 64;
constexpr uintptr_t kHugePage = 2 << 20;

// For scratch; backends/memory.py does the same for outputs, and says why.
template <typename T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = ceil_div(reinterpret_cast<uintptr_t>(data), kHugePage) * kHugePage;
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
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
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    prefer_huge_pages(data(), count);
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace cvops::cpu
