// The bfloat16 product on tiles that is behind linear layers and both halves of attention.
//
// A sum takes its terms kTileDepth at a time, in order, and no row of a tile affects another. So
// the number of rows never changes a bit of the result.
#pragma once

#include "../tile.h"
#include "tiles.h"

namespace jaxllm {
namespace {

constexpr int kTileDepth = kRowBytes / sizeof(Bfloat16);  // terms that one instruction adds
static_assert(kTileDepth == kGroup, "weights are padded to whole tiles");

// The left side of a product. A band is as many rows as a tile has.
struct Left {
  const Bfloat16* data;
  int64_t row_stride, tile_stride, band_stride;  // in elements
};

// Rows, packed so that each tile is one run: [bands, depth / kTileDepth, height, kTileDepth].
struct Bands {
  Bfloat16* data;
  int64_t depth;
  int height;

  static int height_for(int64_t rows) {
    return static_cast<int>(lesser<int64_t>(rows, kTileHeight));
  }
  static int64_t size(int64_t rows, int64_t depth) {
    return round_up(rows, height_for(rows)) * depth;
  }

  Left from(int64_t row) const {
    return {data + row * depth, kTileDepth, height * kTileDepth, height * depth};
  }

  // Rounds `x` times `scale` into a row. Terms from `count` on are zero.
  INLINE void set_row(int64_t row, const float* x, int64_t count, float scale = 1) const {
    Bfloat16* to = data + row / height * height * depth + row % height * kTileDepth;
    for (int64_t k = 0; k < depth; k += kTileDepth, to += height * kTileDepth) {
      store_bfloat16(to, load(x + k, count - k) * splat(scale),
                     load(x + k + kLanes, count - k - kLanes) * splat(scale));
    }
  }
};

// The right side: panels (see panel.h), of which a tile is kTileDepth rows.
struct Panels {
  const Bfloat16* data;
  int64_t stride;  // elements from one to the next
};

// The side of a product that the next one reads again, and that should stay in the L1 cache.
enum class Reused { kLeft, kRight };

// The sums of `Rows` bands with `Columns` panels, which are in the tile registers.
template <int Rows, int Columns>
struct Sums {
  static_assert(Rows * Columns <= kSumTiles && Rows <= 2);

  template <class F>
  static INLINE void for_each(F f) {
    each_index<Rows * Columns>([&](auto tile)
                                   INLINE_LAMBDA { f(tile, tile / Columns, tile % Columns); });
  }

  static INLINE void clear() {
    for_each([](auto tile, int, int) INLINE_LAMBDA { zero_tile<tile>(); });
  }

  // `out` is a float32 matrix of `width` columns, and a band has kTileHeight of its rows.
  static INLINE void store(float* out, int64_t width) {
    for_each([&](auto tile, int r, int c) INLINE_LAMBDA {
      store_tile<tile>(out + r * kTileHeight * width + c * kLanes, width * sizeof(float));
    });
  }

  static INLINE void load(const float* from, int64_t width) {
    for_each([&](auto tile, int r, int c) INLINE_LAMBDA {
      load_tile<tile>(from + r * kTileHeight * width + c * kLanes, width * sizeof(float));
    });
  }

  // Adds the terms from `first` to `end`. `between` is called after each tile of them, to prefetch.
  template <Reused Side, class F>
  static INLINE void add(Left left, Panels right, int64_t first, int64_t end, F between) {
    const Bfloat16* x = left.data + first / kTileDepth * left.tile_stride;
    const Bfloat16* panel = right.data + first * kLanes;
    for (int64_t k = first; k < end; k += kTileDepth) {
      each_index<Rows>([&](auto r) INLINE_LAMBDA {
        constexpr int kRow = r;
        fetch<kLeft + kRow, Side == Reused::kLeft>(x + r * left.band_stride, left.row_stride);
        each_index<Columns>([&](auto c) INLINE_LAMBDA {
          if (kRow == 0)
            fetch<kRight + c % 2, Side == Reused::kRight>(panel + c * right.stride, kTileDepth);
          multiply_bfloat16<kRow * Columns + c, kLeft + kRow, kRight + c % 2>();
        });
      });
      x += left.tile_stride, panel += kTileDepth * kLanes;
      between();
    }
  }

 private:
  template <int Tile, bool Keep>
  static INLINE void fetch(const Bfloat16* from, int64_t stride) {
    if constexpr (Keep) load_tile<Tile>(from, stride * sizeof(Bfloat16));
    if constexpr (!Keep) stream_tile<Tile>(from, stride * sizeof(Bfloat16));
  }
};

}  // namespace
}  // namespace jaxllm
