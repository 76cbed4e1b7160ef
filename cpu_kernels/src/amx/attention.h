// Attention over a bfloat16 cache, on tiles.
//
// A tile needs 16 keys or 32 values at even distances, and a block may have only 8. So a task first
// copies each span into panels, which all of its rows then share.
#pragma once

#include "../attention.h"
#include "product.h"

namespace jaxllm {
namespace {

// e^x for x <= 0, within 1e-4 of its value, which is enough for what is rounded to bfloat16.
INLINE Vec rough_exp(const Vec& x) {
#ifdef JAXLLM_AMX_TWIN
  return exp(x);
#else
  const Floats power = x.part[0] * 1.44269504f;
  const Floats fraction =
      _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  constexpr float kTerms[] = {0.227644f, 0.69511701f, 1};  // a minimax fit of 2^fraction
  Floats series = broadcast(0.07706795f);
  UNROLL for (float term : kTerms) series = fused(series, fraction, broadcast(term));
  return {_mm512_maskz_scalef_ps(0xffff, series, power)};
#endif
}

// One task's queries, which attend to a span `height` rows at a time.
class TileAttention {
  using T = Bfloat16;

 public:
  static constexpr int kTaskRows = 256;
  const int64_t height;

  TileAttention(const CacheView<T>& cache, int64_t rows, float soft_cap)
      : height(rows <= kTileHeight ? rows : 2 * kTileHeight),
        cache_(cache),
        rows_(rows),
        depth_(round_up(cache.width, kTileDepth)),
        soft_cap_(soft_cap),
        keys_(scratch<T>(Scratch::kOperands, 2 * kSpan * depth_ + Bands::size(rows, depth_))),
        values_(keys_ + kSpan * depth_),
        queries_{values_ + kSpan * depth_, depth_, Bands::height_for(rows)},
        tiles_(queries_.height) {}

  template <class Row>
  void set_queries(Row row, int64_t head_dim, float scale) {
    for (int64_t r = 0; r < rows_; ++r) queries_.set_row(r, row(r), head_dim, scale);
  }

  // Copies the tokens from `first` to `end`, which are all that any row sees.
  NOINLINE void open(const Span<T>& span, int first, int end, Lookahead<T>& next) {
    Lookahead<T> ahead = next;  // a copy can stay in registers
    const int from = first / kTileDepth * kTileDepth, to = round_up(end, kTileDepth);
    for (int token = from; token < to; token += kLanes) copy_keys(span, token, ahead);
    for (int token = from; token < to; token += kDepth) copy_values(span, token, ahead);
    next = ahead;
    // The other slots hold anything. Their scores are masked, but zero times NaN is NaN.
    clear_values(from, first);
    clear_values(end, to);
  }

  // The rows are in the order of their positions, and at least one of them sees some of the span.
  void attend(int64_t first, int count, const Sight* sights, const Span<T>&, Lookahead<T>& ahead,
              Partial out) {
    if (count > kTileHeight) return attend_bands<2>(first, count, sights, ahead, out);
    attend_bands<1>(first, count, sights, ahead, out);
  }

 private:
  static constexpr int kPitch = kSpan + kLanes;  // of the scores, so that rows share no cache set

  // Two groups, of kDepth columns each, become one panel.
  INLINE void copy_keys(const Span<T>& span, int token, Lookahead<T>& ahead) const {
    constexpr int kHalf = kRowBytes / 2;
    const T *low = span.keys[token / kDepth], *high = span.keys[token / kDepth + 1];
    T* to = keys_ + token * depth_;
    const int64_t width = cache_.width;
    for (int64_t d = 0; d < width; d += kLanes, to += kLanes * kLanes) {
      ahead.advance();
      UNROLL for (int pair = 0; pair < kLanes; pair += 2) {
        store_halves(to + pair * kLanes, low + (d + pair) * kDepth, high + (d + pair) * kDepth);
      }
    }
    if (width < depth_) std::memset(to, 0, kLanes * kHalf);
  }

  INLINE void copy_values(const Span<T>& span, int token, Lookahead<T>& ahead) const {
    const T* from = span.keys[token / kDepth] + cache_.to_values();
    T* to = values_ + token * kLanes;
    for (int64_t d = 0, width = cache_.width; d < width; d += kLanes) {
      if (d % kTileDepth == 0) ahead.advance();
      std::memcpy(to + d * kSpan, from + d * kDepth, kPassSize * sizeof(T));
    }
  }

  void clear_values(int first, int end) const {
    for (int token = first & ~1; token < end; token += 2) {
      const uint32_t kept = (token < first ? 0xffff : 0) | (token + 1 >= end ? 0xffff0000 : 0);
      for (int64_t d = 0; d < cache_.width; d += kLanes) {
        auto* pairs = reinterpret_cast<float*>(values_ + d * kSpan + token * kLanes);
        store(pairs, each([=](Floats x) { return (Floats)((Words)x & kept); }, load(pairs)));
      }
    }
  }

  // Multiplies `left` with the panels for the columns from `column` to `end_column`.
  template <int Rows, int Columns = kSumTiles / Rows>
  static INLINE void multiply(Left left, Panels right, int64_t first_term, int64_t end_term,
                              int64_t column, int64_t end_column, Lookahead<T>& ahead, float* out,
                              int64_t width) {
    for (; column + Columns * kLanes <= end_column; column += Columns * kLanes) {
      const Panels own{right.data + column / kLanes * right.stride, right.stride};
      Sums<Rows, Columns>::clear();
      Sums<Rows, Columns>::template add<Reused::kLeft>(left, own, first_term, end_term,
                                                       [&]() INLINE_LAMBDA {
                                                         for (int i = 0; i < 2 * Columns; ++i)
                                                           ahead.advance();
                                                       });
      Sums<Rows, Columns>::store(out + column, width);
    }
    if constexpr (Columns > 1) {
      multiply<Rows, Columns / 2>(left, right, first_term, end_term, column, end_column, ahead, out,
                                  width);
    }
  }

  template <int Rows>
  NOINLINE void attend_bands(int64_t first, int count, const Sight* sights, Lookahead<T>& next,
                             Partial out) const {
    alignas(kCacheLine) float scores[Rows * kTileHeight * kPitch];
    const int from = greater(sights[0].first, 0) / kTileDepth * kTileDepth;
    const int to = round_up(lesser(sights[count - 1].end, kSpan), kTileDepth);
    Lookahead<T> ahead = next;
    multiply<Rows>(queries_.from(first), {keys_, depth_ * kLanes}, 0, depth_, from, to, ahead,
                   scores, kPitch);

    // A row's weights take the place of its scores.
    for (int r = 0; r < count; ++r) {
      out[r].top() = finish_scores(scores + r * kPitch, from, to, sights[r], soft_cap_);
    }
    for (int r = 0; r < count; ++r) {
      float* row = scores + r * kPitch;
      const Vec top = splat(out[r].top());
      Vec totals = splat(0);
      for (int i = from; i < to; i += kTileDepth) {
        const Vec low = rough_exp(load(row + i) - top),
                  high = rough_exp(load(row + i + kLanes) - top);
        store_bfloat16(row + i / 2, low, high);
        totals = totals + (low + high);
      }
      out[r].total() = sum_lanes(totals);
    }

    const Left weights{reinterpret_cast<T*>(scores), 2 * kPitch, kTileDepth,
                       2 * kPitch * kTileHeight};
    multiply<Rows>(weights, {values_, kSpan * kLanes}, from, to, 0, cache_.width, ahead, out.values,
                   Partial::size(out.width));
    next = ahead;
  }

  const CacheView<T>& cache_;
  const int64_t rows_, depth_;
  const float soft_cap_;
  T *const keys_, *const values_;  // a span's, as panels whose columns are tokens, or features
  const Bands queries_;
  const UsingTiles tiles_;
};

void tile_attention(const Attention& args) { PagedAttention<Bfloat16, TileAttention>(args).run(); }

}  // namespace
}  // namespace jaxllm
