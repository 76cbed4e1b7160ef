// How a linear layer is cut into tasks, whatever the type of its weights.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace jaxllm {
namespace {

// A row block's activations stay in the L2 cache while the weights stream past them.
constexpr int64_t kRowBlockBytes = 384 << 10;
constexpr int64_t kLeastBlockRows = 48;

// A task's share of a weight: `count` panels from `first` on, spaced evenly through the matrix.
// A thread that takes consecutive strips therefore reads `count` unbroken runs of memory.
struct Strip {
  int64_t first, spacing;
  int count;
};

// A tile prefetches `ahead` elements beyond those it reads, less `lag` with every pass.
struct Prefetch {
  int64_t ahead, lag;

  // For tile `t` of the `count` that share the fetching of the next strip, which hides it behind
  // their arithmetic. `panel` and `pass` are sizes, in elements.
  static Prefetch share(int t, int count, int64_t panel, int64_t pass) {
    return {panel + panel * t / count, pass - pass / count};
  }
};

// Prefetches a run of memory in `calls` equal shares.
class Prefetcher {
 public:
  Prefetcher(const void* from, int64_t bytes, int64_t calls)
      : at_(static_cast<const char*>(from)),
        end_(at_ + bytes),
        lines_(ceil_div(bytes, calls * kCacheLine)) {}

  INLINE void advance() {
    for (int64_t i = 0; i < lines_ && at_ < end_; ++i, at_ += kCacheLine) prefetch_line(at_);
  }

 private:
  const char *at_, *end_;
  int64_t lines_;
};

// Calls f(projection, strip, first tile, number of tiles) for each strip and each row block.
// `columns` is the width of the first tile, which has the fewest rows and so is the widest. If
// threads would be left idle, strips are `narrowest` wide, and the rows are cut into more blocks.
template <int TileRows, class F>
INLINE void for_each_strip(const Projection* projections, int count, Split tiles, int columns,
                           int narrowest, int64_t row_bytes, F f) {
  const int64_t block_rows = greater(kLeastBlockRows, kRowBlockBytes / row_bytes);
  Split blocks = Split::at_most(tiles.parts, block_rows / TileRows);
  // Wide strips reuse a tile's activations. Without row blocks to share out, narrow ones balance
  // the threads better.
  int width = blocks.parts > 1 ? kStreams : columns;
  const auto num_strips = [&](const Projection& projection) {
    return ceil_div(projection.weight.out_features, kLanes * width);
  };
  const auto all_strips = [&] {
    int64_t strips = 0;
    for (int p = 0; p < count; ++p) strips += num_strips(projections[p]);
    return strips;
  };
  const int64_t wanted = kTasksPerThread * num_threads();
  if (blocks.parts * all_strips() < wanted) width = narrowest;
  const int64_t strips = all_strips();
  blocks.parts = lesser(greater(blocks.parts, wanted / greater<int64_t>(strips, 1)), tiles.parts);

  parallel_for(blocks.parts * strips, [&](int64_t task) {
    const int64_t block = task / strips;
    int64_t strip = task % strips;
    const Projection* projection = projections;
    while (strip >= num_strips(*projection)) strip -= num_strips(*projection++);
    f(*projection, Strip{strip, num_strips(*projection), width}, blocks.start(block),
      blocks.length(block));
  });
}

// Copies `rows` of sums, which are `stride` apart, to the output from `row` and `column` on.
INLINE void write_sums(const float* sums, int64_t stride, int64_t rows,
                       const Projection& projection, int64_t row, int64_t column, bool add_bias) {
  const int64_t width = projection.weight.out_features, left = width - column;
  if (left <= 0) return;
  const bool biased = add_bias && projection.bias;
  const Vec bias = biased ? load(projection.bias + column, left) : splat(0);
  for (int64_t r = 0; r < rows; ++r) {
    const Vec sum = load(sums + r * stride);
    store(projection.out + (row + r) * width + column, biased ? sum + bias : sum, left);
  }
}

// Adds the projection's bias, if it has one, to the results of a tile.
template <int Rows, int Columns>
INLINE void add_bias(const Projection& projection, int64_t first, int64_t spacing, float* out) {
  const int64_t features = projection.weight.out_features;
  for (int i = 0; projection.bias && i < Rows * Columns; ++i) {
    const int64_t column = (first + i % Columns * spacing) * kLanes, left = features - column;
    float* sums = out + i / Columns * features + column;
    store(sums, load(sums, left) + load(projection.bias + column, left), left);
  }
}

}  // namespace
}  // namespace jaxllm
