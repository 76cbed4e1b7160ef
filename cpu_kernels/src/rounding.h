// Rounds activations to bytes, a group at a time, for the products with quantized weights.
#pragma once

#include "slab.h"
#include "thread_pool.h"
#include "tile.h"

namespace jaxllm {
namespace {

constexpr int kRoundedAtOnce = 8;  // groups of a tile, in one task

// From here to 2^22 either way, floats are whole numbers, and their bits count like an integer's.
constexpr float kMagic = 0x1.8p23f;

// (sum - kMagic) * scale. Where kMagic times a scale is exact, one fused instruction does it.
template <class Format>
INLINE Floats scaled(Ints sum, Floats scale) {
  if constexpr (kFuses && !Format::kWideScales) return fused((Floats)sum, scale, scale * -kMagic);
  return ((Floats)sum - kMagic) * scale;
}

// One group of one row's activations. A tile's lie as [groups, rows].
template <int Runs>
struct RoundedGroup {
  int8_t values[kGroup];
  float scale;  // not finite if an activation is not
  // What each run's integer sum starts from: kMagic, less what the codes' zero will add. So the
  // sum ends as a float, with no conversion.
  float starts[Runs];
  float minus_totals[Runs];  // of the activations, for the floors
};

// For a Format that wraps. Each half of the group is a chain, which has two 16-bit sums of eight
// products. They start from minus what the entries' zero will add, and so end within their range.
struct WrappingGroup : RoundedGroup<1> {
  int16_t chain_starts[2][2];
};

template <class Format>
using Rounded = std::conditional_t<Format::kWraps, WrappingGroup, RoundedGroup<Format::kRuns>>;

// The sum of the first pair of each quad, or of the second.
INLINE float sum_pairs(const Vec& x, int which) {
  static constexpr float kOnes[] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1};
  return sum_lanes(x * load(kOnes + 2 * which));
}

// Returns the magnitudes of `x`. With `Paired`, neighbours that have one sign are added up.
template <bool Paired>
INLINE Vec sizes(const Vec& x) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  const auto size = [](Floats y) { return (Floats)((Words)y & 0x7fffffff); };
  const auto pair = [](Floats y) { return y + (Floats)((Longs)y << 32); };
  return Paired ? max(each(size, x), each(size, each(pair, x))) : each(size, x);
}

// The largest size becomes 127. Where pairs saturate, 8-bit codes need the same of each pair: then
// its two products stay within 255 * 128. That costs a third of a bit, and saves a quarter of the
// instructions that keeping the signs apart would take. In a WrappingGroup, a sum's eight sizes
// also stay within 254 steps, or 258 once rounded, and 258 * 127 fits in 16 bits. That costs about
// half a bit more, which is little beside the error of 4-bit weights.
template <int Runs, bool Paired, class Group>
INLINE void round_group(const float* x, int zero, float unit, Group& out) {
  constexpr bool kWraps = std::is_same_v<Group, WrappingGroup>;
  const Vec halves[] = {load(x), load(x + kLanes)}, rounder = splat(kMagic);
  float top = max_lanes(max(sizes<Paired>(halves[0]), sizes<Paired>(halves[1])));
  UNROLL for (int i = 0; i < 4 * kWraps; ++i) {
    top = greater(top, sum_pairs(sizes<false>(halves[i / 2]), i % 2) / 2);
  }
  const float scale = greater(top * (1 / 127.f), __FLT_MIN__);
  Vec rounded[2];
  UNROLL for (int h = 0; h < 2; ++h) {
    const Vec biased = halves[h] * splat(1 / scale) + rounder;  // the integer is in the lowest bits
    store_low_bytes(out.values + h * kLanes, biased);
    rounded[h] = biased - rounder;
  }
  if constexpr (kWraps) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const float start = kMagic - zero * sum_pairs(rounded[i / 2], i % 2);
      out.chain_starts[i / 2][i % 2] = read<int16_t>(&start);
    }
    zero = 0;
  }
  if (Runs == 1) rounded[0] = rounded[0] + rounded[1];
  float total = 0;
  UNROLL for (int run = 0; run < Runs; ++run) {
    const float sum = sum_lanes(rounded[run]);
    out.starts[run] = kMagic - zero * sum;
    out.minus_totals[run] = -sum * scale;
    total += sum;
  }
  out.scale = total == total ? scale * unit : total;
}

// Rounds some groups of a tile's rows.
template <int Runs, bool Paired, class Group>
NOINLINE void round_groups(const float* x, int rows, const Weight& weight, int zero, int64_t first,
                           Group* out) {
  const int64_t features = weight.in_features;
  for (int r = 0; r < rows; ++r) {
    for (int64_t g = first; g < first + kRoundedAtOnce && g * kGroup < features; ++g) {
      const float* from = x + r * features + g * kGroup;
      float padded[kGroup];
      if (const int64_t left = features - g * kGroup; left < kGroup) {
        for (int i = 0; i < kGroup; ++i) padded[i] = i < left ? from[i] : 0;
        from = padded;
      }
      round_group<Runs, Paired>(from, zero, weight.layout->unit, out[g * rows + r]);
    }
  }
}

// Rounds all rows, tile after tile. A kernel may read up to kLanes entries beyond the last.
template <class Format>
const Rounded<Format>* round_rows(const Input& input, Split tiles, const Weight& weight) {
  const int64_t features = weight.in_features;
  const float* x = input.x;
  if (input.norm.gain) {  // the tasks below have only parts of rows
    float* normed = scratch<float>(Scratch::kNormed, input.rows * features);
    kernels().norm(input.norm, x, input.rows, features, normed);
    x = normed;
  }
  const int64_t groups = ceil_div(features, kGroup), pieces = ceil_div(groups, kRoundedAtOnce);
  auto* rounded = scratch<Rounded<Format>>(Scratch::kShared, tiles.total * groups + kLanes);
  parallel_rows(tiles.parts * pieces, tiles.length(0) * kRoundedAtOnce * kGroup, [&](int64_t task) {
    const int64_t t = task / pieces, row = tiles.start(t), first = task % pieces * kRoundedAtOnce;
    round_groups<Format::kRuns, kPairsSaturate && Format::kBits == 8>(
        x + row * features, tiles.length(t), weight, Format::zero(*weight.layout), first,
        rounded + row * groups);
  });
  return rounded;
}

}  // namespace
}  // namespace jaxllm
