// Sharing work among OpenMP threads.
#pragma once

#include <algorithm>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "common/kernel.h"

namespace cvops::cpu {

// About ten microseconds of multiply-adds: less does not pay for waking a thread.
constexpr int64_t kWorkPerThread = 1 << 16;

// Splits [0, count) evenly and calls body(begin, end) once on each thread, which can so set up its
// scratch once. `work` is the multiply-adds of the whole range, roughly.
template <typename Body>
void parallel_ranges(const Context& context, int64_t count, int64_t work, const Body& body) {
  if (count == 0) return;
#ifdef _OPENMP
  if (context.threads > 1 && count > 1 && work >= 2 * kWorkPerThread) {
    std::exception_ptr failure;
    // Always the whole team, as torch does: libgomp ends the threads that a smaller team leaves
    // out.
#pragma omp parallel num_threads(context.threads)
    {
      const int64_t parts =
          std::min<int64_t>({omp_get_num_threads(), count, work / kWorkPerThread});
      const int64_t part = omp_get_thread_num();
      try {
        if (part < parts) body(count * part / parts, count * (part + 1) / parts);
      } catch (...) {
#pragma omp critical
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  body(0, count);
}

// Reads [begin, end) as positions in rows of `length`, and calls body(row, first, last) for the
// part of each row that it covers.
template <typename Body>
void for_each_run(int64_t begin, int64_t end, int64_t length, const Body& body) {
  while (begin < end) {
    const int64_t first = begin % length, last = std::min(length, first + end - begin);
    body(begin / length, first, last);
    begin += last - first;
  }
}

}  // namespace cvops::cpu
