// Linear layers on AVX-512's dot product of bfloat16 pairs, which on AMD's cores is twice as fast
// as float32. Activations are rounded to bfloat16, as a GPU's are, and sums stay float32.
// This file follows the rules of kernels.cc.
#include "linear.h"

namespace jaxllm {
namespace {

// Like Widening. A panel already keeps each pair of terms in one word.
struct Pairing {
  using Left = Bfloat16;
  using Right = Bfloat16;

  static INLINE void pack(const float* x, int64_t count, int64_t depth, int r, int rows, Left* to) {
    to += r * kDepth;
    for (int64_t k = 0; k < depth; k += kLanes, to += 2 * rows * kDepth) {
      const auto both = (__m256i)_mm512_cvtneps_pbh(load(x + k, count - k).part[0]);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(both));
      if (k + kDepth == depth) break;
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + rows * kDepth),
                       _mm256_extracti128_si256(both, 1));
    }
  }

  template <int Rows, int Columns>
  static INLINE void add_pass(Tile<Rows, Columns>& tile, const Left* x, const Right** panels) {
    UNROLL for (int k = 0; k < kDepth; k += 2) {
      __m512bh weights[Columns];
      UNROLL for (int c = 0; c < Columns; ++c) weights[c] = read<__m512bh>(panels[c] + k * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto pair = (__m512bh)_mm512_set1_epi32(read<int32_t>(x + r * kDepth + k));
        UNROLL for (int c = 0; c < Columns; ++c) {
          Floats& sum = tile.sums[r][c].part[0];
          sum = _mm512_dpbf16_ps(sum, weights[c], pair);
        }
      }
      asm volatile("" ::: "memory");  // or the compiler loads too early, and spills
    }
  }
};

}  // namespace

namespace JAXLLM_ISA {

void linear(const float* x, int64_t rows, const Projection* projections, int count) {
  linear_by<Pairing>(x, rows, projections, count);
}

}  // namespace JAXLLM_ISA
}  // namespace jaxllm
