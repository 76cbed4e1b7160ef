// Attention of a few query rows over one span of a sequence's cached tokens.
//
// Spans start at multiples of kSpan, and each gets a softmax of its own. Merging them in order
// gives a row the same bits whether it is decoded alone, split over threads or part of a prefill.
#pragma once

#include "cache.h"
#include "tile.h"

namespace jaxllm {
namespace {

constexpr int kSpan = 256;
constexpr int kStretch = 32;  // the most keys that a tile scores together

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
    const T** start = lesser(order + kLead, middle);
    groups_ = announced ? start : order;
    end_ = start;
    finish();
    end_ = lesser(middle + kLead, end);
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
  // The distance counts groups. Zen 4 gains from a whole span; Zen 3 prefetches into its small L1.
  static constexpr int kLead = kWidth == 16 ? 2 * kSpan / kDepth : 24;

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

  void merge(Partial next) const {
    const float best = greater(top(), next.top());
    const Vec mine = exp(splat(top() - best)), theirs = exp(splat(next.top() - best));
    for (int64_t d = 0; d < width; d += kLanes) {
      store(values + d, fma(load(values + d), mine, load(next.values + d) * theirs));
    }
    total() = total() * mine.part[0][0] + next.total() * theirs.part[0][0];
    top() = best;
  }
};

// Multiplies each row's scores or weights from `first`, where a group starts, to `end` by their
// tokens' scales. Those lie `to_scales` after a group's keys.
template <int Rows, class T>
INLINE void apply_scales(float* scores, const Span<T>& span, int first, int end,
                         int64_t to_scales) {
  if constexpr (kScaled<T>) {
    for (int token = first; token < end; token += kDepth) {
      using Group = float __attribute__((vector_size(4 * kDepth)));
      Group scales, own;
      std::memcpy(&scales, span.keys[token / kDepth] + to_scales, sizeof scales);
      UNROLL for (int r = 0; r < Rows; ++r) {
        std::memcpy(&own, scores + r * kSpan + token, sizeof own);
        own *= scales;
        std::memcpy(scores + r * kSpan + token, &own, sizeof own);
      }
    }
  }
}

template <int Rows, class T>
INLINE void score_keys(const float* queries, const Span<T>& span, int from, int tokens,
                       int64_t width, Lookahead<T>& next, float* scores) {
  Lookahead<T> ahead = next;  // a copy can stay in registers
  constexpr int kColumns = tile_columns(Rows, kStretch / kLanes);
  for (int first = from; first < tokens; first += kColumns * kLanes) {
    const T* const* groups = span.keys + first / kDepth;
    Tile<Rows, kColumns> tile;
    for (int64_t d = 0; d < width; d += kDepth) {
      UNROLL for (int c = 0; c < kColumns; ++c) ahead.advance();
      const T* panels[2 * kColumns];
      UNROLL for (int g = 0; g < 2 * kColumns; ++g) panels[g] = opaque(groups[g] + d * kDepth);
      const auto keys = [&](int k, int c, int part) INLINE_LAMBDA {
        return load_part<kDepth>(k, part, panels[2 * c], panels[2 * c + 1]);
      };
      tile.template accumulate<kDepth>(opaque(queries + d * Rows), keys);
    }
    tile.for_each([&](int r, int c, const Vec& sum) INLINE_LAMBDA {
      store(scores + r * kSpan + first + c * kLanes, sum);
    });
    apply_scales<Rows>(scores, span, first, first + kColumns * kLanes, kDepth * width);
  }
  next = ahead;
}

// Turns a row's scores from `from` to `tokens` into weights, which are zero where it cannot see.
template <class T>
NOINLINE void weigh_scores(float* scores, int from, int tokens, Sight sight, float soft_cap,
                           Lookahead<T>& next, Partial out) {
  const int end = static_cast<int>(round_up(tokens, kLanes));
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
  Vec tops = splat(-__FLT_MAX__), totals = splat(0);
  for (int i = from; i < end; i += kLanes) tops = max(tops, load(scores + i));
  const float top = max_lanes(tops);
  Lookahead<T> ahead = next;
  for (int i = from; i < end; i += kLanes) {
    ahead.advance();
    const Vec weights = exp(load(scores + i) - splat(top));
    store(scores + i, paired(weights));
    totals = totals + weights;
  }
  next = ahead;
  out.top() = top;
  out.total() = sum_lanes(totals);
}

// Sums the weighted values of the tokens from `first` to `end`, for the features from `d` on.
template <int Rows, int Columns, class T>
INLINE void mix_values(const float* weights, const Span<T>& span, int first, int end,
                       int64_t to_values, int64_t d, Lookahead<T>& next, Partial out) {
  Lookahead<T> ahead = next;
  for (; d + Columns * kLanes <= out.width; d += Columns * kLanes) {
    Tile<Rows, Columns> tile;
    const auto add_group = [&](int token, int from, int depth) INLINE_LAMBDA {
      // The softmax has already made one of the four calls that prefetch.
      UNROLL for (int c = 0; c < Columns - (Columns == 4 && Rows > 1); ++c) ahead.advance();
      const T* panels = opaque(span.keys[token / kDepth] + to_values + d * kDepth);
      const auto values = [&](int k, int c, int part) INLINE_LAMBDA {
        return load_part<kLanes>(k, part, panels + c * kPassSize);
      };
      tile.template accumulate<kSpan>(opaque(weights + token), values, from, depth);
    };
    // Slots outside the range hold anything, and zero times NaN is NaN: they are left out.
    for (int token = first / kDepth * kDepth; token < end; token += kDepth) {
      for (; token >= first && token + kDepth <= end; token += kDepth) add_group(token, 0, kDepth);
      if (token < end) add_group(token, first - token, end - token);
    }
    tile.for_each([&](int r, int c, const Vec& sum) INLINE_LAMBDA {
      store(out[r].values + d + c * kLanes, sum);
    });
  }
  next = ahead;
  if constexpr (Columns > 1) {
    mix_values<Rows, 1>(weights, span, first, end, to_values, d, next, out);
  }
}

// The rows are in the order of their positions, and at least one of them sees some of the span.
template <int Rows, class T>
NOINLINE void attend_span(const float* queries, const Sight* sights, float soft_cap,
                          const CacheView<T>& cache, const Span<T>& span, Lookahead<T>& next,
                          Partial out) {
  alignas(kCacheLine) float scores[Rows * kSpan];
  const int seen = greater(sights[0].first, 0), tokens = lesser(sights[Rows - 1].end, kSpan);
  const int keys_from = seen / kStretch * kStretch, values_from = seen / kDepth * kDepth;

  score_keys<Rows>(queries, span, keys_from, tokens, cache.width, next, scores);
  for (int r = 0; r < Rows; ++r) {
    weigh_scores(scores + r * kSpan, keys_from, tokens, sights[r], soft_cap, next, out[r]);
  }
  apply_scales<Rows>(scores, span, values_from, tokens, cache.to_values() + kDepth * cache.width);
  mix_values<Rows, tile_columns(Rows, 4)>(scores, span, seen, tokens, cache.to_values(), 0, next,
                                          out);
}

}  // namespace
}  // namespace jaxllm
