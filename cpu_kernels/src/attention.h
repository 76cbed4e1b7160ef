// Ragged paged attention: cuts a step into tasks, and walks each task over its spans.
#pragma once

#include "span.h"
#include "thread_pool.h"

namespace jaxllm {
namespace {

// Tasks this small are bound by memory, and use split-K. So does a single token with more heads.
constexpr int kMostSplitRows = 16;
constexpr int kLeastTaskRows = 32;

// Some query rows of one sequence and one KV head, against the tokens from `first_key`, where a
// span starts, to `end_key`. A sequence's row i is query head i % group of its token i / group.
struct Task {
  int64_t seq, head, first_row, rows, first_key, end_key;
  int64_t partials;  // the row of the shared partials that a split task writes from, else -1
  int64_t parts;     // in the first of a head's split tasks, how many there are; else 0
};

// `SpanKernel` does the arithmetic: VectorAttention, or TileAttention with AMX.
template <class T, class SpanKernel>
class PagedAttention {
 public:
  explicit PagedAttention(const Attention& args)
      : args_(args),
        cache_(args.cache),
        group_(args.heads / cache_.kv_heads),
        width_(round_up(args.value_dim, kLanes)) {}

  void run() {
    int64_t count = 0;
    plan([&](const Task&) { ++count; });
    Task* tasks = scratch<Task>(Scratch::kPlan, count);
    Task* end = tasks;
    const int64_t split_rows = plan([&](const Task& task) { *end++ = task; });
    shared_ = {scratch<float>(Scratch::kShared, split_rows * Partial::size(width_)), width_};
    parallel_for(count, [&](int64_t i) { attend(tasks[i], tasks + i + 1 < end); });

    parallel_rows(split_rows ? count : 0, 4 * width_, [&](int64_t i) {
      const Task& task = tasks[i];
      if (task.parts == 0) return;
      const Partial sums = shared_[task.partials];
      for (int64_t part = 1; part < task.parts; ++part) {
        sums.merge(sums[part * task.rows], task.rows);
      }
      finish(task, sums);
    });
  }

 private:
  // Calls `emit` for each task, and returns how many rows of shared partials they need.
  template <class Emit>
  int64_t plan(Emit emit) const {
    // A task's rows share the reading of each span. They are fewer if threads would be left idle.
    const int64_t share =
        args_.query_starts[args_.seqs] * args_.heads / (kTasksPerThread * num_threads());
    const int64_t task_rows =
        lesser<int64_t>(round_up(share + 1, kLeastTaskRows), SpanKernel::kTaskRows);
    int64_t split_rows = 0;
    for (int64_t seq = 0; seq < args_.seqs; ++seq) {
      const int64_t all_rows = (args_.query_starts[seq + 1] - args_.query_starts[seq]) * group_;
      if (all_rows == 0) continue;
      const int64_t first = first_key(seq, 0) / kSpan * kSpan, end = end_key(seq, all_rows - 1);
      const int64_t parts = ceil_div(end - first, kSpan);
      if (all_rows <= greater<int64_t>(kMostSplitRows, group_) && parts > 1) {
        // A block's heads lie side by side in memory, so a span's tasks follow one another.
        const Split runs = Split::at_most(all_rows, SpanKernel::kTaskRows);
        for (int64_t part = 0, key = first; part < parts; ++part, key += kSpan) {
          for (int64_t head = 0; head < cache_.kv_heads; ++head) {
            for (int64_t run = 0; run < runs.parts; ++run) {
              const int64_t row = runs.start(run), rows = runs.length(run);
              emit(Task{seq, head, row, rows, key, lesser(key + kSpan, end),
                        split_rows + (head * all_rows + row) * parts + part * rows,
                        part ? 0 : parts});
            }
          }
        }
        split_rows += cache_.kv_heads * parts * all_rows;
        continue;
      }
      for (int64_t head = 0; head < cache_.kv_heads; ++head) {
        for (int64_t row = 0; row < all_rows; row += task_rows) {
          const int64_t rows = lesser(task_rows, all_rows - row);
          emit(Task{seq, head, row, rows, first_key(seq, row) / kSpan * kSpan,
                    end_key(seq, row + rows - 1), -1, 0});
        }
      }
    }
    return split_rows;
  }

  // A row sees its sequence's tokens from first_key to end_key.
  int64_t first_key(int64_t seq, int64_t row) const {
    const int64_t in_window = position(seq, row) + 1 - args_.window;
    return greater<int64_t>(in_window, args_.firsts ? args_.firsts[seq] : 0);
  }

  int64_t end_key(int64_t seq, int64_t row) const {
    return args_.ends ? args_.ends[seq] : position(seq, row) + 1;
  }

  int64_t position(int64_t seq, int64_t row) const {
    const int64_t queries = args_.query_starts[seq + 1] - args_.query_starts[seq];
    return args_.context_lens[seq] - queries + row / group_;
  }

  Sight sight(const Task& task, int64_t row) const {
    const int64_t head = task.head * group_ + row % group_, farthest = args_.farthest;
    return {static_cast<int>(first_key(task.seq, row) - task.first_key),
            static_cast<int>(end_key(task.seq, row) - task.first_key),
            static_cast<int>(position(task.seq, row) - task.first_key),
            args_.slopes ? args_.slopes[head] : 0,
            args_.biases ? args_.biases + head * (2 * farthest + 1) + farthest : nullptr,
            static_cast<int>(farthest)};
  }

  // Which row of the queries, and of the output, a task's row `r` is.
  int64_t place(const Task& task, int64_t r) const {
    const int64_t row = task.first_row + r;
    const int64_t token = args_.query_starts[task.seq] + row / group_;
    return token * args_.heads + task.head * group_ + row % group_;
  }

  void locate(Span<T>& span, const Task& task, int64_t start) const {
    span.locate(cache_, args_.block_tables + task.seq * args_.table_width, task.head, start,
                first_key(task.seq, task.first_row), task.end_key);
  }

  void attend(const Task& task, bool has_next) const {
    SpanKernel kernel(cache_, task.rows, args_.soft_cap);
    const int64_t height = kernel.height, room = round_up(task.rows, height);
    const Partial local{scratch<float>(Scratch::kTask, (room + height) * Partial::size(width_)),
                        width_};
    const Partial sums = task.partials < 0 ? local : shared_[task.partials], latest = local[room];

    Sight sights[SpanKernel::kTaskRows];
    for (int64_t r = 0; r < task.rows; ++r) sights[r] = sight(task, task.first_row + r);
    const int64_t head_dim = args_.cache.head_dim;
    kernel.set_queries([&](int64_t r) { return args_.queries + place(task, r) * head_dim; },
                       head_dim, args_.scale);

    Span<T> span, next;
    locate(next, task, task.first_key);
    // Nothing has been prefetched for a thread's first task, or for a task that it steals.
    static thread_local const Task* expected;
    const bool announced = expected == &task;
    expected = &task + 1;
    for (int64_t key = task.first_key; key < task.end_key; key += kSpan) {
      span = next;
      next.groups = 0;
      if (key + kSpan < task.end_key) {
        locate(next, task, key + kSpan);
      } else if (has_next) {  // threads mostly take tasks in order
        locate(next, (&task)[1], (&task)[1].first_key);
      }
      const bool opens = key == task.first_key;
      typename Lookahead<T>::Order order;
      Lookahead<T> ahead(order, cache_, span, next, announced || !opens);
      kernel.open(span, greater(sights[0].first, 0), lesser(sights[task.rows - 1].end, kSpan),
                  ahead);
      for (int64_t first = 0; first < task.rows; first += height) {
        const int count = static_cast<int>(lesser(height, task.rows - first));
        if (sights[first].first >= kSpan || sights[first + count - 1].end <= 0) {
          for (int r = 0; r < count && opens; ++r) sums[first + r].clear();
          continue;
        }
        kernel.attend(first, count, sights + first, span, ahead, opens ? sums[first] : latest);
        if (!opens) sums[first].merge(latest, count);
      }
      ahead.finish();
      for (Sight* s = sights; s < sights + task.rows; ++s) {
        s->first -= kSpan, s->end -= kSpan, s->own -= kSpan;
      }
    }
    if (task.partials < 0) finish(task, sums);
  }

  void finish(const Task& task, Partial sums) const {
    const int64_t value_dim = args_.value_dim;
    for (int64_t r = 0; r < task.rows; ++r) {
      const int64_t row = place(task, r);
      float total = sums[r].total();
      if (args_.sinks) total += __builtin_expf(args_.sinks[row % args_.heads] - sums[r].top());
      float* out = args_.out + row * value_dim;
      for (int64_t d = 0; d < value_dim; d += kLanes) {
        store(out + d, load(sums[r].values + d) * splat(1 / total), value_dim - d);
      }
    }
  }

  const Attention& args_;
  const CacheView<T> cache_;
  const int64_t group_;  // query heads per KV head
  const int64_t width_;  // of the values, padded
  Partial shared_{};
};

}  // namespace
}  // namespace jaxllm
