// Dot products of bytes, on each instruction set.
//
// A lane of a register holds a quad: the codes of four weights of one output feature. It is
// multiplied with four activations, which all lanes share. The sums are exact.
#pragma once

#include "vec.h"

namespace jaxllm {
namespace {

constexpr int kQuads = kGroup / 4;

using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Halves = int16_t __attribute__((vector_size(4 * kWidth)));

// How many registers of output features have a whole group's codes in registers at once.
#if defined(JAXLLM_AVX512) || defined(JAXLLM_NEON)
constexpr int kHeld = 2;
#else
constexpr int kHeld = 1;
#endif

// Stores the lowest byte of each lane.
INLINE void store_low_bytes(int8_t* to, const Vec& v) {
#ifdef JAXLLM_AVX2
  const __m256i low = _mm256_set1_epi32(0xff);
  const __m256i both = _mm256_packus_epi32((__m256i)v.part[0] & low, (__m256i)v.part[1] & low);
  const __m128i upper = _mm256_extracti128_si256(both, 1);
  const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(both), upper);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(bytes, 0xd8));
#else
  UNROLL for (int i = 0; i < kParts; ++i) {
    const Bytes bytes = __builtin_convertvector((Ints)v.part[i], Bytes);
    std::memcpy(to + i * kWidth, &bytes, sizeof bytes);
  }
#endif
}

INLINE Words extend(Shorts shorts) {
#if defined(JAXLLM_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

// A register with a copy of the table in each 16 bytes.
INLINE Words repeat_table(const uint8_t (&table)[16]) {
  Words words;
  for (int i = 0; i < kWidth; ++i) words[i] = read<uint32_t>(table + i % 4 * 4);
  return words;
}

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Words look_up_bytes(Words table, Words codes) {
#if defined(JAXLLM_AVX512)
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(JAXLLM_AVX2)
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(JAXLLM_NEON)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  uint8_t entries[16], bytes[16];
  std::memcpy(entries, &table, 16), std::memcpy(bytes, &codes, 16);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return read<Words>(bytes);
#endif
}

// Quad Q of a group of activations, as Sum::add takes it.
template <int Q>
INLINE Ints fetch_quad(const int8_t* values) {
#ifdef JAXLLM_NEON_DOTPROD
  return read<Ints>(values + Q / 4 * 16);  // sdot picks a lane
#else
  return Ints{} + read<int32_t>(values + 4 * Q);
#endif
}

// Each section below defines:
//   kSignedCodes     whether codes are multiplied as signed bytes
//   kPairsSaturate   whether two neighbouring products must add up within 16 bits
//   Sum<Chain>       whose add<Q> adds to its `total`; called for four quads or all eight

#if defined(JAXLLM_AVX512_VNNI) || defined(JAXLLM_AVX512_AMX) || defined(JAXLLM_AVX2_VNNI)

constexpr bool kSignedCodes = false, kPairsSaturate = false;

template <int Chain>
struct Sum {
  Ints total{};

  template <int Q>
  INLINE void add(Ints codes, Ints quad) {
#ifdef JAXLLM_AVX512
    total = (Ints)_mm512_dpbusd_epi32((__m512i)total, (__m512i)codes, (__m512i)quad);
#else
    total = (Ints)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)codes, (__m256i)quad);
#endif
  }
};

#elif defined(JAXLLM_AVX512) || defined(JAXLLM_AVX2)

constexpr bool kSignedCodes = false, kPairsSaturate = true;

#ifdef JAXLLM_AVX512
INLINE Halves multiply_pairs(Ints codes, Ints quad) {
  return (Halves)_mm512_maddubs_epi16((__m512i)codes, (__m512i)quad);
}
INLINE Ints add_pairs(Halves x) {
  return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
}
#else
INLINE Halves multiply_pairs(Ints codes, Ints quad) {
  return (Halves)_mm256_maddubs_epi16((__m256i)codes, (__m256i)quad);
}
INLINE Ints add_pairs(Halves x) {
  return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
}
#endif

// `Chain` quads are added in 16 bits before the sums are widened. They may wrap around on the way.
template <int Chain>
struct Sum {
  using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
  Ints total{};
  Wrapping chain{};

  // Gives the two sums that the next chain starts from.
  INLINE void start_chain(int32_t both) { chain = (Wrapping)(Ints{} + both); }

  template <int Q>
  INLINE void add(Ints codes, Ints quad) {
    chain += (Wrapping)multiply_pairs(codes, quad);
    asm("" : "+v"(chain));  // free to regroup the sums, compilers spill them
    if (Q % Chain == Chain - 1) total += add_pairs((Halves)chain), chain = Wrapping{};
  }
};

#else

constexpr bool kSignedCodes = true, kPairsSaturate = false;

template <int Chain>
struct Sum {
  Ints total{};

  template <int Q>
  INLINE void add(Ints codes, Ints quad) {
#if defined(JAXLLM_NEON_DOTPROD)
    // In assembly, since not every compiler's header has the intrinsic.
    asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(total) : "w"(codes), "w"(quad), "n"(Q % 4));
#elif defined(JAXLLM_NEON)
    Ints low, high;
    asm volatile(
        "smull %1.8h, %3.8b, %4.8b\n\t"
        "smull2 %2.8h, %3.16b, %4.16b\n\t"
        "addp %1.8h, %1.8h, %2.8h\n\t"
        "sadalp %0.4s, %1.8h"
        : "+w"(total), "=&w"(low), "=&w"(high)
        : "w"(codes), "w"(quad));
#else
    // In 16 bits, which two products fit, and which plain SSE2 can multiply.
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const auto even = [](Ints bytes) { return (Halves)((Unsigned)bytes << 8) >> 8; };
    const auto odd = [](Ints bytes) { return (Halves)bytes >> 8; };
    const Ints pairs = (Ints)(even(codes) * even(quad) + odd(codes) * odd(quad));
    total += ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
#endif
  }
};

#endif

}  // namespace
}  // namespace jaxllm
