// Linear layers and embedding look-ups on quantized weights.
//
// Activations are rounded to bytes, a group at a time. A group's products are summed exactly, in
// integers, and the groups are scaled and added in order. So neither the number of rows nor the
// number of threads changes a bit of the result.
#pragma once

#include "rounding.h"
#include "strips.h"

namespace jaxllm {
namespace {

constexpr int kDotRows = 48;  // that share one unpacking of a group's codes
constexpr int kStripLanes = kStreams * kLanes;
constexpr int kLookAhead = kWidth == 16 ? 2048 : 1024;  // bytes, in each panel
template <class Format>
constexpr int kLinesAhead = ceil_div(Format::kGroupBytes + 2 * kLanes, kCacheLine);  // and a head

template <class Format, int Q>
INLINE void add_quad(Sum<Format::kChain>& sum, Ints codes, const Rounded<Format>& x) {
  if constexpr (Format::kWraps && Q % Format::kChain == 0) {
    sum.start_chain(read<int32_t>(x.chain_starts[Q / Format::kChain]));
  }
  sum.template add<Q>(codes, fetch_quad<Q>(x.values));
}

// One group of kHeld registers of output features, unpacked.
template <class Format>
struct HeldGroup {
  Ints codes[kHeld][kQuads];
  Floats scales[kHeld][Format::kRuns], floors[kHeld][Format::kRuns] = {};

  // They start at register `first` of the panels, which are `stride` apart.
  INLINE HeldGroup(const Slabs& slabs, const char* panels, int64_t stride, int64_t index,
                   int first) {
    UNROLL for (int i = 0; i < kHeld; ++i) {
      const typename Format::Group group(slabs, panels + (first + i) / kParts * stride, index);
      const int part = (first + i) % kParts;
      each_index<kQuads>([&](auto q)
                             INLINE_LAMBDA { codes[i][q] = group.template codes<q>(part); });
      UNROLL for (int run = 0; run < Format::kRuns; ++run) {
        scales[i][run] = group.scale(run, part);
        if constexpr (Format::kFloors) floors[i][run] = group.floor(run, part, scales[i][run]);
      }
    }
  }

  // Adds its products with some rows to their totals.
  template <int Rows>
  INLINE void add(const Rounded<Format>* x, float* totals) const {
    constexpr int kRunQuads = kQuads / Format::kRuns, kCount = Rows * kHeld;
    const auto place = [=](int n) { return totals + n / kHeld * kStripLanes + n % kHeld * kWidth; };
    Floats total[kCount];
    each_index<Format::kRuns>([&](auto run) INLINE_LAMBDA {
      Sum<Format::kChain> sums[kCount];
      UNROLL for (int n = 0; n < kCount; ++n) {
        sums[n].total = (Ints)broadcast(x[n / kHeld].starts[run]);
      }
      each_index<kRunQuads>([&](auto step) INLINE_LAMBDA {
        constexpr int kQuad = decltype(run)::value * kRunQuads + decltype(step)::value;
        UNROLL for (int n = 0; n < kCount; ++n) {
          add_quad<Format, kQuad>(sums[n], codes[n % kHeld][kQuad], x[n / kHeld]);
        }
      });
      UNROLL for (int n = 0; n < kCount; ++n) {
        const Rounded<Format>& own = x[n / kHeld];
        const Floats product = scaled<Format>(sums[n].total, scales[n % kHeld][run]);
        if (run == 0) total[n] = read<Floats>(place(n));
        if constexpr (Format::kFloors) {
          total[n] = fused(broadcast(own.minus_totals[run]), floors[n % kHeld][run], total[n]);
        }
        total[n] = fused(product, broadcast(own.scale), total[n]);
      }
    });
    UNROLL for (int n = 0; n < kCount; ++n) {
      const Floats value = total[n];
      std::memcpy(place(n), &value, sizeof value);
    }
  }
};

// Adds a group's products to every row's totals. The codes are unpacked once and stay in registers,
// while the rows and their totals pass by.
template <class Format>
INLINE void add_to_rows(const Rounded<Format>* x, int rows, const Slabs& slabs, const char* panels,
                        int64_t stride, int64_t index, float* totals) {
  // AVX2 holds only one register of outputs. With a long chain, two rows at once keep it busier.
  constexpr int kTogether = kWidth == 8 && Format::kChain >= 4 && Format::kRuns == 1 ? 2 : 1;
  const char* later = typename Format::Group(slabs, panels, index).bytes + kLookAhead;
  for (int first = 0; first < kStreams * kParts; first += kHeld) {
    // Prefetch a few lines at a time, in order: bursts or jumps lose a third of the bandwidth.
    constexpr int kLines = kLinesAhead<Format>;
    constexpr int kShare = ceil_div(kLines * kHeld, kStreams * kParts);
    UNROLL for (int line = 0; line < kShare; ++line) {
      const char* at = later + lesser(first / kHeld * kShare + line, kLines - 1) * kCacheLine;
      UNROLL for (int c = 0; c < kStreams; ++c) prefetch_line(at + c * stride);
    }
    const HeldGroup<Format> held(slabs, panels, stride, index, first);
    float* own = totals + first * kWidth;
    const Rounded<Format>* row = x;
    for (; row + kTogether <= x + rows; row += kTogether, own += kTogether * kStripLanes) {
      held.template add<kTogether>(row, own);
    }
    if (kTogether > 1 && rows % 2) held.template add<1>(row, own);
  }
}

// The same for a lone decode on AVX2, where finding and unpacking the codes is half of the work.
template <class Format>
INLINE void add_to_lone_row(const Rounded<Format>* x, const Slabs& slabs, const char* panel,
                            int64_t stride, int64_t index, float* totals) {
  constexpr int kShare = ceil_div(kLinesAhead<Format>, kParts);
  for (const float* end = totals + kStripLanes; totals < end; totals += kLanes, panel += stride) {
    const char* later = typename Format::Group(slabs, panel, index).bytes + kLookAhead;
    UNROLL for (int part = 0; part < kParts; ++part) {
      UNROLL for (int i = 0; i < kShare; ++i) {
        const int line = part * kShare + i;
        if (line < kLinesAhead<Format>) prefetch_line(later + line * kCacheLine);
      }
      HeldGroup<Format>(slabs, panel, 0, index, part).template add<1>(x, totals + part * kWidth);
    }
    x = opaque(x);  // or the compiler would hold all its quads, and spill
  }
}

// Multiplies a tile's rows with a strip of kStreams panels.
template <class Format>
NOINLINE void multiply_slabs(const Rounded<Format>* x, int rows, const Projection& projection,
                             Strip strip, int64_t row) {
  const Slabs slabs(projection.weight);
  const int64_t stride = strip.spacing * slabs.panel_bytes;
  const char* panels =
      static_cast<const char*>(projection.weight.panels) + strip.first * slabs.panel_bytes;

  alignas(kCacheLine) float totals[kDotRows * kStripLanes];
  for (int i = 0; i < rows * kStreams; ++i) store(totals + i * kLanes, splat(0));
  if (kWidth == 8 && rows == 1) {
    for (int64_t g = 0; g < slabs.groups; ++g) {
      add_to_lone_row<Format>(x + g, slabs, panels, stride, g, totals);
    }
  } else {
    for (int64_t g = 0; g < slabs.groups; ++g) {
      add_to_rows<Format>(x + g * rows, rows, slabs, panels, stride, g, totals);
    }
  }
  for (int c = 0; c < kStreams; ++c) {
    const int64_t column = (strip.first + c * strip.spacing) * kLanes;
    write_sums(totals + c * kLanes, kStripLanes, rows, projection, row, column);
  }
}

template <class Format>
void linear_in(const Input& input, const Projection* projections, int count) {
  const int64_t groups = ceil_div(projections[0].weight.in_features, kGroup);
  const Split tiles = Split::at_most(input.rows, kDotRows);
  const Rounded<Format>* rounded = round_rows<Format>(input, tiles, projections[0].weight);
  const auto multiply = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    for (int64_t t = first; t < first + length; ++t) {
      const int64_t row = tiles.start(t);
      multiply_slabs<Format>(rounded + row * groups, tiles.length(t), projection, strip, row);
    }
  };
  for_each_strip<kDotRows>(projections, count, tiles, kStreams, kStreams,
                           groups * sizeof *rounded, multiply);
}

// Projects the same input through several weights of one format, rounding it and waking the threads
// only once.
void quantized_linear(const Input& input, const Projection* projections, int count) {
  if (input.rows == 0) return;
  with_format(projections[0].weight,
              [&](auto format) { linear_in<decltype(format)>(input, projections, count); });
}

// One output feature's weights of a group.
template <class Format>
void dequantize(typename Format::Group group, const Layout& layout, int lane, float* out) {
  const int part = lane / kWidth, own = lane % kWidth;
  using Code = std::conditional_t<Format::kFlipped, int8_t, uint8_t>;
  Code codes[kGroup];
  each_index<kQuads>([&](auto q) {
    const int32_t quad = group.template codes<q>(part)[own];
    std::memcpy(codes + 4 * q, &quad, 4);
  });
  for (int run = 0, k = 0; run < Format::kRuns; ++run) {
    const Floats scales = group.scale(run, part);
    const float floor = Format::kFloors ? group.floor(run, part, scales)[own] : 0;
    for (; k < (run + 1) * kGroup / Format::kRuns; ++k) {
      out[k] = scales[own] * ((codes[k] - Format::zero(layout)) * layout.unit) - floor;
    }
  }
}

void quantized_embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features;
  with_format(table, [&](auto format) {
    using Format = decltype(format);
    parallel_rows(rows, width * kLanes, [&](int64_t row) {
      const Slabs slabs(table);
      const auto* panel =
          static_cast<const char*>(table.panels) + ids[row] / kLanes * slabs.panel_bytes;
      for (int64_t k = 0; k < width; k += kGroup) {
        float group[kGroup];
        dequantize<Format>({slabs, panel, k / kGroup}, *table.layout, ids[row] % kLanes, group);
        const int64_t count = lesser<int64_t>(kGroup, width - k);
        std::memcpy(out + row * width + k, group, count * sizeof(float));
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
