// The CPU's threading and allocation. These functions are out of line so that each kernel's body is
// compiled only once.
#include <cstdlib>
#include <exception>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#elif defined(_WIN32)
#include <malloc.h>
#endif

#include "cpu/core/memory.h"

namespace cvops::cpu {

namespace {

// The state that the threads of one parallel region share. An exception must not unwind through the
// host's code, so the first one is saved and rethrown on the calling thread.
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
  // This is about ten microseconds of multiply-adds. Less work does not pay for waking the threads.
  constexpr int64_t kMinParallelWork = 1 << 17;
  if (context.threads > 1 && rows * length > 1 && work >= kMinParallelWork) {
    Team team{call, body, WorkQueue(rows, length, context.threads)};
    // This always asks for all threads, as torch does, because libgomp ends the threads that a
    // smaller team leaves out.
    context.host->run_on_threads(context.host->user, context.threads, Team::work, &team);
    if (team.failure) std::rethrow_exception(team.failure);
    return;
  }
  WorkQueue queue(rows, length, 1);
  call(body, queue);
}

#ifdef _WIN32
static void* allocate_aligned(size_t bytes, size_t unit) { return _aligned_malloc(bytes, unit); }
void release(void* data) { _aligned_free(data); }
#else
static void* allocate_aligned(size_t bytes, size_t unit) { return std::aligned_alloc(unit, bytes); }
void release(void* data) { std::free(data); }
#endif

// A large buffer is rounded up to whole huge pages, because threads that fault in small pages hold
// each other up.
void* allocate(int64_t bytes, Use use) {
  const int64_t unit = bytes >= kHugePage / 2 ? kHugePage : kCacheLine;
  bytes = std::max<int64_t>(ceil_div(bytes, unit), 1) * unit;
  void* data = allocate_aligned(bytes, unit);
  if (!data) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (unit == kHugePage) madvise(data, bytes, use == Use::dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return data;
}

void prefault_output(const Context& context, const Tensor& output) {
  parallel_for(context, output.bytes() / kHugePage, output.numel(),
               [&](int64_t page) { output.data<char>()[page * kHugePage] = 0; });
}

}  // namespace cvops::cpu
