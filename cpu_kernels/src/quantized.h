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
constexpr int kLookAhead = kWidth == 16 ? 2048 : 1024;  // bytes, in each panel

// Adds a group's products to the totals of kHeld registers of output features, in every row. The
// codes are unpacked once and stay in registers, while the rows and their totals pass by.
template <class Format>
INLINE void add_group(const Rounded<Format>* x, int rows, const Slabs& slabs, const char* panels,
                      int64_t panel_stride, int64_t index, int first, float* totals) {
  constexpr int kRunQuads = kQuads / Format::kRuns;
  Ints codes[kHeld][kQuads];
  Floats scales[kHeld][Format::kRuns], floors[kHeld][Format::kRuns] = {};
  UNROLL for (int i = 0; i < kHeld; ++i) {
    const typename Format::Group group(slabs, panels + (first + i) / kParts * panel_stride, index);
    const int part = (first + i) % kParts;
    each_index<kQuads>([&](auto q) INLINE_LAMBDA { codes[i][q] = group.template codes<q>(part); });
    UNROLL for (int run = 0; run < Format::kRuns; ++run) {
      scales[i][run] = group.scale(run, part);
      if constexpr (Format::kFloors) floors[i][run] = group.floor(run, part, scales[i][run]);
    }
  }
  totals += first * kWidth;
  const Rounded<Format>* end = x + rows;
  do {
    Floats total[kHeld];
    UNROLL for (int i = 0; i < kHeld; ++i) total[i] = read<Floats>(totals + i * kWidth);
    each_index<Format::kRuns>([&](auto run) INLINE_LAMBDA {
      Sum<Format::kChain> sums[kHeld];
      UNROLL for (auto& sum : sums) sum.total = (Ints)broadcast(x->starts[run]);
      each_index<kRunQuads>([&](auto step) INLINE_LAMBDA {
        constexpr int kQuad = decltype(run)::value * kRunQuads + decltype(step)::value;
        const Ints quad = fetch_quad<kQuad>(x->values);
        UNROLL for (int i = 0; i < kHeld; ++i) sums[i].template add<kQuad>(codes[i][kQuad], quad);
      });
      UNROLL for (int i = 0; i < kHeld; ++i) {
        const Floats product = scaled<Format>(sums[i].total, scales[i][run]);
        if constexpr (Format::kFloors) {
          total[i] = fused(broadcast(x->minus_totals[run]), floors[i][run], total[i]);
        }
        total[i] = fused(product, broadcast(x->scale), total[i]);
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
                             Strip strip, int64_t row) {
  const Slabs slabs(projection.weight);
  const int64_t stride = strip.spacing * slabs.panel_bytes;
  const char* panels =
      static_cast<const char*>(projection.weight.panels) + strip.first * slabs.panel_bytes;

  alignas(kCacheLine) float totals[kDotRows * kStreams * kLanes];
  for (int i = 0; i < rows * kStreams; ++i) store(totals + i * kLanes, splat(0));
  for (int64_t g = 0; g < slabs.groups; ++g, x += rows) {
    const char* later = typename Format::Group(slabs, panels, g).bytes + kLookAhead;
    for (int first = 0; first < kStreams * kParts; first += kHeld) {
      // Prefetch a few lines at a time, in order: bursts or jumps lose a third of the bandwidth.
      constexpr int kLines = ceil_div(Format::kGroupBytes, kCacheLine) + 1;
      constexpr int kShare = ceil_div(kLines * kHeld, kStreams * kParts);
      UNROLL for (int line = 0; line < kShare; ++line) {
        const char* at = later + lesser(first / kHeld * kShare + line, kLines - 1) * kCacheLine;
        UNROLL for (int c = 0; c < kStreams; ++c) prefetch_line(at + c * stride);
      }
      add_group<Format>(x, rows, slabs, panels, stride, g, first, totals);
    }
  }
  for (int c = 0; c < kStreams; ++c) {
    const int64_t column = (strip.first + c * strip.spacing) * kLanes;
    write_sums(totals + c * kLanes, kStreams * kLanes, rows, projection, row, column);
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
      multiply_slabs(rounded + row * groups, tiles.length(t), projection, strip, row);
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
