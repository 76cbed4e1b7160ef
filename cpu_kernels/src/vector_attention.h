// Attention of a few query rows over one span, in vector registers.
#pragma once

#include "attention.h"

namespace jaxllm {
namespace {

constexpr int kStretch = 32;  // the most keys that a tile scores together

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

// Turns each row's scores from `from` to `tokens` into weights, which are zero where it cannot see.
template <class T>
NOINLINE void weigh_scores(float* scores, int rows, int from, int tokens, const Sight* sights,
                           float soft_cap, Lookahead<T>& next, Partial out) {
  const int end = static_cast<int>(round_up(tokens, kLanes));
  // All the rows' tops come first, so that no row's exponentials wait for a chain of comparisons.
  for (int r = 0; r < rows; ++r) {
    out[r].top() = finish_scores(scores + r * kSpan, from, end, sights[r], soft_cap);
  }
  Lookahead<T> ahead = next;
  for (int r = 0; r < rows; ++r, scores += kSpan) {
    const Vec top = splat(out[r].top());
    Vec totals = splat(0);
    for (int i = from; i < end; i += kLanes) {
      ahead.advance();
      const Vec weights = exp(load(scores + i) - top);
      store(scores + i, paired(weights));
      totals = totals + weights;
    }
    out[r].total() = sum_lanes(totals);
  }
  next = ahead;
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
                          const CacheView<T>& cache, const Span<T>& span, const Span<T>& values,
                          Lookahead<T>& next, Partial out) {
  alignas(kCacheLine) float scores[Rows * kSpan];
  const int seen = greater(sights[0].first, 0), tokens = lesser(sights[Rows - 1].end, kSpan);
  const int keys_from = seen / kStretch * kStretch, values_from = seen / kDepth * kDepth;

  score_keys<Rows>(queries, span, keys_from, tokens, cache.width, next, scores);
  weigh_scores(scores, Rows, keys_from, tokens, sights, soft_cap, next, out);
  apply_scales<Rows>(scores, span, values_from, tokens, cache.to_values() + kDepth * cache.width);
  mix_values<Rows, tile_columns(Rows, 4)>(scores, values, seen, tokens, cache.to_values(), 0, next,
                                          out);
}

// One task's queries, which attend to a span `height` rows at a time.
template <class T>
class VectorAttention {
 public:
  static constexpr int kTaskRows = 96;
  const int64_t height;

  VectorAttention(const CacheView<T>& cache, int64_t rows, float soft_cap)
      : height(ceil_div(rows, ceil_div(rows, kMostRows<T>))),
        cache_(cache),
        rows_(rows),
        soft_cap_(soft_cap),
        queries_(scratch<float>(Scratch::kOperands,
                                (cache.is_latent ? rows + kSpan : rows) * cache.width)) {}

  template <class Row>
  void set_queries(Row row, int64_t head_dim, float scale) {
    for (int64_t first = 0; first < rows_; first += height) {
      const int count = static_cast<int>(lesser(height, rows_ - first));
      for (int r = 0; r < count; ++r) {
        pack_row(row(first + r), head_dim, cache_.width, scale, r, count,
                 queries_ + first * cache_.width);
      }
    }
    pair_up(queries_, rows_ * cache_.width);
  }

  // The blocks are read in place. Only a latent cache's values are first copied out of its keys,
  // which costs little beside the many heads that share them.
  void open(const Span<T>& span, int first, int end, Lookahead<T>&) {
    if (!cache_.is_latent) return;
    T* copy = reinterpret_cast<T*>(queries_ + rows_ * cache_.width);
    for (int group = first / kDepth; group * kDepth < end; ++group) {
      keys_as_values(span.keys[group], cache_.width, copy);
      latent_values_.keys[group] = copy;
      copy += kDepth * cache_.width;
    }
  }

  void attend(int64_t first, int count, const Sight* sights, const Span<T>& span,
              Lookahead<T>& ahead, Partial out) {
    with_rows<kMostRows<T>>(count, [&](auto rows) {
      attend_span<rows>(queries_ + first * cache_.width, sights, soft_cap_, cache_, span,
                        cache_.is_latent ? latent_values_ : span, ahead, out);
    });
  }

 private:
  const CacheView<T>& cache_;
  const int64_t rows_;
  const float soft_cap_;
  float* const queries_;
  Span<T> latent_values_;
};

template <class T>
void attention_as(const Attention& args) { PagedAttention<T, VectorAttention<T>>(args).run(); }

inline void paged_attention(const Attention& args) {
  with_cache_type(args.cache.dtype, [&](auto type) { attention_as<decltype(type)>(args); });
}

}  // namespace
}  // namespace jaxllm
