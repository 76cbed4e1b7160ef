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

// Calls f(projection, strip, first tile, number of tiles) for each strip and each row block.
// `columns` is the width of the first tile, which has the fewest rows and so is the widest.
template <int TileRows, class F>
INLINE void for_each_strip(const Projection* projections, int count, Split tiles, int columns,
                           int64_t row_bytes, F f) {
  const int64_t block_rows = greater(kLeastBlockRows, kRowBlockBytes / row_bytes);
  const Split blocks = Split::at_most(tiles.parts, block_rows / TileRows);
  // Wide strips reuse a tile's activations. Without row blocks to share out, narrow ones balance
  // the threads better.
  const int width = blocks.parts > 1 ? kStreams : columns;
  const auto num_strips = [=](const Projection& projection) {
    return ceil_div(projection.weight.out_features, kLanes * width);
  };
  int64_t strips = 0;
  for (int p = 0; p < count; ++p) strips += num_strips(projections[p]);

  parallel_for(blocks.parts * strips, [&](int64_t task) {
    const int64_t block = task / strips;
    int64_t strip = task % strips;
    const Projection* projection = projections;
    while (strip >= num_strips(*projection)) strip -= num_strips(*projection++);
    f(*projection, Strip{strip, num_strips(*projection), width}, blocks.start(block),
      blocks.length(block));
  });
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
