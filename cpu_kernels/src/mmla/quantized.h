// Linear layers on quantized weights, with `smmla`.
//
// A group's integer sums are exact, and they are scaled and added as in ../quantized.h. So both
// give the same bits, and that kernel can serve the steps that have too few rows to gain.
#pragma once

#include "../rounding.h"
#include "../strips.h"
#include "blocks.h"

namespace jaxllm {
namespace {

constexpr int kOctets = kGroup / 8;  // one instruction adds eight terms
constexpr int kSharingPairs = 24;    // of rows, that share one unpacking of a group's codes

// The Rounded groups of two rows, with each number in the lanes where a block has its row.
template <class Format>
struct RoundedPair {
  Words values[kOctets];
  Floats scale, minus_totals[Format::kRuns], starts[Format::kRuns];

  void set(const Rounded<Format>& a, const Rounded<Format>& b) {
    const auto both = [](float x, float y) { return Floats{x, x, y, y}; };
    for (int i = 0; i < kOctets; ++i) {
      values[i] = (Words)vcombine_s8(vld1_s8(a.values + 8 * i), vld1_s8(b.values + 8 * i));
    }
    scale = both(a.scale, b.scale);
    for (int run = 0; run < Format::kRuns; ++run) {
      starts[run] = both(a.starts[run], b.starts[run]);
      minus_totals[run] = both(a.minus_totals[run], b.minus_totals[run]);
    }
  }
};

// Adds a group's products to the totals of four columns, which are two blocks for each pair.
template <class Format>
INLINE void add_blocks(const RoundedPair<Format>* x, int pairs, typename Format::Group group,
                       int part, Floats* totals) {
  constexpr int kRuns = Format::kRuns, kRunOctets = kOctets / kRuns;
  Words codes[kOctets][2];
  each_index<kOctets>([&](auto i) INLINE_LAMBDA {
    pair_columns((Words)group.template codes<2 * i>(part),
                 (Words)group.template codes<2 * i + 1>(part), codes[i]);
  });
  Floats scales[kRuns][2], floors[kRuns][2];
  UNROLL for (int run = 0; run < kRuns; ++run) {
    const Floats scale = group.scale(run, part);
    const Floats floor = Format::kFloors ? group.floor(run, part, scale) : Floats{};
    UNROLL for (int b = 0; b < 2; ++b) {  // for both rows
      scales[run][b] = join_halves(scale, scale, b), floors[run][b] = join_halves(floor, floor, b);
    }
  }
  for (const RoundedPair<Format>* end = x + pairs; x < end; ++x, totals += 2 * kParts) {
    Floats total[] = {totals[0], totals[1]};
    UNROLL for (int run = 0; run < kRuns; ++run) {
      Ints sums[] = {(Ints)x->starts[run], (Ints)x->starts[run]};
      UNROLL for (int i = run * kRunOctets; i < (run + 1) * kRunOctets; ++i) {
        UNROLL for (int b = 0; b < 2; ++b) add_int8_block(sums[b], x->values[i], codes[i][b]);
      }
      UNROLL for (int b = 0; b < 2; ++b) {
        if (Format::kFloors) total[b] = fused(x->minus_totals[run], floors[run][b], total[b]);
        total[b] = fused(scaled<Format>(sums[b], scales[run][b]), x->scale, total[b]);
      }
    }
    totals[0] = total[0], totals[1] = total[1];
  }
}

// Multiplies a tile, which is [groups, pairs], with a panel.
template <class Format>
NOINLINE void multiply_rounded_pairs(const RoundedPair<Format>* x, int pairs, const Weight& weight,
                                     int64_t index, float* sums) {
  const Slabs slabs(weight);
  const char* panel = static_cast<const char*>(weight.panels) + index * slabs.panel_bytes;
  constexpr int kAhead = 2048;  // bytes
  Floats totals[kSharingPairs][2 * kParts];
  std::memset(totals, 0, pairs * sizeof *totals);
  for (int64_t g = 0; g < slabs.groups; ++g, x += pairs) {
    const typename Format::Group group(slabs, panel, g);
    prefetch_run<Format::kGroupBytes + kCacheLine>(group.bytes + kAhead);
    for (int part = 0; part < kParts; ++part) {
      add_blocks<Format>(x, pairs, group, part, *totals + 2 * part);
    }
  }
  for (int p = 0; p < pairs; ++p) {
    UNROLL for (int i = 0; i < kParts; ++i) {
      store_blocks(sums + 2 * p * kLanes + i * kWidth, totals[p][2 * i], totals[p][2 * i + 1]);
    }
  }
}

template <class Format>
void pair_linear_in(const Input& input, const Projection* projections, int count) {
  const int64_t rows = input.rows;
  const int64_t features = projections[0].weight.in_features, groups = ceil_div(features, kGroup);
  const auto* rounded = round_rows<Format>(input, Split{rows, rows}, projections[0].weight);
  const Split tiles = Split::at_most(ceil_div(rows, 2), kSharingPairs);
  auto* paired = scratch<RoundedPair<Format>>(Scratch::kRepacked, tiles.total * groups);
  // A last row that has no partner is paired with itself.
  parallel_rows(tiles.parts, kSharingPairs * features, [&](int64_t t) {
    const int64_t first = tiles.start(t), pairs = tiles.length(t);
    for (int64_t p = 0; p < pairs; ++p) {
      const int64_t row = 2 * (first + p), partner = lesser(row + 1, rows - 1);
      for (int64_t g = 0; g < groups; ++g) {
        paired[first * groups + g * pairs + p].set(rounded[row * groups + g],
                                                   rounded[partner * groups + g]);
      }
    }
  });

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    for (int i = 0; i < strip.count; ++i) {
      const int64_t index = strip.first + i * strip.spacing;
      for (int64_t t = first; t < first + length; ++t) {
        const int64_t pair = tiles.start(t);
        float sums[2 * kSharingPairs * kLanes];
        multiply_rounded_pairs(paired + pair * groups, tiles.length(t), projection.weight, index,
                               sums);
        write_sums(sums, kLanes, lesser<int64_t>(2 * tiles.length(t), rows - 2 * pair), projection,
                   2 * pair, index * kLanes);
      }
    }
  };
  for_each_strip<2 * kSharingPairs>(projections, count, tiles, 1, 1, groups * sizeof *paired / 2,
                                    multiply);
}

inline void pair_quantized_linear(const Input& input, const Projection* projections, int count) {
  with_format(projections[0].weight,
              [&](auto format) { pair_linear_in<decltype(format)>(input, projections, count); });
}

}  // namespace
}  // namespace jaxllm
