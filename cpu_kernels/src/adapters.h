// LoRA: adds each row's own low-rank product to the result of a linear layer.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace jaxllm {
namespace {

constexpr int kAdaptedRows = kParts > 2 ? 2 : 4;  // rows that share one read of an adapter
constexpr int kRanks = kParts > 1 ? 1 : 4;        // ranks that share one read of a row

// A row's terms are added in the same order, whatever rows are beside it.
template <int Rows>
void add_lora_rows(const Adapters& args, int64_t first) {
  const int64_t rank = args.rank, ins = args.in_features, outs = args.out_features;
  const float *x = args.x + first * ins, *down = args.down + args.ids[first] * rank * ins;
  const float* up = args.up + args.ids[first] * rank * outs;
  float* low = scratch<float>(Scratch::kTask, round_up(rank, kRanks) * Rows);
  for (int64_t k = 0; k < rank; k += kRanks) {
    Tile<Rows, kRanks> tile;
    const auto add = [&](int64_t i, int64_t count) INLINE_LAMBDA {
      tile.for_each([&](int r, int c, Vec& sum) INLINE_LAMBDA {
        const float* row = down + lesser(k + c, rank - 1) * ins;
        sum = fma(load(x + r * ins + i, count), load(row + i, count), sum);
      });
    };
    for (int64_t i = 0; i + kLanes <= ins; i += kLanes) add(i, kLanes);
    if (ins % kLanes) add(ins - ins % kLanes, ins % kLanes);
    tile.for_each([&](int r, int c, Vec& sum) { low[(k + c) * Rows + r] = sum_lanes(sum); });
  }
  const auto add = [&](int64_t i, int64_t count) INLINE_LAMBDA {
    Tile<Rows, 1> tile;
    for (int64_t k = 0; k < rank; ++k) {
      const Vec row = load(up + k * outs + i, count);
      tile.for_each([&](int r, int, Vec& sum) { sum = fma(splat(low[k * Rows + r]), row, sum); });
    }
    tile.for_each([&](int r, int, Vec& sum) INLINE_LAMBDA {
      float* y = args.y + (first + r) * outs + i;
      store(y, load(y, count) + sum, count);
    });
  };
  for (int64_t i = 0; i + kLanes <= outs; i += kLanes) add(i, kLanes);
  if (outs % kLanes) add(outs - outs % kLanes, outs % kLanes);
}

void add_lora(const Adapters& args) {
  const int64_t work = args.rank * (args.in_features + args.out_features);
  parallel_rows(ceil_div(args.rows, kAdaptedRows), work, [&](int64_t task) {
    const int64_t first = task * kAdaptedRows, end = lesser(first + kAdaptedRows, args.rows);
    int64_t same = first;
    while (same < end && args.ids[same] == args.ids[first]) ++same;
    if (same == first + kAdaptedRows && args.ids[first] >= 0) {
      return add_lora_rows<kAdaptedRows>(args, first);
    }
    for (int64_t row = first; row < end; ++row) {
      if (args.ids[row] >= 0) add_lora_rows<1>(args, row);
    }
  });
}

}  // namespace
}  // namespace jaxllm
