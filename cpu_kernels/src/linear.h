// Linear layers and embedding look-ups, straight from packed weights.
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
};

template <int Rows, int Columns, class T>
NOINLINE void multiply_panels(const float* x, const Projection& projection, int64_t first,
                              int64_t spacing, Prefetch prefetch, float* out) {
  const Weight& weight = projection.weight;
  const int64_t depth = round_up(weight.in_features, kDepth);
  const T* panels[Columns];
  UNROLL for (int c = 0; c < Columns; ++c) {
    panels[c] = static_cast<const T*>(weight.panels) + (first + c * spacing) * depth * kLanes;
  }

  Tile<Rows, Columns> tile;
  for (const float* end = x + Rows * depth; x < end; x += Rows * kDepth) {
    UNROLL for (int c = 0; c < Columns; ++c) prefetch_pass(opaque(panels[c] + prefetch.ahead));
    tile.template accumulate<kDepth>(x, [&](int k, int c, int part) INLINE_LAMBDA {
      return load_part<kLanes>(k, part, panels[c]);
    });
    UNROLL for (int c = 0; c < Columns; ++c) panels[c] = opaque(panels[c] + kPassSize);
    prefetch.ahead -= prefetch.lag;
  }
  tile.for_each([&](int r, int c, const Vec& sum) INLINE_LAMBDA {
    const int64_t column = (first + c * spacing) * kLanes;
    store(out + r * weight.out_features + column, sum, weight.out_features - column);
  });
  for (int i = 0; projection.bias && i < Rows * Columns; ++i) {
    const int64_t column = (first + i % Columns * spacing) * kLanes;
    const int64_t left = weight.out_features - column;
    float* sums = out + i / Columns * weight.out_features + column;
    store(sums, load(sums, left) + load(projection.bias + column, left), left);
  }
}

// Multiplies `count` row tiles, from tile `first` on, with one strip.
template <class T>
void multiply_strip(const float* packed, Split tiles, int64_t first, int count,
                    const Projection& projection, Strip strip) {
  const Weight& weight = projection.weight;
  const int64_t depth = round_up(weight.in_features, kDepth), panel = depth * kLanes;
  for (int t = 0; t < count; ++t) {
    const int64_t row = tiles.start(first + t);
    with_rows(tiles.length(first + t), [&](auto rows) {
      constexpr int kColumns = tile_columns(rows, kStreams);
      // A lone tile is bound by memory and looks a little ahead, the less the more runs it reads.
      // Several tiles share the fetching of the next strip, which hides it behind their arithmetic.
      const Prefetch prefetch =
          count == 1 ? Prefetch{kPassSize * (kColumns == 1 ? 8 : kStreams / kColumns), 0}
                     : Prefetch{panel + panel * t / count, kPassSize - kPassSize / count};
      for (int i = 0; i < strip.count; i += kColumns) {
        multiply_panels<rows, kColumns, T>(packed + row * depth, projection,
                                           strip.first + i * strip.spacing, strip.spacing, prefetch,
                                           projection.out + row * weight.out_features);
      }
    });
  }
}

// Projects the same `x` through several weights, packing it and waking the threads only once.
void linear(const float* x, int64_t rows, const Projection* projections, int count) {
  if (rows == 0) return;
  const int64_t features = projections[0].weight.in_features;
  const int64_t depth = round_up(features, kDepth);
  const Split tiles = Split::at_most(rows, kTileRows);

  float* packed = scratch<float>(Scratch::kShared, rows * depth);
  parallel_rows(tiles.parts, kTileRows * depth, [&](int64_t t) {
    const int64_t first = tiles.start(t);
    const int length = tiles.length(t);
    for (int r = 0; r < length; ++r) {
      pack_row(x + (first + r) * features, features, depth, 1, r, length, packed + first * depth);
    }
  });

  const int64_t block_rows = greater(kLeastBlockRows, kRowBlockBytes / (depth * 4));
  const Split blocks = Split::at_most(tiles.parts, block_rows / kTileRows);
  // Wide strips reuse a tile's activations. Without row blocks to share out, narrow ones balance
  // the threads better. The first tile has the fewest rows, and so the most columns.
  const int width = blocks.parts > 1 ? kStreams : tile_columns(tiles.length(0), kStreams);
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
    with_type(projection->weight.dtype, [&](auto type) {
      multiply_strip<decltype(type)>(packed, tiles, blocks.start(block), blocks.length(block),
                                     *projection, {strip, num_strips(*projection), width});
    });
  });
}

// Reads rows of a packed matrix, so that tied embeddings need no second copy.
void embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features;
  with_type(table.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_rows(rows, width * kLanes, [&](int64_t row) {
      const T* panel = static_cast<const T*>(table.panels) +
                       ids[row] / kLanes * round_up(width, kDepth) * kLanes;
      for (int64_t k = 0; k < width; ++k) {
        out[row * width + k] = widen(panel[panel_index<T, kLanes>(k, ids[row] % kLanes)]);
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
