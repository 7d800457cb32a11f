// Runs a pass of passes.h over segments of any lengths, without atomics or a look at their lengths
// from the host.
//
// A short segment is one task. A long one is cut at the multiples of kChunk, and each such chunk of
// rows is a task that finds its segment by bisection and leaves a partial result. Later rounds
// merge those in a fixed order. If no segment is long, each thread of those rounds only reads one
// flag.
//
// The backend supplies:
//
//   kRowsInFlight, prefetch_row   how it hides the latency of loads
//   for_each_task(context, batch, items, packs, job)
//                                 calls job.run(job.find(item), b, pack), unless the task is idle
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/indices.h"
#include "common/segments/lanes.h"

namespace CVOPS_BACKEND {
namespace {

constexpr int kChunk = 64;
constexpr int kFanIn = 64;       // the partial results that one thread merges in a round
constexpr int kLastFanIn = 256;  // the most that it merges in the last round

// The groups of a contiguous tensor (batch, rows, channels). Group v is at the positions from
// bound(v) up to bound(v + 1), and `order`, if there is one, gives the row at each position.
struct Segments {
  Indices offsets;
  const int* order;
  int64_t batch, channels;
  int rows, count;

  // The clamp keeps bad offsets from leading outside the tensor.
  CVOPS_DEVICE_INLINE int bound(int segment) const {
    const int64_t offset = offsets[segment];
    return offset < 0 ? 0 : offset > rows ? rows : int(offset);
  }

  // Returns the segment that holds a position, or -1.
  CVOPS_DEVICE_INLINE int segment_at(int position) const {
    if (position < bound(0) || position >= bound(count)) return -1;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool is_before = bound(middle) <= position;
      low = is_before ? middle : low, high = is_before ? high : middle;
    }
    return low;
  }
};

// One pack of channels at some consecutive positions.
struct Span {
  const int* order;
  int begin, end;
  int64_t start, stride;  // the pack's offset in row 0, and the distance between rows
  int count;              // its number of channels

  CVOPS_DEVICE_INLINE int row_at(int position) const { return order ? order[position] : position; }
  CVOPS_DEVICE_INLINE int64_t offset_of(int row) const { return start + row * stride; }

  // Calls use(row, offset, read(offset)) for each row in turn. `input` is what `read` loads from.
  template <typename Read, typename Use>
  CVOPS_DEVICE_INLINE void read_rows(const void* input, int element_size, const Read& read,
                                     const Use& use) const {
    CVOPS_NO_UNROLL for (int position = begin; position < end; position += kRowsInFlight) {
      prefetch_row(static_cast<const char*>(input) + start * element_size, stride * element_size,
                   order, position);
      int rows[kRowsInFlight];
      decltype(read(0)) values[kRowsInFlight];
      for (int i = 0; i < kRowsInFlight; ++i) rows[i] = row_at(min_of(position + i, end - 1));
      for (int i = 0; i < kRowsInFlight; ++i) values[i] = read(offset_of(rows[i]));
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (position + i < end) use(rows[i], offset_of(rows[i]), values[i]);
      }
    }
  }
};

// One pack of a segment's row in a tensor (batch, segments, channels).
struct Slot {
  int64_t offset;
  int count;  // its number of channels
  int size;   // the segment's number of rows
};

struct Task {
  bool is_idle;
  int chunk;       // -1 for a short segment
  int segment;     // -1 for a chunk that begins in no long segment
  int begin, end;  // the segment's positions

  CVOPS_DEVICE_INLINE int first_chunk() const { return ceil_div(begin, kChunk); }
};

// What all rounds of a pass share.
template <typename Pass>
struct Plan {
  using Lanes = typename Pass::Lanes;
  using State = typename Pass::State;

  Segments segments;
  Pass pass;
  int chunks;
  int64_t packs;
  int* owners;      // the long segment in which each chunk begins, or -1
  State* partials;  // (batch, chunks, packs)

  CVOPS_DEVICE_INLINE Task task_of(int chunk, int segment) const {
    if (segment < 0) return {true, chunk, -1, 0, 0};
    return {false, chunk, segment, segments.bound(segment), segments.bound(segment + 1)};
  }
  CVOPS_DEVICE_INLINE int channels_in(int64_t pack) const {
    return min_of<int64_t>(segments.channels - pack * Lanes::kChannels, Lanes::kChannels);
  }
  CVOPS_DEVICE_INLINE Span span_of(int begin, int end, int64_t b, int64_t pack) const {
    const int64_t start = b * segments.rows * segments.channels + pack * Lanes::kChannels;
    return {segments.order, begin, end, start, segments.channels, channels_in(pack)};
  }
  // A long segment's first chunk also takes the rows before it, which are fewer than a chunk.
  CVOPS_DEVICE_INLINE Span span_of(const Task& task, int64_t b, int64_t pack) const {
    const bool is_short = task.chunk < 0;
    const int begin =
        is_short || task.chunk == task.first_chunk() ? task.begin : task.chunk * kChunk;
    return span_of(begin, is_short ? task.end : min_of(task.end, (task.chunk + 1) * kChunk), b,
                   pack);
  }
  CVOPS_DEVICE_INLINE Slot slot_of(const Task& task, int64_t b, int64_t pack) const {
    return {(b * segments.count + task.segment) * segments.channels + pack * Lanes::kChannels,
            channels_in(pack), task.end - task.begin};
  }
  CVOPS_DEVICE_INLINE State& partial(int chunk, int64_t b, int64_t pack) const {
    return partials[(b * chunks + chunk) * packs + pack];
  }
};

// The items are the chunks and then the segments, so that the bisections start first.
template <typename Pass>
struct FirstRound : Plan<Pass> {
  CVOPS_DEVICE_INLINE Task find(int item) const {
    if (item >= this->chunks) {
      Task task = this->task_of(-1, item - this->chunks);
      task.is_idle = task.end - task.begin > kChunk;
      return task;
    }
    Task task = this->task_of(item, this->segments.segment_at(item * kChunk));
    if (task.end - task.begin <= kChunk) task.segment = -1;
    if (this->owners) this->owners[item] = task.segment;
    task.is_idle = task.segment < 0 && !has_rows_to_clear(item);
    return task;
  }

  CVOPS_DEVICE_INLINE void run(const Task& task, int64_t b, int64_t pack) const {
    if (task.chunk >= 0 && has_rows_to_clear(task.chunk)) clear_rows(task.chunk, b, pack);
    if (task.segment < 0) return;
    const Span span = this->span_of(task, b, pack);
    typename Pass::State state = this->pass.reduce(span);
    if (Pass::kReduces && task.chunk >= 0) {
      this->partial(task.chunk, b, pack) = state;
    } else {
      this->pass.finish(state, this->slot_of(task, b, pack));
      if (this->pass.by_row) this->pass.spread(state, span);
    }
  }

  // A result with a row for each of the input's has zeros in the rows that are in no segment.
  CVOPS_DEVICE_INLINE bool has_rows_to_clear(int chunk) const {
    const Segments& all = this->segments;
    return this->pass.by_row &&
           (chunk * kChunk < all.bound(0) || (chunk + 1) * kChunk > all.bound(all.count));
  }

  CVOPS_DEVICE_INLINE void clear_rows(int chunk, int64_t b, int64_t pack) const {
    using Lanes = typename Pass::Lanes;
    const Segments& all = this->segments;
    const int first = all.bound(0), last = all.bound(all.count);
    const Span span =
        this->span_of(chunk * kChunk, min_of((chunk + 1) * kChunk, all.rows), b, pack);
    CVOPS_NO_UNROLL for (int position = span.begin; position < span.end; ++position) {
      if (position >= first && position < last) continue;
      Lanes::store(this->pass.by_row + span.offset_of(span.row_at(position)),
                   typename Lanes::Values{}, span.count);
    }
  }
};

enum class Step { merge, finish, spread };

// The items are the chunks. Of a long segment's partial results, every `stride`th is still live.
template <typename Pass>
struct LaterRound : Plan<Pass> {
  Step step;
  int stride;

  CVOPS_DEVICE_INLINE Task find(int chunk) const {
    Task task = this->task_of(chunk, this->owners[chunk]);
    if (task.is_idle || step == Step::spread) return task;
    const int rank = chunk - task.first_chunk();
    task.is_idle = step == Step::merge ? rank % (stride * kFanIn) != 0 : rank != 0;
    return task;
  }

  CVOPS_DEVICE_INLINE void run(const Task& task, int64_t b, int64_t pack) const {
    if (step == Step::spread) {
      const typename Pass::State state = this->partial(task.first_chunk(), b, pack);
      return this->pass.spread(state, this->span_of(task, b, pack));
    }
    int end = ceil_div(task.end, kChunk);
    if (step == Step::merge) end = min_of(end, task.chunk + stride * kFanIn);
    typename Pass::State state = this->partial(task.chunk, b, pack);
    CVOPS_NO_UNROLL for (int next = task.chunk + stride; next < end;
                         next += kRowsInFlight * stride) {
      typename Pass::State later[kRowsInFlight];
      for (int i = 0; i < kRowsInFlight; ++i)
        later[i] = this->partial(next + i * stride < end ? next + i * stride : next, b, pack);
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (next + i * stride < end) Pass::merge(state, later[i]);
      }
    }
    if (step == Step::finish) this->pass.finish(state, this->slot_of(task, b, pack));
    this->partial(task.chunk, b, pack) = state;
  }
};

template <typename Pass>
void run_pass(const Context& context, const Segments& segments, const Pass& pass) {
  using State = typename Pass::State;
  const int chunks = ceil_div(segments.rows, kChunk);
  const int64_t batch = segments.batch, packs = ceil_div(segments.channels, Pass::Lanes::kChannels);
  const bool has_partials = Pass::kReduces && chunks > 1;
  Tensor owners = Tensor::dense(Dtype::int32, {chunks});
  Tensor partials = Tensor::dense(Dtype::uint8, {batch, chunks, packs, sizeof(State)});
  if (has_partials) context.allocate({&owners, &partials});
  const Plan<Pass> plan{segments, pass, chunks, packs, owners.data<int>(), partials.data<State>()};
  for_each_task(context, batch, chunks + segments.count, packs, FirstRound<Pass>{plan});
  if constexpr (Pass::kReduces) {
    if (!has_partials) return;
    const auto run = [&](Step step, int stride) {
      for_each_task(context, batch, chunks, packs, LaterRound<Pass>{plan, step, stride});
    };
    int stride = 1;
    for (; chunks / stride > kLastFanIn; stride *= kFanIn) run(Step::merge, stride);
    run(Step::finish, stride);
    if (pass.by_row) run(Step::spread, stride);
  }
}

}  // namespace
}  // namespace CVOPS_BACKEND
