// Linear layers on quantized weights, on tiles.
//
// A group's integer sums are exact, and they are scaled and added as in ../quantized.h. So both
// give the same bits, and that kernel can serve the steps that have too few rows for a tile.
#pragma once

#include "../rounding.h"
#include "../strips.h"
#include "tiles.h"

namespace jaxllm {
namespace {

// One group of one panel, as signed bytes and float32 factors.
template <int Runs>
struct Unpacked {
  int8_t codes[kQuads][kRowBytes];
  float scales[Runs][kLanes];
  float floors[Runs][kLanes];
};

template <class Format>
INLINE void unpack(const Slabs& slabs, const char* panel, uint8_t zero,
                   Unpacked<Format::kRuns>* out) {
  using Codes = uint8_t __attribute__((vector_size(sizeof(Ints))));
  for (int64_t g = 0; g < slabs.groups; ++g, ++out) {
    const typename Format::Group group(slabs, panel, g);
    const auto put = [](void* to, auto value)
                         INLINE_LAMBDA { std::memcpy(to, &value, sizeof value); };
    UNROLL for (int part = 0; part < kParts; ++part) {
      each_index<kQuads>([&](auto q) INLINE_LAMBDA {
        put(out->codes[q] + part * sizeof(Ints), (Codes)group.template codes<q>(part) - zero);
      });
      UNROLL for (int run = 0; run < Format::kRuns; ++run) {
        const Floats scale = group.scale(run, part);
        put(out->scales[run] + part * kWidth, scale);
        if constexpr (Format::kFloors) {
          put(out->floors[run] + part * kWidth, group.floor(run, part, scale));
        }
      }
    }
  }
}

// Multiplies a band of `rows` with a panel. The totals stay in vector registers. Each run of each
// group is a step, and the tiles work some steps ahead of the scaling of their sums.
template <int Runs, bool Floors>
NOINLINE void multiply_unpacked(const RoundedGroup<Runs>* x, int rows, const Unpacked<Runs>* panel,
                                int64_t groups, Prefetcher& prefetcher, float* out) {
  constexpr int kRunBytes = kGroup / Runs;
  const int64_t steps = groups * Runs;
  alignas(kCacheLine) int32_t sums[kSumTiles][kTileHeight][kLanes];
  Vec totals[kTileHeight];
  UNROLL for (Vec& total : totals) total = splat(0);

  for (int64_t round = 0; round < steps + kSumTiles; round += kSumTiles) {
    each_index<kSumTiles>([&](auto tile) INLINE_LAMBDA {
      constexpr int kStored = (tile + 3) % kSumTiles, kScaled = (tile + 1) % kSumTiles;
      if (const int64_t step = round + tile; step < steps) {
        zero_tile<tile>();
        load_tile<kLeft + tile % 2>(x[step / Runs * rows].values + tile % Runs * kRunBytes,
                                    sizeof *x);
        load_tile<kRight + tile % 2>(panel[step / Runs].codes[tile % Runs * kRunBytes / 4],
                                     kRowBytes);
        multiply_int8<tile, kLeft + tile % 2, kRight + tile % 2>();
      }
      store_tile<kStored>(sums[kStored], kRowBytes);
      prefetcher.advance();
      const int64_t step = round + tile - 3;
      if (step < 0 || step >= steps) return;
      const RoundedGroup<Runs>* group = x + step / Runs * rows;
      constexpr int kRun = kScaled % Runs;
      const Vec scales = load(panel[step / Runs].scales[kRun]);
      const Vec floors = Floors ? load(panel[step / Runs].floors[kRun]) : splat(0);
      UNROLL for (int r = 0; r < kTileHeight; ++r) {
        Vec sum;
        UNROLL for (int i = 0; i < kParts; ++i) {
          sum.part[i] = __builtin_convertvector(read<Ints>(sums[kScaled][r] + i * kWidth), Floats);
        }
        if (Floors) totals[r] = fma(splat(group[r].minus_totals[kRun]), floors, totals[r]);
        totals[r] = fma(sum * scales, splat(group[r].scale), totals[r]);
      }
    });
  }
  UNROLL for (int r = 0; r < kTileHeight; ++r) store(out + r * kLanes, totals[r]);
}

template <class Format>
void tile_linear_in(const Input& input, const Projection* projections, int count) {
  const Weight& weight = projections[0].weight;
  const Slabs slabs(weight);
  const int64_t groups = slabs.groups, panel_bytes = slabs.panel_bytes;
  const Split bands = Split::at_most(input.rows, kTileHeight);
  const Rounded<Format>* rounded = round_rows<Format>(input, bands, weight);

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    const UsingTiles tiles(kTileHeight, kGroup / Format::kRuns);
    auto* unpacked = scratch<Unpacked<Format::kRuns>>(Scratch::kOperands, groups);
    for (int i = 0; i < strip.count; ++i) {
      const int64_t index = strip.first + i * strip.spacing;
      const char* panel = static_cast<const char*>(projection.weight.panels) + index * panel_bytes;
      unpack<Format>(slabs, panel, Format::zero(*weight.layout), unpacked);
      const char* next =
          panel + (i + 1 < strip.count ? strip.spacing : 1 - i * strip.spacing) * panel_bytes;
      Prefetcher prefetcher(next, panel_bytes, length * groups * Format::kRuns);
      for (int64_t band = first; band < first + length; ++band) {
        const int64_t row = bands.start(band);
        alignas(kCacheLine) float totals[kTileHeight * kLanes];
        multiply_unpacked<Format::kRuns, Format::kFloors>(
            rounded + row * groups, bands.length(band), unpacked, groups, prefetcher, totals);
        write_sums(totals, kLanes, bands.length(band), projection, row, index * kLanes);
      }
    }
  };
  for_each_strip<kTileHeight>(projections, count, bands, 1, 1, groups * sizeof *rounded, multiply);
}

void tile_quantized_linear(const Input& input, const Projection* projections, int count) {
  with_format(projections[0].weight,
              [&](auto format) { tile_linear_in<decltype(format)>(input, projections, count); });
}

}  // namespace
}  // namespace jaxllm
