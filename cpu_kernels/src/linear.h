// Linear layers and embedding look-ups, straight from packed weights.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace jaxllm {
namespace {

// A row block's activations stay in the L2 cache while the weights stream past them.
constexpr int64_t kRowBlockBytes = 256 << 10;
constexpr int64_t kLeastBlockRows = 48;
// How far a pass that is bound by memory asks for weights ahead of their use.
constexpr int64_t kPrefetchBytes = 1024;

// A strip is kStreams panels, spaced evenly through the matrix. A thread that takes consecutive
// strips therefore reads kStreams unbroken runs of memory.
INLINE int64_t num_strips(const Weight& weight) {
  return ceil_div(weight.out_features, kLanes * kStreams);
}

// Where a pass prefetches: `offset` bytes into each panel, moving `pace` bytes per line it reads.
struct Prefetch {
  int64_t offset, pace;
};

template <int Rows, int Columns, class T>
void multiply_panels(const float* x, const Projection& projection, int64_t first_panel,
                     Prefetch prefetch, float* out) {
  constexpr int kLines = kDepth * kLanes * sizeof(T) / kCacheLine;
  const Weight& weight = projection.weight;
  const int64_t depth = round_up(weight.in_features, kDepth);
  const int64_t apart = num_strips(weight) * depth * kLanes;
  const T* panel = static_cast<const T*>(weight.panels) + first_panel * depth * kLanes;
  const char* ahead = reinterpret_cast<const char*>(panel) + prefetch.offset;

  Tile<Rows, Columns> tile;
  for (int64_t k = 0; k < depth; k += kDepth, x += Rows * kDepth, panel += kDepth * kLanes) {
    UNROLL for (int line = 0; line < kLines; ++line, ahead += prefetch.pace) {
      UNROLL for (int c = 0; c < Columns; ++c) __builtin_prefetch(ahead + c * apart * sizeof(T));
    }
    tile.template accumulate<kDepth>(
        x, [&](int i, int c) INLINE_LAMBDA { return load_row<kLanes>(i, panel + c * apart); });
  }
  tile.for_each([&](int r, int c, const Vec& sum) INLINE_LAMBDA {
    const int64_t column = (first_panel + c * num_strips(weight)) * kLanes;
    store(out + r * weight.out_features + column, sum, weight.out_features - column);
  });
}

// Multiplies `count` row tiles, from tile `first` on, with one strip.
template <class T>
void multiply_strip(const float* packed, Split tiles, int64_t first, int count,
                    const Projection& projection, int64_t strip) {
  const Weight& weight = projection.weight;
  const int64_t depth = round_up(weight.in_features, kDepth);
  const int64_t panel_bytes = depth * kLanes * sizeof(T);
  for (int t = 0; t < count; ++t) {
    // One tile uses each weight once, so it looks a little ahead. Several tiles share the work
    // of fetching the next strip, which hides the memory traffic behind their arithmetic.
    const Prefetch prefetch =
        count == 1 ? Prefetch{kPrefetchBytes, kCacheLine}
                   : Prefetch{panel_bytes + panel_bytes * t / count, ceil_div(kCacheLine, count)};
    const int64_t row = tiles.start(first + t);
    with_rows(tiles.length(first + t), [&](auto rows) {
      constexpr int kColumns = tile_columns(rows, kStreams);
      for (int stream = 0; stream < kStreams; stream += kColumns) {
        multiply_panels<rows, kColumns, T>(packed + row * depth, projection,
                                           strip + stream * num_strips(weight), prefetch,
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
  int64_t strips = 0;
  for (int p = 0; p < count; ++p) strips += num_strips(projections[p].weight);

  parallel_for(blocks.parts * strips, [&](int64_t task) {
    const int64_t block = task / strips;
    int64_t strip = task % strips;
    const Projection* projection = projections;
    while (strip >= num_strips(projection->weight)) strip -= num_strips(projection++->weight);
    with_type(projection->weight.dtype, [&](auto type) {
      multiply_strip<decltype(type)>(packed, tiles, blocks.start(block), blocks.length(block),
                                     *projection, strip);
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
