// A span of a sequence's cached tokens, and what attention keeps while it walks over the spans.
//
// Spans start at multiples of kSpan, and each gets a softmax of its own. Merging them in order
// gives a row the same bits whether it is decoded alone, split over threads or part of a prefill.
#pragma once

#include "cache.h"
#include "tile.h"

namespace jaxllm {
namespace {

constexpr int kSpan = 256;

// Where the tokens of one span and one KV head lie.
template <class T>
struct Span {
  const T* keys[kSpan / kDepth];  // by group
  int first_group = 0, groups = 0;

  // The span from token `start` on. Only the blocks of tokens `first` to `end` are looked up.
  void locate(const CacheView<T>& cache, const int32_t* table, int64_t head, int64_t start,
              int64_t first, int64_t end) {
    first_group = static_cast<int>(greater<int64_t>(first - start, 0) / kDepth);
    groups = static_cast<int>(ceil_div(lesser<int64_t>(end - start, kSpan), kDepth));
    const int64_t token = start + first_group * kDepth;
    int64_t block = token / cache.block_size, offset = token % cache.block_size;
    for (int g = first_group; g < groups; ++g) {
      keys[g] = cache.keys(table[block], head, offset);
      if ((offset += kDepth) == cache.block_size) ++block, offset = 0;
    }
    // A tile may reach past either end; those scores are masked.
    for (int g = 0; g < first_group; ++g) keys[g] = keys[first_group];
    for (int g = groups; g < kSpan / kDepth; ++g) keys[g] = keys[first_group];
  }
};

// How one query row sees a span. Positions count from the span's start, and may lie outside it.
struct Sight {
  int first, end, own;
  float slope;          // what a score loses for each token of distance
  const float* biases;  // by a key's position less the row's own, or null
  int farthest;         // beyond which, either way, the bias stays the same
};

// Prefetches, a pass at a time, ahead of the reading: a span's keys, its values, the next span.
// Blocks are scattered, so the processor cannot guess them. Its own prefetcher helps along within
// a page, so kStreams blocks are fetched side by side, each from front to back.
template <class T>
class Lookahead {
 public:
  using Order = const T* [4 * kSpan / kDepth];

  // Unless the span was `announced` as the next of another, its first groups are fetched at once.
  Lookahead(Order& order, const CacheView<T>& cache, const Span<T>& span, const Span<T>& next,
            bool announced)
      : group_size_(kDepth * cache.pitch()) {
    const T** middle = list(span, cache.to_values(), order);
    const T** end = list(next, cache.to_values(), middle);
    const T** start = lesser(order + lead(), middle);
    groups_ = announced ? start : order;
    end_ = start;
    finish();
    end_ = lesser(middle + lead(), end);
  }

  INLINE void advance() {
    if (groups_ == end_) return;
    UNROLL for (int i = 0; i < kStreams; ++i) prefetch_run<kStep>(groups_[i] + done_);
    if ((done_ += kStep) >= group_size_) groups_ += kStreams, done_ = 0;
  }

  void finish() {
    while (groups_ != end_) advance();
  }

 private:
  static constexpr int kStep = kPassSize / kStreams;

  // How many groups the prefetching is ahead. Zen 4 gains from a whole span, Ice Lake loses a tenth
  // by that, and Zen 3 prefetches into its small L1.
  static int lead() {
#ifdef JAXLLM_AVX512
    if (__builtin_cpu_is("amd")) return 2 * kSpan / kDepth;
#endif
    return 16;
  }

  // Appends a span's groups, kStreams at a time. A block of the default size has two.
  static const T** list(const Span<T>& span, int64_t to_values, const T** out) {
    constexpr int kRound = 2 * kStreams;
    for (int half = 0; half < 2; ++half) {
      for (int g = span.first_group / kRound * kRound; g < span.groups; g += kRound) {
        UNROLL for (int i = 0; i < kRound; ++i) {
          *out++ = span.keys[g + i % kStreams * 2 + i / kStreams] + half * to_values;
        }
      }
    }
    return out;
  }

  const T *const *groups_, *const *end_;
  int64_t group_size_, done_ = 0;
};

// A row's attention over some spans, not yet normalised: `width` weighted values, then the top
// score, to which the weights are relative, then the sum of the weights.
struct Partial {
  float* values;
  int64_t width;

  static constexpr int64_t size(int64_t width) { return width + kLanes; }
  Partial operator[](int64_t row) const { return {values + row * size(width), width}; }
  float& top() const { return values[width]; }
  float& total() const { return values[width + 1]; }

  void clear() const {
    std::memset(values, 0, size(width) * sizeof(float));
    top() = -__FLT_MAX__;
  }

  // Merges `rows` rows, from this one on, with those from `next` on.
  void merge(Partial next, int64_t rows) const {
    for (int64_t first = 0; first < rows; first += kLanes) {
      const int64_t count = lesser<int64_t>(kLanes, rows - first);
      float mine[kLanes] = {}, theirs[kLanes] = {};  // their top scores, and then their factors
      for (int64_t r = 0; r < count; ++r) {
        mine[r] = (*this)[first + r].top(), theirs[r] = next[first + r].top();
      }
      const Vec best = max(load(theirs), load(mine));
      store(mine, exp(load(mine) - best));
      store(theirs, exp(load(theirs) - best));
      for (int64_t r = 0; r < count; ++r) {
        const Partial own = (*this)[first + r], other = next[first + r];
        for (int64_t d = 0; d < width; d += kLanes) {
          const Vec added = load(other.values + d) * splat(theirs[r]);
          store(own.values + d, fma(load(own.values + d), splat(mine[r]), added));
        }
        own.total() = own.total() * mine[r] + other.total() * theirs[r];
        own.top() = greater(own.top(), other.top());
      }
    }
  }
};

// Caps, biases and masks a row's scores from `from` to `end`, and returns the highest.
INLINE float finish_scores(float* scores, int from, int end, const Sight& sight, float soft_cap) {
  for (int i = from; soft_cap > 0 && i < end; i += kLanes) {
    store(scores + i, splat(soft_cap) * tanh(load(scores + i) / splat(soft_cap)));
  }
  if (sight.slope != 0) {
    for (int i = from; i < end; ++i) scores[i] -= sight.slope * (sight.own - i);
  }
  for (int i = from; sight.biases && i < end; ++i) {
    scores[i] += sight.biases[lesser(greater(i - sight.own, -sight.farthest), sight.farthest)];
  }
  for (int i = from; i < lesser(sight.first, end); ++i) scores[i] = -kInfinity;
  for (int i = greater(sight.end, from); i < end; ++i) scores[i] = -kInfinity;
  Vec tops = splat(-__FLT_MAX__);
  for (int i = from; i < end; i += kLanes) tops = max(tops, load(scores + i));
  return max_lanes(tops);
}

}  // namespace
}  // namespace jaxllm
