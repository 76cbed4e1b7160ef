// Linear layers and embedding look-ups, straight from packed weights.
#pragma once

#include "strips.h"

namespace jaxllm {
namespace {

// Zen 4 gains from prefetching much farther ahead than Zen 3, which has no AVX-512.
constexpr int kFarther = kWidth == 16 ? 6 : kWidth == 8 ? 2 : 1;
// Zen 1 reads a tenth faster if a line is prefetched as each is used, and not a pass's all at once.
template <int Rows>
constexpr bool kPrefetchesByLine = kWidth == 8 && Rows <= 4;

template <int Rows, int Columns, class T>
NOINLINE void multiply_panels(const float* x, const Projection& projection, int64_t first,
                              int64_t spacing, Prefetch prefetch, int64_t row) {
  const Weight& weight = projection.weight;
  const int64_t depth = padded_depth(weight.in_features);
  const T* panels[Columns];
  UNROLL for (int c = 0; c < Columns; ++c) {
    panels[c] = static_cast<const T*>(weight.panels) + (first + c * spacing) * depth * kLanes;
  }

  if (projection.epilogue == Epilogue::kAdd) {
    const float* residual = projection.out + row * weight.out_features + first * kLanes;
    for (int r = 0; r < Rows; ++r, residual += weight.out_features) {
      UNROLL for (int c = 0; c < Columns; ++c) prefetch_line(residual + c * spacing * kLanes);
    }
  }

  Tile<Rows, Columns> tile;
  for (const float* end = x + Rows * depth; x < end; x += Rows * kDepth) {
    UNROLL for (int c = 0; c < Columns && !kPrefetchesByLine<Rows>; ++c) {
      prefetch_run<kPassSize>(opaque(panels[c] + prefetch.ahead));
    }
    tile.template accumulate<kDepth>(x, [&](int k, int c, int part) INLINE_LAMBDA {
      if (kPrefetchesByLine<Rows> && part == 0 && k * kLanes * sizeof(T) % kCacheLine == 0) {
        prefetch_line(panels[c] + prefetch.ahead + k * kLanes);
      }
      return load_part<kLanes>(k, part, panels[c]);
    });
    UNROLL for (int c = 0; c < Columns; ++c) panels[c] = opaque(panels[c] + kPassSize);
    prefetch.ahead -= prefetch.lag;
  }
  alignas(kCacheLine) float sums[Columns][Rows * kLanes];
  tile.for_each([&](int r, int c, const Vec& sum)
                    INLINE_LAMBDA { store(sums[c] + r * kLanes, sum); });
  for (int c = 0; c < Columns; ++c) {
    write_sums(sums[c], kLanes, Rows, projection, row, (first + c * spacing) * kLanes);
  }
}

// Multiplies `count` row tiles, from tile `first` on, with one strip.
template <class T>
void multiply_strip(const float* packed, Split tiles, int64_t first, int count,
                    const Projection& projection, Strip strip) {
  const Weight& weight = projection.weight;
  const int64_t depth = padded_depth(weight.in_features), panel = depth * kLanes;
  for (int t = 0; t < count; ++t) {
    const int64_t row = tiles.start(first + t);
    const auto multiply = [&](auto rows, auto columns) INLINE_LAMBDA {
      // A lone tile is bound by memory. The more runs it reads, the less far it prefetches in each.
      constexpr int kPasses = kFarther * (columns == 1 ? 8 : kStreams / columns);
      const Prefetch prefetch = count == 1 ? Prefetch{kPasses * kPassSize, 0}
                                           : Prefetch::share(t, count, panel, kPassSize);
      for (int i = 0; i < strip.count; i += columns) {
        multiply_panels<rows, columns, T>(packed + row * depth, projection,
                                          strip.first + i * strip.spacing, strip.spacing, prefetch,
                                          row);
      }
    };
    with_rows(tiles.length(first + t), [&](auto rows) {
      if constexpr (rows == 1) {
        if (strip.count == 1) return multiply(rows, rows);
      }
      multiply(rows, std::integral_constant<int, tile_columns(rows, kStreams)>{});
    });
  }
}

// Packs the input, times `scale`, as the left side of one tile after another.
inline const float* pack_tiles(const Input& input, Split tiles, int64_t features, int64_t depth,
                               float scale) {
  float* packed = scratch<float>(Scratch::kShared, input.rows * depth);
  parallel_rows(tiles.parts, 4 * kTileRows * depth, [&](int64_t t) {
    const int64_t first = tiles.start(t);
    const int length = tiles.length(t);
    for (int r = 0; r < length; ++r) {
      const float* x = input_rows(input, first + r, 1, features);
      pack_row(x, features, depth, scale, r, length, packed + first * depth);
    }
    pair_up(packed + first * depth, length * depth);
  });
  return packed;
}

// Projects the same input through several weights of one type, packing it and waking the threads
// only once.
template <class T>
void linear_as(const Input& input, const Projection* projections, int count) {
  const int64_t rows = input.rows;
  if (rows == 0) return;
  const int64_t features = projections[0].weight.in_features;
  const int64_t depth = padded_depth(features);
  const Split tiles = Split::at_most(rows, kTileRows);
  const float* packed = pack_tiles(input, tiles, features, depth, 1);

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    multiply_strip<T>(packed, tiles, first, length, projection, strip);
  };
  const int columns = tile_columns(tiles.length(0), kStreams);
  for_each_strip<kTileRows>(projections, count, tiles, columns, rows == 1 ? 1 : columns,
                            depth * sizeof(float), multiply);
}

inline void linear(const Input& input, const Projection* projections, int count) {
  with_type(projections[0].weight.dtype,
            [&](auto type) { linear_as<decltype(type)>(input, projections, count); });
}

// Reads rows of a packed matrix, so that tied embeddings need no second copy.
inline void embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features;
  with_type(table.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_rows(rows, width * kLanes, [&](int64_t row) {
      const T* panel = static_cast<const T*>(table.panels) +
                       ids[row] / kLanes * padded_depth(width) * kLanes;
      for (int64_t k = 0; k < width; ++k) {
        out[row * width + k] = widen(panel[panel_index<T, kLanes>(k, ids[row] % kLanes)]);
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
