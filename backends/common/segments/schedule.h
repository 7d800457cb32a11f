// Runs a pass of passes.h over segments of any lengths, without atomics.
//
// A short segment is one task. A long one is cut at the multiples of kChunk, and each such chunk of
// rows is a task that finds its segment by bisection and leaves a partial result. Later rounds
// merge those in a fixed order. If no segment is long, there is only the first round.
//
// The backend supplies:
//
//   kRowsInFlight, prefetch_row   how it hides the latency of loads
//   a type Team                   the threads that share the work, with these methods:
//     for_each_task(batch, items, packs, job)
//                                 calls job.run(job.find(item), b, pack), unless the task is idle
//     sync()                      waits until all threads have done their tasks
#pragma once

#include "common/core/arithmetic.h"
#include "common/core/indices.h"
#include "common/segments/lanes.h"

namespace CVOPS_BACKEND {
namespace {

constexpr int kChunk = 64;
constexpr int kFanIn = 16;  // the partial results that one thread merges in a round

// A contiguous tensor seen as (batch, rows, channels), whose rows form `count` groups.
struct GroupedShape {
  int64_t batch, channels;
  int rows, count;
};

// Group v is at the positions from bound(v) up to bound(v + 1), and `order`, if there is one, gives
// the row at each position.
struct Segments : GroupedShape {
  Indices offsets;
  const int* order;

  // The backend checks the offsets with these two methods before it calls any other. Where they
  // fall, the unsigned length wraps around to more than the rows.
  CVOPS_DEVICE_INLINE uint64_t length(int64_t segment) const {
    return uint64_t(offsets[segment + 1]) - uint64_t(offsets[segment]);
  }
  CVOPS_DEVICE_INLINE bool are_valid(uint64_t longest) const {
    const uint64_t most = rows;
    return longest <= most && uint64_t(offsets[0]) <= most && uint64_t(offsets[count]) <= most;
  }

  CVOPS_DEVICE_INLINE int bound(int segment) const { return offsets[segment]; }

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
  template <typename Lanes, typename Read, typename Use>
  CVOPS_DEVICE_INLINE void read_rows(const typename Lanes::Stored* input, const Read& read,
                                     const Use& use) const {
    CVOPS_NO_UNROLL for (int position = begin; position < end; position += kRowsInFlight) {
      prefetch_row<Lanes::kChannels>(input + start, stride, order, position);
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
  int* owners = nullptr;      // the long segment in which each chunk begins, or -1
  State* partials = nullptr;  // (batch, chunks, packs)

  Plan(const Segments& segments, const Pass& pass)
      : segments(segments),
        pass(pass),
        chunks(ceil_div(segments.rows, kChunk)),
        packs(ceil_div(segments.channels, Lanes::kChannels)) {}

  // Allocates what long segments need. The backend's own `scratch` comes from the same block.
  void allocate(const Context& context, Tensor* scratch) {
    const int64_t count = Pass::kReduces && chunks > 1 ? chunks : 0;
    Tensor owner_memory = Tensor::dense(Dtype::int32, {count});
    Tensor partial_memory =
        Tensor::dense(Dtype::uint8, {segments.batch, count, packs, sizeof(State)});
    context.allocate({&owner_memory, &partial_memory, scratch});
    if (count) owners = owner_memory.data<int>(), partials = partial_memory.data<State>();
  }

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

// The items are the chunks, if any are needed, and then the segments. So the bisections start
// first.
template <typename Pass>
struct FirstRound : Plan<Pass> {
  static constexpr bool kHasShortSegments = true;
  int chunk_items;

  CVOPS_DEVICE_INLINE Task short_segment(int segment) const {
    const int begin = this->segments.bound(segment), end = this->segments.bound(segment + 1);
    return {end - begin > kChunk, -1, segment, begin, end};
  }

  CVOPS_DEVICE_INLINE Task find(int item) const {
    if (item >= chunk_items) return short_segment(item - chunk_items);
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
  static constexpr bool kHasShortSegments = false;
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
    // A GPU's thread has no registers for more than two large states.
    constexpr int kInFlight = sizeof(state) > 16 ? ceil_div(kRowsInFlight, 2) : kRowsInFlight;
    CVOPS_NO_UNROLL for (int next = task.chunk + stride; next < end; next += kInFlight * stride) {
      typename Pass::State later[kInFlight];
      for (int i = 0; i < kInFlight; ++i)
        later[i] = this->partial(next + i * stride < end ? next + i * stride : next, b, pack);
      for (int i = 0; i < kInFlight; ++i) {
        if (next + i * stride < end) Pass::merge(state, later[i]);
      }
    }
    if (step == Step::finish) this->pass.finish(state, this->slot_of(task, b, pack));
    this->partial(task.chunk, b, pack) = state;
  }
};

// `longest` is the length of the longest segment.
template <typename Team, typename Pass>
CVOPS_DEVICE_INLINE void run_rounds(const Team& team, const Plan<Pass>& plan, int longest) {
  const Segments& all = plan.segments;
  const bool has_long = longest > kChunk;
  const bool clears = plan.pass.by_row && (all.bound(0) > 0 || all.bound(all.count) < all.rows);
  const int chunk_items = has_long || clears ? plan.chunks : 0;
  team.for_each_task(all.batch, chunk_items + all.count, plan.packs,
                     FirstRound<Pass>{plan, chunk_items});
  if constexpr (Pass::kReduces) {
    if (!has_long) return;
    const int most_chunks = ceil_div(longest, kChunk);
    Step step = Step::merge;
    for (int stride = 1;;) {
      if (step == Step::merge && most_chunks <= stride * kFanIn) step = Step::finish;
      team.sync();
      team.for_each_task(all.batch, plan.chunks, plan.packs, LaterRound<Pass>{plan, step, stride});
      if (step == Step::merge) {
        stride *= kFanIn;
      } else if (step == Step::finish && plan.pass.by_row) {
        step = Step::spread;
      } else {
        return;
      }
    }
  }
}

}  // namespace
}  // namespace CVOPS_BACKEND
