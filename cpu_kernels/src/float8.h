// Linear layers and embedding look-ups on FP8 weights, which are widened exactly to float32.
//
// A panel is a run of slabs. Each has float32 scales [kLanes], and then one block of input features
// as e4m3 codes [block / 2, kLanes, 2]. A block's products are added in order, and the blocks' sums
// are scaled and added in order. So each path below gives the same bits.
#pragma once

#include "linear.h"

namespace jaxllm {
namespace {

constexpr int kScaleBytes = kLanes * sizeof(float);
constexpr int kWidestBlock = 128;
constexpr int kFewRows = lesser(4, kTileRows);  // that widen the weights as they multiply

// Where row `k` of a slab's codes has each one in the upper half of 16 bits.
INLINE const char* upper_bytes(const char* codes, int k) {
  return codes + k / 2 * 2 * kLanes - (k % 2 == 0);
}

// With its sign in float16's place and one spare exponent bit, e4m3 reads as 1/256 of its value.
struct ViaFloat16 {
  static constexpr float kInputScale = 1, kSumScale = 256;

  static INLINE Floats widen(const char* codes, int k, int part) {
    using Signed = int16_t __attribute__((vector_size(sizeof(Shorts))));
    const Signed raw = read<Signed>(upper_bytes(codes, k) + part * sizeof(Shorts));
    return widen_float16((Shorts)(raw >> 1) & 0xbf80);
  }
  static INLINE Vec in_order(const Vec& sums) { return sums; }
  template <class F>
  static INLINE void run(F f) { f(); }
};

#ifdef JAXLLM_AVX2
// With four spare bits it is a bfloat16, of 2^-120 times its value. That saves the conversion. But
// its subnormals stay subnormal, and only AMD's cores multiply those at full speed.
struct ViaBfloat16 {
  static constexpr float kInputScale = 0x1p80f, kSumScale = 0x1p40f;

  // The first part has the even lanes.
  static INLINE Floats widen(const char* codes, int k, int part) {
    const Words moved = (Words)_mm256_srai_epi16(read<__m256i>(upper_bytes(codes, k)), 4);
    return (Floats)((part ? moved : moved << 16) & 0x87f00000);
  }
  static INLINE Vec in_order(const Vec& sums) {
    const Floats low = _mm256_unpacklo_ps(sums.part[0], sums.part[1]);
    const Floats high = _mm256_unpackhi_ps(sums.part[0], sums.part[1]);
    return {{_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)}};
  }
  template <class F>
  static INLINE void run(F f) {
    constexpr unsigned kInputsAsZero = 0x40;
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode & ~kInputsAsZero);
    f();
    _mm_setcsr(mode);
  }
};
#endif

INLINE int64_t num_slabs(const Weight& weight) {
  return ceil_div(weight.in_features, weight.layout->block);
}

INLINE const char* first_slab(const Weight& weight, int64_t panel) {
  const int64_t slabs = panel * num_slabs(weight);
  return static_cast<const char*>(weight.panels) + slabs * weight.layout->slab_bytes;
}

// Adds a block's sums, times their slabs' scales, to totals [Rows, Columns, kLanes].
template <class Widening, int Rows, int Columns>
INLINE void add_scaled(Tile<Rows, Columns>& tile, const char* slab, int64_t stride, float* totals) {
  tile.for_each([&](int r, int c, const Vec& sums) INLINE_LAMBDA {
    const Vec scales = load(reinterpret_cast<const float*>(slab + c * stride));
    float* total = totals + (r * Columns + c) * kLanes;
    store(total, fma(Widening::in_order(sums), scales * splat(Widening::kSumScale), load(total)));
  });
}

// Multiplies a few rows with `Columns` panels, which are `stride` bytes apart.
template <class Widening, int Rows, int Columns>
NOINLINE void multiply_few(const float* x, const Weight& weight, const char* slab, int64_t stride,
                           float* totals) {
  constexpr int kAhead = kFarther * 512;  // bytes
  const int64_t block = weight.layout->block;
  for (int64_t left = num_slabs(weight); left > 0; --left, slab += weight.layout->slab_bytes) {
    const char* codes[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) {
      codes[c] = slab + c * stride + kScaleBytes;
      prefetch_line(slab + c * stride + kAhead);
    }
    Tile<Rows, Columns> tile;
    for (const float* end = x + Rows * block; x < end; x += Rows * kDepth) {
      tile.template accumulate<kDepth>(x, [&](int k, int c, int part) INLINE_LAMBDA {
        const int at = k * kLanes;
        if (part == 0 && at % kCacheLine == 0) prefetch_line(codes[c] + kAhead + at);
        return Widening::widen(codes[c], k, part);
      });
      UNROLL for (int c = 0; c < Columns; ++c) codes[c] = opaque(codes[c] + kPassSize);
    }
    add_scaled<Widening>(tile, slab, stride, totals);
  }
}

// One block of `Columns` panels, which has been widened for many tiles.
template <int Columns>
struct WidenedBlock {
  alignas(kCacheLine) float values[kWidestBlock][Columns][kLanes];
  const char* slab;
  int64_t stride, block;

  INLINE void widen() {
    for (int first = 0; first < block; first += 2) {
      UNROLL for (int i = 0; i < 2 * Columns; ++i) {
        const char* codes = slab + i / 2 * stride + kScaleBytes + first * kLanes;
        Vec row;
        UNROLL for (int p = 0; p < kParts; ++p) row.part[p] = ViaFloat16::widen(codes, i % 2, p);
        store(values[first + i % 2][i / 2], row);
      }
    }
  }

  template <int Rows>
  NOINLINE void add_tile(const float* x, float* totals) const {
    Tile<Rows, Columns> tile;
    for (const float *row = values[0][0], *end = row + block * Columns * kLanes; row < end;
         row = opaque(row + Columns * kPassSize), x += Rows * kDepth) {
      tile.template accumulate<kDepth>(x, [&](int k, int c, int part) INLINE_LAMBDA {
        return read<Floats>(row + (k * Columns + c) * kLanes + part * kWidth);
      });
    }
    add_scaled<ViaFloat16>(tile, slab, stride, totals);
  }
};

// Multiplies `count` tiles of `packed`, from tile `first` on, with `Columns` panels.
template <int Columns>
void multiply_many(const float* packed, Split tiles, int64_t first, int count, const Weight& weight,
                   const char* slab, int64_t stride, float* totals) {
  WidenedBlock<Columns> own;
  own.slab = slab, own.stride = stride, own.block = weight.layout->block;
  const int64_t depth = num_slabs(weight) * own.block, bytes = weight.layout->slab_bytes;
  const int64_t share = round_up(ceil_div(bytes, count), kCacheLine), top = tiles.start(first);
  for (int64_t k = 0; k < depth; k += own.block, own.slab += bytes) {
    own.widen();
    for (int64_t t = 0, row = top; t < count; ++t) {
      for (int64_t at = t * share; at < (t + 1) * share; at += kCacheLine) {
        UNROLL for (int c = 0; c < Columns; ++c) prefetch_line(own.slab + c * stride + bytes + at);
      }
      with_rows(tiles.length(first + t), [&](auto rows) {
        own.template add_tile<rows>(packed + row * depth + k * rows,
                                    totals + (row - top) * Columns * kLanes);
        row += rows;
      });
    }
  }
}

// Calls multiply(packed, tiles, first tile, number of tiles, weight, slab, stride, totals) for each
// `Columns` panels of each task, and writes the totals out.
template <int Columns, class F>
INLINE void for_each_float8_strip(const Input& input, float scale, const Projection* projections,
                                  int count, F multiply) {
  const Weight& like = projections[0].weight;
  const int64_t depth = num_slabs(like) * like.layout->block;
  const Split tiles = Split::at_most(input.rows, kTileRows);
  const float* packed = pack_tiles(input, tiles, like.in_features, depth, scale);
  const auto run = [&](const Projection& projection, Strip strip, int64_t first, int length) {
    const Weight& weight = projection.weight;
    const int64_t row = tiles.start(first), rows = tiles.start(first + length) - row;
    const int64_t stride = first_slab(weight, strip.spacing) - first_slab(weight, 0);
    float* totals = scratch<float>(Scratch::kOperands, rows * Columns * kLanes);
    for (int i = 0; i < strip.count; i += Columns) {
      const int64_t panel = strip.first + i * strip.spacing;
      std::memset(totals, 0, rows * Columns * kLanes * sizeof(float));
      multiply(packed, tiles, first, length, weight, first_slab(weight, panel), stride, totals);
      for (int c = 0; c < Columns; ++c) {
        write_sums(totals + c * kLanes, Columns * kLanes, rows, projection, row,
                   (panel + c * strip.spacing) * kLanes);
      }
    }
  };
  for_each_strip<kTileRows>(projections, count, tiles, Columns, Columns, depth * sizeof(float),
                            run);
}

template <class Widening>
void few_float8_rows(const Input& input, const Projection* projections, int count) {
  with_rows<kFewRows>(input.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value, kColumns = tile_columns(kRows + 1, kStreams);
    const auto multiply = [](const float* x, Split, int64_t, int, const Weight& weight,
                             const char* slab, int64_t stride, float* totals) {
      Widening::run(
          [&] { multiply_few<Widening, kRows, kColumns>(x, weight, slab, stride, totals); });
    };
    for_each_float8_strip<kColumns>(input, Widening::kInputScale, projections, count, multiply);
  });
}

inline void float8_linear(const Input& input, const Projection* projections, int count) {
  if (input.rows == 0) return;
  if (input.rows > kFewRows) {
    constexpr int kColumns = tile_columns(kTileRows, kStreams);
    return for_each_float8_strip<kColumns>(input, 1, projections, count, multiply_many<kColumns>);
  }
#ifdef JAXLLM_AVX2
  if (__builtin_cpu_is("amd")) return few_float8_rows<ViaBfloat16>(input, projections, count);
#endif
  few_float8_rows<ViaFloat16>(input, projections, count);
}

inline void float8_embed(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  const int64_t width = table.in_features, block = table.layout->block;
  parallel_rows(rows, width * kLanes, [&](int64_t row) {
    const int lane = ids[row] % kLanes;
    const char* panel = first_slab(table, ids[row] / kLanes);
    for (int64_t k = 0; k < width; ++k) {
      const char* slab = panel + k / block * table.layout->slab_bytes;
      const Floats values = ViaFloat16::widen(slab + kScaleBytes, k % block, lane / kWidth);
      const float scale = read<float>(slab + lane * sizeof(float));
      out[row * width + k] = values[lane % kWidth] * ViaFloat16::kSumScale * scale;
    }
  });
}

}  // namespace
}  // namespace jaxllm
