// Dot products of bytes, on each instruction set.
//
// A lane of a register holds a quad: four weights of one output feature. It is multiplied with
// four activations, which all lanes share. The sums are exact, so all builds find the same ones.
#pragma once

#include "vec.h"

namespace jaxllm {
namespace {

constexpr int kQuads = kGroup / 4;

using Ints = int32_t __attribute__((vector_size(4 * kWidth)));

// Each section below defines:
//   kDotRows, kDotSums     the most rows in a tile, and the Vecs of sums that fit in registers
//   Terms                  a group of activations, from -127 to 127, in the form that suits
//   Terms::start()         the value from which sums with them must start
//   Terms::fetch(q, quad)  makes `quad` hold quad `q`; called for each `q` in turn
//   operand(weights)       a register of weights, from -128 to 127, as add_products takes it
//   add_products<Q>(sums, operand, quad)

#if defined(JAXLLM_AVX512_VNNI) || defined(JAXLLM_AVX2_VNNI)

// vpdpbusd wants one side unsigned. The weights get 128 added, for which the start makes up.
constexpr int kDotRows = kTileRows, kDotSums = kAccumulators;
using Quad = Ints;

struct Terms {
  int8_t values[kGroup];
  int32_t offset;

  INLINE void set(const int8_t* from) {
    int32_t total = 0;
    for (int i = 0; i < kGroup; ++i) total += values[i] = from[i];
    offset = -128 * total;
  }
  INLINE Ints start() const { return Ints{} + offset; }
  INLINE void fetch(int q, Quad& quad) const { quad = Ints{} + read<int32_t>(values + 4 * q); }
};

INLINE Ints operand(Ints weights) { return (Ints)((Words)weights ^ 0x80808080); }

template <int Q>
INLINE void add_products(Ints& sums, Ints weights, Quad quad) {
#ifdef JAXLLM_AVX512_VNNI
  sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)quad);
#else
  sums = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)quad);
#endif
  asm volatile("" : "+v"(sums));  // free to reorder a full tile, compilers spill it
}

#elif defined(JAXLLM_AVX2)

// vpmaddubsw wants one side unsigned, and small enough that two products fit in 16 bits. So it
// gets |x|, and where x is negative the weight's bits are flipped, which more ports can do than
// vpsignb. That gives |x| * (-w - 1) = x * w - |x|, and the start makes up for the rest.
constexpr int kDotRows = 4, kDotSums = 4;
struct Quad { Ints sizes, signs; };

struct Terms {
  int8_t sizes[kGroup], signs[kGroup];
  int32_t offset;

  INLINE void set(const int8_t* from) {
    const __m256i x = read<__m256i>(from), size = _mm256_abs_epi8(x);
    const __m256i sign = _mm256_cmpgt_epi8(__m256i{}, x);
    const __m256i lost = _mm256_sad_epu8(size & sign, __m256i{});
    std::memcpy(sizes, &size, kGroup);
    std::memcpy(signs, &sign, kGroup);
    offset = static_cast<int32_t>(lost[0] + lost[1] + lost[2] + lost[3]);
  }
  INLINE Ints start() const { return Ints{} + offset; }
  INLINE void fetch(int q, Quad& quad) const {
    quad = {Ints{} + read<int32_t>(sizes + 4 * q), Ints{} + read<int32_t>(signs + 4 * q)};
  }
};

INLINE Ints operand(Ints weights) { return weights; }

template <int Q>
INLINE void add_products(Ints& sums, Ints weights, const Quad& quad) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)quad.sizes, (__m256i)(weights ^ quad.signs));
  sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm volatile("" : "+x"(sums));  // free to regroup integer sums, compilers spill them
}

#else

using Quad = Ints;

struct Terms {
  int8_t values[kGroup];

  INLINE void set(const int8_t* from) { std::memcpy(values, from, kGroup); }
  INLINE Ints start() const { return Ints{}; }
  INLINE void fetch(int q, Quad& quad) const {
#ifdef JAXLLM_NEON_DOTPROD
    if (q % 4 == 0) quad = read<Ints>(values + 4 * q);  // sdot picks a lane
#else
    quad = Ints{} + read<int32_t>(values + 4 * q);
#endif
  }
};

INLINE Ints operand(Ints weights) { return weights; }

// NEON's two are in assembly for the same reason as add_by_lane.
#if defined(JAXLLM_NEON_DOTPROD)
constexpr int kDotRows = 5, kDotSums = 5;

template <int Q>
INLINE void add_products(Ints& sums, Ints weights, Quad quads) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(weights), "w"(quads), "n"(Q % 4));
}
#elif defined(JAXLLM_NEON)
constexpr int kDotRows = 4, kDotSums = 4;

template <int Q>
INLINE void add_products(Ints& sums, Ints weights, Quad quad) {
  Ints low, high;
  asm volatile(
      "smull %1.8h, %3.8b, %4.8b\n\t"
      "smull2 %2.8h, %3.16b, %4.16b\n\t"
      "addp %1.8h, %1.8h, %2.8h\n\t"
      "sadalp %0.4s, %1.8h"
      : "+w"(sums), "=&w"(low), "=&w"(high)
      : "w"(weights), "w"(quad));
}
#else
constexpr int kDotRows = 2, kDotSums = 2;

// In 16 bits, which two products fit, and which plain SSE2 can multiply.
template <int Q>
INLINE void add_products(Ints& sums, Ints weights, Quad quad) {
  using Signed = int16_t __attribute__((vector_size(sizeof(Ints))));
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
  const auto even = [](Ints bytes) { return (Signed)((Unsigned)bytes << 8) >> 8; };
  const auto odd = [](Ints bytes) { return (Signed)bytes >> 8; };
  const Ints pairs = (Ints)(even(weights) * even(quad) + odd(weights) * odd(quad));
  sums += ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
}
#endif

#endif

}  // namespace
}  // namespace jaxllm
