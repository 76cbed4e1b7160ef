// Linear layers and embedding look-ups on quantized weights.
//
// Activations are rounded to bytes, a group at a time. A group's products are summed exactly, in
// integers, and the groups are scaled and added in order. So neither the tile's shape nor the
// number of threads changes a bit of the result.
#pragma once

#include "dot.h"
#include "strips.h"

namespace jaxllm {
namespace {

// One group of input features of one panel, with the values of GGUF's Q8_0. A panel is a run of
// these. The kernels see only the three functions, which another format would define too.
struct Int8Slab {
  int8_t values[kQuads][kLanes][4];
  Float16 scales[kLanes];

  INLINE Ints quads(int q, int part) const { return read<Ints>(values[q][part * kWidth]); }
  INLINE Floats scale(int part) const { return load_part<kLanes>(0, part, scales); }
  float weight(int k, int lane) const { return values[k / 4][lane][k % 4] * widen(scales[lane]); }
};

// One group of one row's activations. A tile's lie as [groups, rows].
struct Rounded {
  Terms terms;
  float scale;
};

// The largest becomes 127 or -127. If one is not finite, neither is the scale.
INLINE void round_group(const float* x, Rounded& out) {
  int32_t top = 0;  // compared as integers, so that a NaN wins
  for (int i = 0; i < kGroup; ++i) top = greater(top, read<int32_t>(x + i) & 0x7fffffff);
  const float scale = read<float>(&top) / 127, divisor = greater(scale, __FLT_MIN__);
  int8_t values[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const float biased = x[i] / divisor + 0x1.8p23f;  // which rounds it into the lowest bits
    values[i] = static_cast<int8_t>(read<int32_t>(&biased));
  }
  out.terms.set(values);
  out.scale = scale;
}

inline void round_row(const float* x, int64_t count, int rows, Rounded* out) {
  for (; count >= kGroup; count -= kGroup, x += kGroup, out += rows) round_group(x, *out);
  if (count == 0) return;
  float padded[kGroup] = {};
  std::memcpy(padded, x, count * sizeof(float));
  round_group(padded, *out);
}

constexpr int dot_columns(int rows) {
  int columns = kStreams;
  while (columns > 1 && rows * columns > kDotSums) columns /= 2;
  return columns;
}

// Adds one group to a tile's totals, [Rows, Columns, kLanes]. They stay in memory, which leaves
// the registers to the integer sums.
template <int Rows, int Columns, class Slab>
INLINE void add_group(const Rounded* x, const Slab* const* slabs, int64_t ahead, float* totals) {
  constexpr int kRegisters = Columns * kParts, kHeld = lesser(kRegisters, greater(kParts, 2));
  constexpr int kLines = ceil_div(sizeof(Slab), kCacheLine);
  const char* later[Columns];
  UNROLL for (int c = 0; c < Columns; ++c) {
    later[c] = opaque(reinterpret_cast<const char*>(slabs[c]) + ahead);
  }
  Ints sums[Rows][kRegisters];
  Quad quads[Rows];
  each_index<kQuads>([&](auto q) INLINE_LAMBDA {
    // A line at a time, and in order: a burst or a jump loses a third of the bandwidth.
    const int from = kLines * q / kQuads, to = kLines * (q + 1) / kQuads;
    UNROLL for (int line = from; line < to; ++line) {
      UNROLL for (int c = 0; c < Columns; ++c) __builtin_prefetch(later[c] + line * kCacheLine);
    }
    UNROLL for (int first = 0; first < kRegisters; first += kHeld) {
      Ints weights[kHeld];
      UNROLL for (int i = first; i < first + kHeld; ++i) {
        weights[i - first] = operand(slabs[i / kParts]->quads(q, i % kParts));
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        if (first == 0) x[r].terms.fetch(q, quads[r]);
        UNROLL for (int i = first; i < first + kHeld; ++i) {
          if (q == 0) sums[r][i] = x[r].terms.start();
          add_products<q>(sums[r][i], weights[i - first], quads[r]);
        }
      }
      asm volatile("" ::: "memory");  // loads that came sooner would find no registers
    }
  });
  UNROLL for (int i = 0; i < kRegisters; ++i) {
    const Floats scale = slabs[i / kParts]->scale(i % kParts);
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* at = totals + (r * kRegisters + i) * kWidth;
      const Floats scaled = __builtin_convertvector(sums[r][i], Floats) * scale;
      const Floats total = fused(scaled, broadcast(x[r].scale), read<Floats>(at));
      std::memcpy(at, &total, sizeof total);
    }
  }
}

template <int Rows, int Columns, class Slab>
NOINLINE void multiply_slabs(const Rounded* x, const Projection& projection, int64_t first,
                             int64_t spacing, Prefetch prefetch, float* out) {
  const Weight& weight = projection.weight;
  const int64_t groups = ceil_div(weight.in_features, kGroup);
  const Slab* slabs[Columns];
  UNROLL for (int c = 0; c < Columns; ++c) {
    slabs[c] = static_cast<const Slab*>(weight.panels) + (first + c * spacing) * groups;
  }

  alignas(kCacheLine) float totals[Rows * Columns * kLanes];
  UNROLL for (int i = 0; i < Rows * Columns; ++i) store(totals + i * kLanes, splat(0));
  for (const Rounded* end = x + Rows * groups; x < end; x = opaque(x + Rows)) {
    add_group<Rows, Columns>(x, slabs, prefetch.ahead, opaque(totals));
    UNROLL for (int c = 0; c < Columns; ++c) slabs[c] = opaque(slabs[c] + 1);
    prefetch.ahead -= prefetch.lag;
  }
  for (int i = 0; i < Rows * Columns; ++i) {
    const int64_t column = (first + i % Columns * spacing) * kLanes;
    store(out + i / Columns * weight.out_features + column, load(totals + i * kLanes),
          weight.out_features - column);
  }
  add_bias<Rows, Columns>(projection, first, spacing, out);
}

// Multiplies `count` row tiles, from tile `first` on, with one strip.
template <class Slab>
void multiply_quantized_strip(const Rounded* rounded, Split tiles, int64_t first, int count,
                              const Projection& projection, Strip strip) {
  const Weight& weight = projection.weight;
  constexpr int64_t kSize = sizeof(Slab);
  const int64_t groups = ceil_div(weight.in_features, kGroup);
  for (int t = 0; t < count; ++t) {
    const int64_t row = tiles.start(first + t);
    with_rows<kDotRows>(tiles.length(first + t), [&](auto rows) {
      constexpr int kColumns = dot_columns(rows);
      // A lone tile is bound by memory and looks a little ahead, the less the more runs it reads.
      const Prefetch prefetch = count == 1
                                    ? Prefetch{kColumns == kStreams ? 256 : 2048 / kColumns, 0}
                                    : Prefetch::share(t, count, groups * kSize, kSize);
      for (int i = 0; i < strip.count; i += kColumns) {
        multiply_slabs<rows, kColumns, Slab>(rounded + row * groups, projection,
                                             strip.first + i * strip.spacing, strip.spacing,
                                             prefetch, projection.out + row * weight.out_features);
      }
    });
  }
}

// Projects the same `x` through several weights, rounding it and waking the threads only once.
void quantized_linear(const float* x, int64_t rows, const Projection* projections, int count) {
  if (rows == 0) return;
  const int64_t features = projections[0].weight.in_features, groups = ceil_div(features, kGroup);
  const Split tiles = Split::at_most(rows, kDotRows);

  Rounded* rounded = scratch<Rounded>(Scratch::kShared, rows * groups);
  parallel_rows(tiles.parts, kDotRows * features, [&](int64_t t) {
    const int64_t first = tiles.start(t);
    for (int r = 0, length = tiles.length(t); r < length; ++r) {
      round_row(x + (first + r) * features, features, length, rounded + first * groups + r);
    }
  });

  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    multiply_quantized_strip<Int8Slab>(rounded, tiles, first, length, projection, strip);
  };
  for_each_strip<kDotRows>(projections, count, tiles, dot_columns(tiles.length(0)),
                           groups * sizeof(Rounded), multiply);
}

void quantized_embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features;
  parallel_rows(rows, width * kLanes, [&](int64_t row) {
    const Int8Slab* panel =
        static_cast<const Int8Slab*>(table.panels) + ids[row] / kLanes * ceil_div(width, kGroup);
    for (int64_t k = 0; k < width; ++k) {
      out[row * width + k] = panel[k / kGroup].weight(k % kGroup, ids[row] % kLanes);
    }
  });
}

}  // namespace
}  // namespace jaxllm
