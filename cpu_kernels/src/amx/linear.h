// Linear layers on bfloat16 weights, whose panels are already in the order that tiles take.
#pragma once

#include "../strips.h"
#include "product.h"

namespace jaxllm {
namespace {

// A block of the activations stays in the L2 cache while the weights stream past it. Long rows are
// taken in several passes, so that a block has enough of them to pay for reading the weights.
constexpr int64_t kBlockBytes = 1 << 20, kPassDepth = 2048;
constexpr int64_t kAhead = 4096;  // elements by which a band's prefetching leads its reading
constexpr int kPair = 2;  // bands, and panels, that are multiplied together

// One band is bound by memory, so it reads a strip's panels side by side.
template <int Columns>
NOINLINE void multiply_band(const Bands& x, const Projection& projection, Strip strip) {
  const int64_t panel = x.depth * kLanes;
  const Panels panels{static_cast<const Bfloat16*>(projection.weight.panels) + strip.first * panel,
                      strip.spacing * panel};
  const UsingTiles tiles(x.height);
  const Bfloat16* ahead = panels.data + kAhead;
  Sums<1, Columns>::clear();
  Sums<1, Columns>::template add<Reused::kLeft>(x.from(0), panels, 0, x.depth, [&]() INLINE_LAMBDA {
    for (int line = 0; line < kTileHeight; ++line, ahead += kTileDepth) {
      UNROLL for (int c = 0; c < Columns; ++c) prefetch_line(ahead + c * panels.stride);
    }
  });
  alignas(kCacheLine) float sums[kTileHeight * Columns * kLanes];
  Sums<1, Columns>::store(sums, Columns * kLanes);
  for (int c = 0; c < Columns; ++c) {
    const int64_t column = (strip.first + c * strip.spacing) * kLanes;
    write_sums(sums + c * kLanes, Columns * kLanes, x.height, projection, 0, column);
  }
}

struct Range {
  int64_t first, end;
};

// Adds `terms` to the sums of some rows and of the pair of panels that starts at `column`. Between
// passes they wait in `unfinished`, which has the output's shape.
NOINLINE void multiply_block(const Bands& x, Range rows, Range terms, const Projection& projection,
                             int64_t column, float* unfinished) {
  constexpr int kSide = kPair * kLanes;
  const int64_t width = projection.weight.out_features, panel = x.depth * kLanes;
  const Panels panels{static_cast<const Bfloat16*>(projection.weight.panels) + column * x.depth,
                      panel};
  const UsingTiles tiles(kTileHeight);
  // The rows share the fetching of the next pair of panels, which hides it behind their arithmetic.
  const Bfloat16* ahead = panels.data + kPair * panel + terms.first * kLanes;
  const Bfloat16* const ahead_end = ahead + (terms.end - terms.first) * kLanes;
  const int64_t lines = ceil_div(kTileHeight, ceil_div(rows.end - rows.first, kSide));
  const bool last = terms.end == x.depth;
  const bool is_plain = !projection.bias && projection.epilogue == Epilogue::kReplace;
  const Projection to_keep{projection.weight, nullptr, unfinished};
  alignas(kCacheLine) float sums[kSide * kSide];

  for (int64_t row = rows.first; row < rows.end; row += kSide) {
    const int64_t count = lesser<int64_t>(kSide, rows.end - row);
    float *out = projection.out + row * width + column, *kept = unfinished + row * width + column;
    const float *wanted = last ? out : kept, *const wanted_end = wanted + count * width;
    const auto prefetch = [&]() INLINE_LAMBDA {
      for (int64_t i = 0; i < lines && ahead < ahead_end; ++i, ahead += kTileDepth) {
        UNROLL for (int c = 0; c < kPair; ++c) prefetch_line(ahead + c * panel);
      }
      for (int i = 0; i < 2 && wanted < wanted_end; ++i, wanted += width)
        prefetch_run<kSide>(wanted);
    };
    const bool whole = count == kSide && column + kSide <= width;
    const auto multiply = [&](auto shape) INLINE_LAMBDA {
      if (terms.first == 0) {
        shape.clear();
      } else if (whole) {
        shape.load(kept, width);
      } else {
        for (int64_t i = 0; i < count * kPair; ++i) {
          const int64_t c = i % kPair * kLanes;
          store(sums + i * kLanes, load(kept + i / kPair * width + c, width - column - c));
        }
        shape.load(sums, kSide);
      }
      shape.template add<Reused::kRight>(x.from(row), panels, terms.first, terms.end, prefetch);
      if (whole && (!last || is_plain)) return shape.store(last ? out : kept, width);
      shape.store(sums, kSide);
      for (int c = 0; c < kSide; c += kLanes) {
        write_sums(sums + c, kSide, count, last ? projection : to_keep, row, column + c);
      }
    };
    count > kTileHeight ? multiply(Sums<kPair, kPair>{}) : multiply(Sums<1, kPair>{});
  }
}

void multiply_blocks(const Bands& x, int64_t rows, const Projection* projections, int count) {
  constexpr int kSide = kPair * kLanes;
  const auto num_pairs = [](const Projection& p) { return ceil_div(p.weight.out_features, kSide); };
  const int together = is_gated_pair(projections, count) ? 2 : 1;
  int64_t pairs = 0;
  for (int p = 0; p < count; p += together) pairs += num_pairs(projections[p]);
  const Split passes = Split::at_most(x.depth / kTileDepth, kPassDepth / kTileDepth);
  // Only the last projection can have an epilogue, which needs what its output holds.
  const int64_t size = passes.parts > 1 ? rows * projections[count - 1].weight.out_features : 0;
  float* const apart = size ? scratch<float>(Scratch::kRepacked, size) : projections[count - 1].out;
  for (int64_t pass = 0; pass < passes.parts; ++pass) {
    const Range terms{passes.start(pass) * kTileDepth, passes.start(pass + 1) * kTileDepth};
    const int64_t row_bytes = (terms.end - terms.first) * sizeof(Bfloat16);
    const Split blocks = Split::at_most(ceil_div(rows, kSide), kBlockBytes / row_bytes / kSide);
    parallel_for(blocks.parts * pairs, [&](int64_t task) {
      const int64_t block = task / pairs;
      const Range own{blocks.start(block) * kSide, lesser(blocks.start(block + 1) * kSide, rows)};
      int64_t pair = task % pairs;
      const Projection* projection = projections;
      while (pair >= num_pairs(*projection)) pair -= num_pairs(*projection++);
      for (const Projection* p = projection; p < projection + together; ++p) {
        float* unfinished = p->epilogue == Epilogue::kReplace ? p->out : apart;
        multiply_block(x, own, terms, *p, pair * kSide, unfinished);
      }
    });
  }
}

void tile_linear(const Input& input, const Projection* projections, int count) {
  const int64_t rows = input.rows;
  if (rows == 0) return;
  const int64_t features = projections[0].weight.in_features, depth = padded_depth(features);
  const Bands bands{scratch<Bfloat16>(Scratch::kShared, Bands::size(rows, depth)), depth,
                    Bands::height_for(rows)};
  parallel_rows(rows, depth, [&](int64_t row) {
    bands.set_row(row, input_rows(input, row, 1, features), features);
  });
  if (rows > kTileHeight) return multiply_blocks(bands, rows, projections, count);
  const auto multiply = [&](const Projection& projection, Strip strip, int64_t, int) {
    (strip.count == 1 ? multiply_band<1> : multiply_band<kStreams>)(bands, projection, strip);
  };
  for_each_strip<kTileHeight>(projections, count, Split{rows, 1}, kStreams, 1,
                              depth * sizeof(Bfloat16), multiply);
}

}  // namespace
}  // namespace jaxllm
