// The register tile behind every matrix product: linear layers and both halves of attention.
//
// Each output is one chain of multiply-adds in the order of k. So the tile's shape, which follows
// the batch, never changes a bit of the result. This is what makes matmuls batch invariant.
#pragma once

#include "panel.h"

namespace jaxllm {
namespace {

constexpr int kCacheLine = 64;
constexpr int kPassSize = kDepth * kLanes;  // stored elements that a tile's column reads per pass

// Hides where a pointer came from. Otherwise the compiler derives every address of an unrolled
// loop from one counter, and runs out of registers for the offsets.
template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Prefetches into the L2 cache, which can have more reads under way than the L1 cache can.
INLINE void prefetch_line(const void* at) { __builtin_prefetch(at, 0, 2); }

template <size_t Count, class T>
INLINE void prefetch_run(const T* at) {
  UNROLL for (size_t i = 0; i < Count; i += kCacheLine / sizeof(T)) prefetch_line(at + i);
}

// The tallest tile over a right side of type T.
template <class T>
constexpr int kMostRows = kTileRows;
#ifdef JAXLLM_NEON
template <>
constexpr int kMostRows<Float8E4M3> = kTileRows - 1;  // widening it takes three constants
template <>
constexpr int kMostRows<ScaledByte> = kTileRows - 1;  // gcc would spill the last
#endif

// How many Vecs wide a tile of `rows` is, up to `most`. Few rows need more columns to keep the
// multipliers busy, and have the registers for them.
constexpr int tile_columns(int rows, int most) {
  const double held = kWidth == 8 ? 0.5 : 0;  // AVX2 keeps each column's operand among its 16
  int columns = most;
  while (columns > 1 && (rows + held) * columns > kAccumulators) columns /= 2;
  return columns;
}

// sums += factor * row
template <int Columns>
INLINE void add_multiple(Vec (&sums)[Columns], const float& factor, const Floats* row) {
#ifdef JAXLLM_AVX2
  // A full tile needs all 16 registers. Given separate statements, gcc spills one of its sums.
  if constexpr (Columns == 1) {
    Floats x;
    asm volatile("vbroadcastss %5, %2; vfmadd231ps %3, %2, %0; vfmadd231ps %4, %2, %1"
                 : "+x"(sums[0].part[0]), "+x"(sums[0].part[1]), "=&x"(x)
                 : "x"(row[0]), "x"(row[1]), "m"(factor));
    return;
  }
#endif
  const Floats x = broadcast(factor);
  UNROLL for (int i = 0; i < Columns * kParts; ++i) {
    add_product(sums[i / kParts].part[i % kParts], x, row[i]);
  }
}

template <int Rows, int Columns>
struct Tile {
  Vec sums[Rows][Columns];

  INLINE Tile() {
    for_each([](int, int, Vec& sum) { sum = splat(0); });
  }

  // sums[r][c] += left[r * Stride + k] * right(k, c, part), for each k from `from` to `depth`.
  template <int Stride, class Right>
  INLINE void accumulate(const float* left, Right right, int from = 0, int depth = kDepth) {
#ifdef JAXLLM_NEON
    // NEON multiplies by a lane. So a register holds four terms of a row, and the right side
    // passes through one register at a time, which leaves the most for sums.
    UNROLL for (int first = 0; first < kDepth; first += kWidth) {
      Floats terms[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) terms[r] = read<Floats>(left + r * Stride + first);
      each_index<kWidth>([&](auto lane) INLINE_LAMBDA {
        const int k = first + lane;
        if (k < from || k >= depth) return;
        UNROLL for (int i = 0; i < Columns * kParts; ++i) {
          const Floats part = right(k, i / kParts, i % kParts);
          UNROLL for (int r = 0; r < Rows; ++r) {
            add_by_lane<lane>(sums[r][i / kParts].part[i % kParts], part, terms[r]);
          }
        }
        asm volatile("" ::: "memory");
      });
    }
#elif defined(JAXLLM_AVX512_BF16)
    UNROLL for (int k = 0; k < kDepth; k += 2) {
      if (k >= depth) break;
      if (k + 1 < from) continue;
      const uint32_t halves = (k >= from ? 0xffff : 0) | (k + 1 < depth ? 0xffff0000 : 0);
      Words row[Columns];
      UNROLL for (int c = 0; c < Columns; ++c) row[c] = (Words)right(k, c, 0) & halves;
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto x = (__m512bh)_mm512_set1_epi32(read<int32_t>(left + r * Stride + k));
        UNROLL for (int c = 0; c < Columns; ++c) {
          sums[r][c].part[0] = _mm512_dpbf16_ps(sums[r][c].part[0], (__m512bh)row[c], x);
        }
      }
      asm volatile("" ::: "memory");
    }
#else
    UNROLL for (int k = 0; k < kDepth; ++k) {
      if (k >= depth) break;
      if (k < from) continue;
      Floats row[Columns * kParts];
      UNROLL for (int i = 0; i < Columns * kParts; ++i) row[i] = right(k, i / kParts, i % kParts);
      UNROLL for (int r = 0; r < Rows; ++r) add_multiple(sums[r], left[r * Stride + k], row);
      // AVX-512 has the registers to keep a bfloat16 pair in. The others load it twice.
      if (kWidth < 16 || k % 2) asm volatile("" ::: "memory");
    }
#endif
  }

  template <class F>
  INLINE void for_each(F f) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < Columns; ++c) f(r, c, sums[r][c]);
    }
  }
};

// Calls `f` with `rows` as a compile-time constant.
template <int Most = kTileRows, class F>
INLINE void with_rows(int rows, F f) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, f);
  }
  f(std::integral_constant<int, Most>{});
}

// Cuts `total` things into `parts` runs whose lengths differ by at most one.
struct Split {
  int64_t total, parts;

  static Split at_most(int64_t total, int64_t length) { return {total, ceil_div(total, length)}; }
  int64_t start(int64_t part) const { return total * part / parts; }
  int length(int64_t part) const { return static_cast<int>(start(part + 1) - start(part)); }
};

// Writes `x` times `scale` as row `r` of a tile's left side, [depth / kDepth, rows, kDepth],
// which a Tile then reads front to back. Terms from `count` to `depth` are zero.
INLINE void pack_row(const float* __restrict x, int64_t count, int64_t depth, float scale, int r,
                     int rows, float* __restrict packed) {
  float* to = packed + r * kDepth;
  int64_t k = 0;
  for (; k + kDepth <= count; k += kDepth, to += rows * kDepth) {
    UNROLL for (int i = 0; i < kDepth; ++i) to[i] = x[k + i] * scale;
  }
  for (; k < depth; k += kDepth, to += rows * kDepth) {
    for (int i = 0; i < kDepth; ++i) to[i] = k + i < count ? x[k + i] * scale : 0;
  }
}

}  // namespace
}  // namespace jaxllm
