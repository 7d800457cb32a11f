// Parallel loops on the host's threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/core/kernel.h"

namespace cvops::cpu {

// Hands out `rows` rows of `length` items to threads. With many rows, each thread takes the next
// row when it becomes free (dynamic scheduling), so a thread that is held up by page faults or by
// another process delays no other. With few rows, the items are cut into one equal chunk per
// thread.
class WorkQueue {
 public:
  WorkQueue(int64_t rows, int64_t length, int threads)
      : count_(rows * length),
        length_(length),
        chunk_size_(length == 1 || balances(rows, threads) ? length : ceil_div(count_, threads)) {}

  static bool balances(int64_t rows, int threads) { return rows >= kRowsToBalance * threads; }

  // Calls body(row, first, last) for the items [first, last) of each row that this thread is given.
  template <typename Body>
  void for_each_range(const Body& body) {
    for (int64_t begin; (begin = next_.fetch_add(chunk_size_)) < count_;) {
      for (const int64_t end = std::min(begin + chunk_size_, count_); begin < end;) {
        const int64_t first = begin % length_, last = std::min(length_, first + end - begin);
        body(begin / length_, first, last);
        begin += last - first;
      }
    }
  }

 private:
  static constexpr int kRowsToBalance = 4;
  const int64_t count_, length_, chunk_size_;
  std::atomic<int64_t> next_{0};
};

void run_on_threads(const Context& context, int64_t rows, int64_t length, int64_t work,
                    void (*call)(const void* body, WorkQueue& queue), const void* body);

// Calls body(queue) once on each thread, so that a thread can set up its scratch once and then call
// queue.take. `work` is roughly the number of multiply-adds in all items. If it is small, only the
// calling thread runs.
template <typename Body>
void parallel_region(const Context& context, int64_t rows, int64_t length, int64_t work,
                     const Body& body) {
  const auto call = [](const void* erased, WorkQueue& queue) {
    (*static_cast<const Body*>(erased))(queue);
  };
  run_on_threads(context, rows, length, work, call, &body);
}

// Calls body(i) for each i below count.
template <typename Body>
void parallel_for(const Context& context, int64_t count, int64_t work, const Body& body) {
  parallel_region(context, count, 1, work, [&](WorkQueue& queue) {
    queue.for_each_range([&](int64_t i, int64_t, int64_t) { body(i); });
  });
}

}  // namespace cvops::cpu
