// Intel's Advanced Matrix Extensions (AMX), and a twin of them in plain C++.
//
// A core has eight tile registers, each of up to 16 rows of 64 bytes. One instruction adds the
// product of two tiles to a third. The twin lets any machine test the kernels that are written
// over this layer. It is slow, and the last bit of its sums may differ from the hardware's.
#pragma once

#include "../panel.h"

namespace jaxllm {
namespace {

constexpr int kTileHeight = 16, kRowBytes = 64, kTileBytes = kTileHeight * kRowBytes;

// The kernels keep sums in tiles 0 to 3, and two tiles of each side of a product in the others.
constexpr int kSumTiles = 4, kLeft = 4, kRight = 6;

// The operand of `ldtilecfg`.
struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  // The left side of a product has `height` rows of `depth_bytes`.
  TileShapes(int height, int depth_bytes) {
    for (int tile = 0; tile < 8; ++tile) {
      rows[tile] = tile < kRight ? height : depth_bytes / 4;
      row_bytes[tile] = tile >= kLeft && tile < kRight ? depth_bytes : kRowBytes;
    }
  }
};

#ifndef JAXLLM_AMX_TWIN

// These are in assembly, because gcc's intrinsics take no template argument as a tile's number.
INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
}

// Like load_tile, for data that should not push the other side out of the L1 cache.
template <int Tile>
INLINE void stream_tile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "n"(Tile) : "memory");
}

// Sums += Left * Right in float32. A word of Right holds two terms of one column, as a panel does.
template <int Sums, int Left, int Right>
INLINE void multiply_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
}

// The same in int32, where a word holds four signed bytes.
template <int Sums, int Left, int Right>
INLINE void multiply_int8() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Left), "n"(Right));
}

// Rounds to bfloat16, and stores one row of a tile.
INLINE void store_bfloat16(void* to, const Vec& first, const Vec& second) {
  _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second.part[0], first.part[0]));
}

// Stores one row of a tile from halves that lie apart.
INLINE void store_halves(void* to, const void* low, const void* high) {
  Words row;
  read_halves(low, high, row);
  _mm512_storeu_si512(to, (__m512i)row);
}

#else

struct TileRegisters {
  TileShapes shapes{0, 0};
  char data[8][kTileHeight][kRowBytes] = {};

  // The hardware faults on a tile that has no shape.
  int rows(int tile) const {
    if (shapes.rows[tile] == 0) __builtin_trap();
    return shapes.rows[tile];
  }
};
thread_local TileRegisters twin;

inline void configure_tiles(const TileShapes& shapes) { twin = {shapes}; }
inline void release_tiles() { twin.shapes = {0, 0}; }

template <int Tile>
void zero_tile() {
  std::memset(twin.data[Tile], 0, twin.rows(Tile) * kRowBytes);
}

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  for (int r = 0; r < twin.rows(Tile); ++r) {
    const char* row = static_cast<const char*>(from) + r * stride;
    std::memcpy(twin.data[Tile][r], row, twin.shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void stream_tile(const void* from, int64_t stride) {
  load_tile<Tile>(from, stride);
}

template <int Tile>
void store_tile(void* to, int64_t stride) {
  for (int r = 0; r < twin.rows(Tile); ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, twin.data[Tile][r], kRowBytes);
  }
}

INLINE int32_t widen(int8_t x) { return x; }

// Each place within a word has a sum of its own, as in Intel's description of the instructions.
template <class Term, class Sum>
NOINLINE void multiply_twin(int sums, int left, int right) {
  constexpr int kTerms = 4 / sizeof(Term);
  const int depth = twin.rows(right);
  Sum columns[kTileHeight][kLanes][kTerms];
  for (int i = 0; i < depth * kLanes * kTerms; ++i) {
    const char* term =
        twin.data[right][i / (kLanes * kTerms)] + i % (kLanes * kTerms) * sizeof(Term);
    columns[i / (kLanes * kTerms)][i / kTerms % kLanes][i % kTerms] = widen(read<Term>(term));
  }
  for (int r = 0; r < twin.rows(sums); ++r) {
    Sum parts[kLanes][kTerms] = {}, totals[kLanes];
    for (int k = 0; k < depth; ++k) {
      Sum x[kTerms];
      for (int t = 0; t < kTerms; ++t) {
        x[t] = widen(read<Term>(twin.data[left][r] + 4 * k + t * sizeof(Term)));
      }
      for (int c = 0; c < kLanes; ++c) {
        for (int t = 0; t < kTerms; ++t) parts[c][t] += x[t] * columns[k][c][t];
      }
    }
    std::memcpy(totals, twin.data[sums][r], kRowBytes);
    for (int c = 0; c < kLanes; ++c) {
      for (int t = 1; t < kTerms; ++t) parts[c][0] += parts[c][t];
      totals[c] += parts[c][0];
    }
    std::memcpy(twin.data[sums][r], totals, kRowBytes);
  }
}

template <int Sums, int Left, int Right>
void multiply_bfloat16() {
  multiply_twin<Bfloat16, float>(Sums, Left, Right);
}

template <int Sums, int Left, int Right>
void multiply_int8() {
  multiply_twin<int8_t, int32_t>(Sums, Left, Right);
}

inline void store_bfloat16(void* to, const Vec& first, const Vec& second) {
  float terms[2 * kLanes];
  store(terms, first);
  store(terms + kLanes, second);
  for (int i = 0; i < 2 * kLanes; ++i) narrow(terms[i], static_cast<Bfloat16*>(to)[i]);
}

inline void store_halves(void* to, const void* low, const void* high) {
  std::memcpy(to, low, kRowBytes / 2);
  std::memcpy(static_cast<char*>(to) + kRowBytes / 2, high, kRowBytes / 2);
}

#endif

// Gives the tiles their shapes while in scope. Each task does so, since other libraries may use the
// same thread's tiles in between.
struct UsingTiles {
  explicit UsingTiles(int height, int depth_bytes = kRowBytes) {
    configure_tiles({height, depth_bytes});
  }
  UsingTiles(const UsingTiles&) = delete;
  ~UsingTiles() { release_tiles(); }
};

}  // namespace
}  // namespace jaxllm
