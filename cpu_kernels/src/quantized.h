// Linear layers and embedding look-ups on quantized weights.
//
// Activations are rounded to bytes, a group at a time. A group's products are summed exactly, in
// integers, and the groups are scaled and added in order. So neither the number of rows nor the
// number of threads changes a bit of the result.
#pragma once

#include "slab.h"
#include "strips.h"

namespace jaxllm {
namespace {

constexpr int kDotRows = 48;       // that share one unpacking of a group's codes
constexpr int kRoundedAtOnce = 8;  // groups of a tile, in one task
constexpr int kLookAhead = kWidth == 16 ? 2048 : 1024;  // bytes, in each panel

// From here to 2^22 either way, floats are whole numbers, and their bits count like an integer's.
constexpr float kMagic = 0x1.8p23f;

// One group of one row's activations. A tile's lie as [groups, rows].
template <class Format>
struct Rounded {
  int8_t values[kGroup];
  float scale;  // not finite if an activation is not
  // What each run's integer sum starts from: kMagic, less what the codes' zero will add. So the
  // sum ends as a float, with no conversion.
  float starts[Format::kRuns];
  float minus_total;  // of the activations, for the floors
};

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
// instructions that keeping the signs apart would take.
template <class Format>
INLINE void round_group(const float* x, Rounded<Format>& out) {
  constexpr bool kPaired = kPairsSaturate && Format::kBits == 8;
  const Vec halves[] = {load(x), load(x + kLanes)}, rounder = splat(kMagic);
  const float top = max_lanes(max(sizes<kPaired>(halves[0]), sizes<kPaired>(halves[1])));
  const float scale = greater(top * (1 / 127.f), __FLT_MIN__);
  Vec rounded[2];
  UNROLL for (int h = 0; h < 2; ++h) {
    const Vec biased = halves[h] * splat(1 / scale) + rounder;  // the integer is in the lowest bits
    store_low_bytes(out.values + h * kLanes, biased);
    rounded[h] = biased - rounder;
  }
  if (Format::kRuns == 1) rounded[0] = rounded[0] + rounded[1];
  float total = 0;
  UNROLL for (int run = 0; run < Format::kRuns; ++run) {
    const float sum = sum_lanes(rounded[run]);
    out.starts[run] = kMagic - Format::kZero * sum;
    total += sum;
  }
  out.scale = total == total ? scale : total;
  out.minus_total = -total * scale;
}

// Rounds some groups of a tile's rows.
template <class Format>
void round_groups(const float* x, int rows, int64_t features, int64_t first, Rounded<Format>* out) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t g = first; g < first + kRoundedAtOnce && g * kGroup < features; ++g) {
      const float* from = x + r * features + g * kGroup;
      float padded[kGroup];
      if (const int64_t left = features - g * kGroup; left < kGroup) {
        for (int i = 0; i < kGroup; ++i) padded[i] = i < left ? from[i] : 0;
        from = padded;
      }
      round_group(from, out[g * rows + r]);
    }
  }
}

// (sum - kMagic) * scale. kMagic times a scale is exact, so one fused instruction does it.
INLINE Floats scaled(Ints sum, Floats scale) {
#ifdef JAXLLM_PORTABLE
  return ((Floats)sum - kMagic) * scale;
#else
  return fused((Floats)sum, scale, scale * -kMagic);
#endif
}

// Adds a group's products to the totals of kHeld registers of output features, in every row. The
// codes are unpacked once and stay in registers, while the rows and their totals pass by.
template <class Format>
INLINE void add_group(const Rounded<Format>* x, int rows, const char* panels, int64_t panel_stride,
                      int64_t index, int first, float* totals) {
  constexpr int kRunQuads = kQuads / Format::kRuns;
  Ints codes[kHeld][kQuads];
  Floats scales[kHeld][Format::kRuns], floors[kHeld] = {};
  UNROLL for (int i = 0; i < kHeld; ++i) {
    const typename Format::Group group(panels + (first + i) / kParts * panel_stride, index);
    const int part = (first + i) % kParts;
    each_index<kQuads>([&](auto q) INLINE_LAMBDA { codes[i][q] = group.template codes<q>(part); });
    UNROLL for (int run = 0; run < Format::kRuns; ++run) scales[i][run] = group.scale(run, part);
    if constexpr (Format::kFloors) floors[i] = group.floor(part);
  }
  totals += first * kWidth;
  const Rounded<Format>* end = x + rows;
  do {
    Floats total[kHeld];
    UNROLL for (int i = 0; i < kHeld; ++i) total[i] = read<Floats>(totals + i * kWidth);
    each_index<Format::kRuns>([&](auto run) INLINE_LAMBDA {
      Sum<Format::kBits> sums[kHeld];
      UNROLL for (auto& sum : sums) sum.total = (Ints)broadcast(x->starts[run]);
      each_index<kRunQuads>([&](auto step) INLINE_LAMBDA {
        constexpr int kQuad = decltype(run)::value * kRunQuads + decltype(step)::value;
        const Ints quad = fetch_quad<kQuad>(x->values);
        UNROLL for (int i = 0; i < kHeld; ++i) sums[i].template add<kQuad>(codes[i][kQuad], quad);
      });
      UNROLL for (int i = 0; i < kHeld; ++i) {
        if (Format::kFloors) total[i] = fused(broadcast(x->minus_total), floors[i], total[i]);
        total[i] = fused(scaled(sums[i].total, scales[i][run]), broadcast(x->scale), total[i]);
      }
    });
    UNROLL for (int i = 0; i < kHeld; ++i) {
      const Floats value = total[i];
      std::memcpy(totals + i * kWidth, &value, sizeof value);
    }
    totals += kStreams * kLanes;
  } while (++x < end);
}

// Multiplies a tile's rows with a strip of kStreams panels.
template <class Format>
NOINLINE void multiply_slabs(const Rounded<Format>* x, int rows, const Projection& projection,
                             Strip strip, float* out) {
  const Weight& weight = projection.weight;
  const int64_t groups = ceil_div(weight.in_features, kGroup);
  const int64_t panel_bytes = Format::panel_bytes(weight.in_features);
  const int64_t stride = strip.spacing * panel_bytes;
  const char* panels = static_cast<const char*>(weight.panels) + strip.first * panel_bytes;

  alignas(kCacheLine) float totals[kDotRows * kStreams * kLanes];
  for (int i = 0; i < rows * kStreams; ++i) store(totals + i * kLanes, splat(0));
  for (int64_t g = 0; g < groups; ++g, x += rows) {
    const char* later = typename Format::Group(panels, g).bytes + kLookAhead;
    for (int first = 0; first < kStreams * kParts; first += kHeld) {
      // Prefetch a few lines at a time, in order: bursts or jumps lose a third of the bandwidth.
      constexpr int kLines = ceil_div(Format::kHeadBytes + Format::kGroupBytes, kCacheLine);
      constexpr int kShare = ceil_div(kLines * kHeld, kStreams * kParts);
      UNROLL for (int line = 0; line < kShare; ++line) {
        const char* at = later + lesser(first / kHeld * kShare + line, kLines - 1) * kCacheLine;
        UNROLL for (int c = 0; c < kStreams; ++c) prefetch_line(at + c * stride);
      }
      add_group<Format>(x, rows, panels, stride, g, first, totals);
    }
  }
  for (int r = 0; r < rows; ++r, out += weight.out_features) {
    UNROLL for (int c = 0; c < kStreams; ++c) {
      const int64_t column = (strip.first + c * strip.spacing) * kLanes;
      store(out + column, load(totals + (r * kStreams + c) * kLanes), weight.out_features - column);
    }
    add_bias<1, kStreams>(projection, strip.first, strip.spacing, out);
  }
}

template <class Format>
void linear_in(const float* x, int64_t rows, const Projection* projections, int count) {
  const int64_t features = projections[0].weight.in_features, groups = ceil_div(features, kGroup);
  const Split tiles = Split::at_most(rows, kDotRows);

  auto* rounded = scratch<Rounded<Format>>(Scratch::kShared, rows * groups);
  const int64_t pieces = ceil_div(groups, kRoundedAtOnce);
  parallel_rows(tiles.parts * pieces, tiles.length(0) * kRoundedAtOnce * kGroup, [&](int64_t task) {
    const int64_t t = task / pieces, row = tiles.start(t), first = task % pieces * kRoundedAtOnce;
    round_groups(x + row * features, tiles.length(t), features, first, rounded + row * groups);
  });

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    for (int64_t t = first; t < first + length; ++t) {
      const int64_t row = tiles.start(t);
      multiply_slabs(rounded + row * groups, tiles.length(t), projection, strip,
                     projection.out + row * projection.weight.out_features);
    }
  };
  for_each_strip<kDotRows>(projections, count, tiles, kStreams, groups * sizeof *rounded, multiply);
}

// Projects the same `x` through several weights of one format, rounding it and waking the threads
// only once.
void quantized_linear(const float* x, int64_t rows, const Projection* projections, int count) {
  if (rows == 0) return;
  with_format(projections[0].weight,
              [&](auto format) { linear_in<decltype(format)>(x, rows, projections, count); });
}

// One output feature's weights of a group.
template <class Format>
void dequantize(typename Format::Group group, int lane, float* out) {
  const int part = lane / kWidth, own = lane % kWidth;
  using Code = std::conditional_t<Format::kFlipped, int8_t, uint8_t>;
  Code codes[kGroup];
  each_index<kQuads>([&](auto q) {
    const int32_t quad = group.template codes<q>(part)[own];
    std::memcpy(codes + 4 * q, &quad, 4);
  });
  const float floor = Format::kFloors ? group.floor(part)[own] : 0;
  for (int run = 0, k = 0; run < Format::kRuns; ++run) {
    const float scale = group.scale(run, part)[own];
    for (; k < (run + 1) * kGroup / Format::kRuns; ++k) {
      out[k] = scale * (codes[k] - Format::kZero) - floor;
    }
  }
}

void quantized_embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features;
  with_format(table, [&](auto format) {
    using Format = decltype(format);
    parallel_rows(rows, width * kLanes, [&](int64_t row) {
      const char* panel =
          static_cast<const char*>(table.panels) + ids[row] / kLanes * Format::panel_bytes(width);
      for (int64_t k = 0; k < width; k += kGroup) {
        float group[kGroup];
        dequantize<Format>({panel, k / kGroup}, ids[row] % kLanes, group);
        const int64_t count = lesser<int64_t>(kGroup, width - k);
        std::memcpy(out + row * width + k, group, count * sizeof(float));
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
