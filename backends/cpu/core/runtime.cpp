// Threads and memory. Being out of line, they leave one copy of each kernel's body to compile.
#include <cstdlib>
#include <exception>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/core/memory.h"

namespace cvops::cpu {

namespace {

// What each of the host's threads runs. An exception must not pass through the host, so the first
// one is kept for the calling thread.
struct Team {
  void (*call)(const void*, WorkQueue&);
  const void* body;
  WorkQueue queue;
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;

  static void work(void* argument) {
    Team& team = *static_cast<Team*>(argument);
    try {
      team.call(team.body, team.queue);
    } catch (...) {
      if (!team.has_failed.exchange(true)) team.failure = std::current_exception();
    }
  }
};

}  // namespace

void run_on_threads(const Context& context, int64_t rows, int64_t length, int64_t work,
                    void (*call)(const void*, WorkQueue&), const void* body) {
  if (rows * length == 0) return;
  // About ten microseconds of multiply-adds: less does not pay for waking threads.
  constexpr int64_t kMinParallelWork = 1 << 17;
  if (context.threads > 1 && rows * length > 1 && work >= kMinParallelWork) {
    Team team{call, body, WorkQueue(rows, length, context.threads)};
    // The whole team, as torch does: libgomp ends the threads that a smaller team leaves out.
    context.host->run_on_threads(context.host->user, context.threads, Team::work, &team);
    if (team.failure) std::rethrow_exception(team.failure);
    return;
  }
  WorkQueue queue(rows, length, 1);
  call(body, queue);
}

// Large scratch gets whole huge pages, as threads that fault in small ones hold each other up.
void* allocate(int64_t bytes, Use use) {
  const int64_t unit = bytes >= kHugePage / 2 ? kHugePage : kCacheLine;
  bytes = std::max<int64_t>(ceil_div(bytes, unit), 1) * unit;
  void* data = std::aligned_alloc(unit, bytes);
  if (!data) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (unit == kHugePage) madvise(data, bytes, use == Use::dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return data;
}

void prepare_output(const Context& context, const Tensor& output) {
  for_each_in_parallel(context, output.bytes() / kHugePage, output.numel(),
                       [&](int64_t page) { output.data<char>()[page * kHugePage] = 0; });
}

}  // namespace cvops::cpu
