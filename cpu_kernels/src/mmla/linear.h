// Linear layers on bfloat16 weights, with `bfmmla`. The activations are rounded to bfloat16.
//
// A sum takes its terms four at a time, in order, so the number of rows never changes its bits.
#pragma once

#include "../strips.h"
#include "blocks.h"

namespace jaxllm {
namespace {

constexpr int kTerms = 4;      // that one instruction adds
constexpr int kBlocks = 24;    // that fit in the registers, beside the operands
constexpr int kMostPairs = 6;  // of rows in a tile

// Multiplies a tile, which is [depth / kTerms, Pairs], with `Parts` registers' worth of columns.
template <int Pairs, int Parts>
NOINLINE void multiply_pairs(const Words* x, const Bfloat16* panel, int64_t depth,
                             Prefetch prefetch, float* sums) {
  Floats blocks[Pairs][2 * Parts] = {};
  for (const Words* end = x + depth / kTerms * Pairs; x < end;) {
    prefetch_run<kPassSize>(opaque(panel + prefetch.ahead));
    UNROLL for (int k = 0; k < kDepth; k += kTerms, x += Pairs) {
      UNROLL for (int first = 0; first < Parts; first += 2) {
        Words columns[4];
        UNROLL for (int i = 0; i < 2; ++i) {
          const Bfloat16* at = panel + panel_index<Bfloat16, kLanes>(k, (first + i) * kWidth);
          pair_columns(read<Words>(at), read<Words>(at + 2 * kLanes), columns + 2 * i);
        }
        UNROLL for (int p = 0; p < Pairs; ++p) {
          const Words rows = x[p];
          UNROLL for (int c = 0; c < 4; ++c) {
            add_bfloat16_block(blocks[p][2 * first + c], rows, columns[c]);
          }
          asm volatile("" ::: "memory");  // loading ahead would take more registers than there are
        }
      }
    }
    panel += kPassSize, prefetch.ahead -= prefetch.lag;
  }
  UNROLL for (int p = 0; p < Pairs; ++p) {
    UNROLL for (int i = 0; i < Parts; ++i) {
      store_blocks(sums + 2 * p * kLanes + i * kWidth, blocks[p][2 * i], blocks[p][2 * i + 1]);
    }
  }
}

// Rounds some pairs of rows into a tile. A last row that has no partner is paired with itself.
inline void pack_pairs(const float* x, int64_t rows, int64_t features, int pairs, Words* tile) {
  for (int p = 0; p < pairs; ++p) {
    const float* first = x + 2 * p * features;
    const float* second = 2 * p + 1 < rows ? first + features : first;
    for (int64_t k = 0; k < padded_depth(features); k += kLanes) {
      const Vec a = load(first + k, features - k), b = load(second + k, features - k);
      UNROLL for (int i = 0; i < kParts; ++i) {
        tile[(k / kTerms + i) * pairs + p] = bfloat16_rows(a.part[i], b.part[i]);
      }
    }
  }
}

// A tall tile has registers for only half of a panel's columns at a time.
inline void multiply_tile(const Words* x, int pairs, const Bfloat16* panel, int64_t depth,
                          Prefetch prefetch, float* sums) {
  with_rows<kMostPairs>(pairs, [&](auto count) {
    constexpr int kAtOnce = 2 * kParts * count <= kBlocks ? kParts : kParts / 2;
    for (int column = 0; column < kLanes; column += kAtOnce * kWidth) {
      multiply_pairs<count, kAtOnce>(x, panel + 2 * column, depth, prefetch, sums + column);
    }
  });
}

inline void pair_linear(const Input& input, const Projection* projections, int count) {
  const int64_t rows = input.rows;
  if (rows == 0) return;
  const int64_t features = projections[0].weight.in_features, depth = padded_depth(features);
  const int64_t pair_size = depth / kTerms, panel_size = depth * kLanes;
  const Split tiles = Split::at_most(ceil_div(rows, 2), kMostPairs);
  Words* packed = scratch<Words>(Scratch::kShared, tiles.total * pair_size);
  parallel_rows(tiles.parts, 2 * kMostPairs * depth, [&](int64_t t) {
    const int64_t pair = tiles.start(t);
    const int64_t own = lesser<int64_t>(2 * tiles.length(t), rows - 2 * pair);
    pack_pairs(input_rows(input, 2 * pair, own, features), own, features, tiles.length(t),
               packed + pair * pair_size);
  });

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    for (int i = 0; i < strip.count; ++i) {
      const int64_t index = strip.first + i * strip.spacing;
      const auto* panel =
          static_cast<const Bfloat16*>(projection.weight.panels) + index * panel_size;
      for (int t = 0; t < length; ++t) {
        const int64_t pair = tiles.start(first + t);
        const int pairs = tiles.length(first + t);
        const Prefetch prefetch = length == 1 ? Prefetch{8 * kPassSize, 0}
                                              : Prefetch::share(t, length, panel_size, kPassSize);
        float sums[2 * kMostPairs * kLanes];
        multiply_tile(packed + pair * pair_size, pairs, panel, depth, prefetch, sums);
        write_sums(sums, kLanes, lesser<int64_t>(2 * pairs, rows - 2 * pair), projection, 2 * pair,
                   index * kLanes);
      }
    }
  };
  for_each_strip<2 * kMostPairs>(projections, count, tiles, 1, 1, depth * sizeof(Bfloat16),
                                 multiply);
}

}  // namespace
}  // namespace jaxllm
