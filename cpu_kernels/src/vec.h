// Vec: sixteen floats in as many registers as the instruction set needs.
//
// The lane count is the same on every instruction set, so one memory layout and one order of
// addition serve every build.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels.h"

#if defined(JAXLLM_AVX512) || defined(JAXLLM_AVX2)
#include <immintrin.h>
#elif defined(JAXLLM_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jaxllm {
namespace {

// kWidth: floats in a register. kAccumulators: Vecs that fit beside a tile's operands.
// kTileRows: the most rows in a tile.
#if defined(JAXLLM_AVX512)
constexpr int kWidth = 16, kAccumulators = 24, kTileRows = 12;
#elif defined(JAXLLM_AVX2)
constexpr int kWidth = 8, kAccumulators = 6, kTileRows = 6;
#elif defined(JAXLLM_NEON)
constexpr int kWidth = 4, kAccumulators = 6, kTileRows = 6;
#else
constexpr int kWidth = 4, kAccumulators = 2, kTileRows = 2;
#endif
constexpr int kParts = kLanes / kWidth;

// Whether `fused` rounds only once.
#if defined(JAXLLM_AVX512) || defined(JAXLLM_AVX2) || defined(JAXLLM_NEON)
constexpr bool kFuses = true;
#else
constexpr bool kFuses = false;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));
using Bytes = int8_t __attribute__((vector_size(kWidth)));

template <class To>
INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class T>
constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T>
constexpr T greater(T a, T b) { return a < b ? b : a; }

// Calls `f` with each index below Count, as a compile-time constant.
template <int Count, class F>
INLINE void each_index(F f) {
  if constexpr (Count > 1) each_index<Count - 1>(f);
  f(std::integral_constant<int, Count - 1>{});
}

INLINE Floats broadcast(float x) { return x - Floats{}; }

#if defined(JAXLLM_AVX512)
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen_float16(Shorts h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
// A register whose halves lie apart in memory.
INLINE void read_halves(const void* low, const void* high, Words& to) {
  const __m512i first = _mm512_castsi256_si512(read<__m256i>(low));
  to = (Words)_mm512_maskz_inserti64x4(0xff, first, read<__m256i>(high), 1);
}
INLINE void read_halves(const void* low, const void* high, Shorts& to) {
  to = (Shorts)_mm256_set_m128i(read<__m128i>(high), read<__m128i>(low));
}
INLINE void read_halves(const void* low, const void* high, Bytes& to) {
  to = (Bytes)_mm_set_epi64x(read<int64_t>(high), read<int64_t>(low));
}
INLINE Shorts sign_extend(Bytes b) { return (Shorts)_mm256_cvtepi8_epi16((__m128i)b); }
#elif defined(JAXLLM_AVX2)
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen_float16(Shorts h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Shorts sign_extend(Bytes b) {
  return (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)b));
}
#elif defined(JAXLLM_NEON)
INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// sum += a * b[Lane]. Given the intrinsic, compilers reorder a full tile, and then spill it.
template <int Lane>
INLINE void add_by_lane(Floats& sum, Floats a, Floats b) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sum) : "w"(a), "w"(b), "n"(Lane));
}
INLINE Floats widen_float16(Shorts h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE Shorts sign_extend(Bytes b) { return __builtin_convertvector(b, Shorts); }
#else
INLINE Shorts sign_extend(Bytes b) { return __builtin_convertvector(b, Shorts); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats widen_float16(Shorts h) {
  const Words bits = __builtin_convertvector(h, Words);
  const Words magnitude = bits & 0x7fff;
  const Words rebased = (magnitude << 13) + (112u << 23);
  // A subnormal is read with an implicit one, which is then taken away again.
  const Words subnormal = (Words)((Floats)(rebased + (1u << 23)) - 0x1p-14f);
  const Words finite = magnitude < 0x400 ? subnormal : rebased;
  return (Floats)((magnitude >= 0x7c00 ? rebased | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}
#endif

// sum += a * b. Given the intrinsic, gcc moves a tile's sums among x86's registers, or spills.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(JAXLLM_AVX2) || defined(JAXLLM_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fused(a, b, sum);
#endif
}

struct Vec {
  Floats part[kParts];
};

// Applies `f` to the matching registers of its arguments.
template <class F, class... Vecs>
INLINE Vec each(F f, const Vecs&... vecs) {
  Vec out;
  UNROLL for (int i = 0; i < kParts; ++i) out.part[i] = f(vecs.part[i]...);
  return out;
}

INLINE Vec splat(float x) {
  return each([x] { return broadcast(x); });
}

INLINE Vec load(const float* from) {
  Vec out;
  UNROLL for (int i = 0; i < kParts; ++i) out.part[i] = read<Floats>(from + i * kWidth);
  return out;
}

INLINE void store(float* to, const Vec& v) {
  UNROLL for (int i = 0; i < kParts; ++i) {
    const Floats part = v.part[i];
    std::memcpy(to + i * kWidth, &part, sizeof part);
  }
}

// Loads at most `count` floats; the lanes beyond them get `fill`.
INLINE Vec load(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

// Stores at most `count` floats.
INLINE void store(float* to, const Vec& v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

#define JAXLLM_OPERATOR(op)                                       \
  INLINE Vec operator op(const Vec& a, const Vec& b) {            \
    return each([](Floats x, Floats y) { return x op y; }, a, b); \
  }
JAXLLM_OPERATOR(+)
JAXLLM_OPERATOR(-)
JAXLLM_OPERATOR(*)
JAXLLM_OPERATOR(/)
#undef JAXLLM_OPERATOR

// a * b + c
INLINE Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return each([](Floats x, Floats y, Floats z) { return fused(x, y, z); }, a, b, c);
}

INLINE Vec max(const Vec& a, const Vec& b) {
  return each([](Floats x, Floats y) { return x > y ? x : y; }, a, b);
}

// a <= b ? yes : no
INLINE Vec if_at_most(const Vec& a, const Vec& b, const Vec& yes, const Vec& no) {
  return each([](Floats x, Floats y, Floats p, Floats q) { return x <= y ? p : q; }, a, b, yes, no);
}

// Combines the two halves of a register of `Width` floats, and so on down to one.
template <int Width, class Register, class F>
INLINE float fold_halves(Register lanes, F f) {
  if constexpr (Width == 2) {
    return f(lanes[0], lanes[1]);
  } else {
    typedef float Half __attribute__((vector_size(2 * Width)));
    Half halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return fold_halves<Width / 2>(f(halves[0], halves[1]), f);
  }
}

// Combines the lanes pairwise, in an order that does not depend on kWidth.
template <class F>
INLINE float fold(Vec v, F f) {
  UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) v.part[i] = f(v.part[i], v.part[i + half]);
  }
  return fold_halves<kWidth>(v.part[0], f);
}

INLINE float sum_lanes(const Vec& v) {
  return fold(v, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
}

INLINE float max_lanes(const Vec& v) {
  return fold(v, [](auto a, auto b) INLINE_LAMBDA { return a > b ? a : b; });
}

constexpr float kInfinity = __builtin_inff();

INLINE float largest(const float* x, int64_t count) {
  Vec tops = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) tops = max(tops, load(x + i, count - i, -kInfinity));
  return max_lanes(tops);
}

// e^x for x <= 0, within 4e-7 of its value. exp(0) is exactly 1, exp(-inf) is 0, NaN stays NaN.
INLINE Vec exp(const Vec& v) {
  return each(
      [](Floats x) INLINE_LAMBDA {
        // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it, biased, in the lowest bits.
        // At the floor of -88 those bits are zero, and so is the result.
        constexpr float kRounder = 0x1.8p23f + 127;
        const Floats biased = fused(x, broadcast(1.44269504f), broadcast(kRounder));
        const Floats n = biased - kRounder;
        // Where a product is rounded, ln 2 comes in two parts, so that the first one's is exact.
        Floats r = fused(n, broadcast(kFuses ? -0x1.62e43p-1f : -0x1.62ep-1f), x);
        if (!kFuses) r = fused(n, broadcast(-0x1.0bfbe8p-15f), r);
        constexpr float kMinimax[] = {0.041897975f, 0.16667637f, 0.4999915f, 0.9999997f, 1};
        Floats series = broadcast(0.008290307f);
        UNROLL for (float term : kMinimax) series = fused(series, r, broadcast(term));
        return series * (Floats)((Words)biased << 23);
      },
      max(splat(-88), v));
}

// x * sigmoid(g)
INLINE Vec gated(const Vec& x, const Vec& g) {
  const Vec zero = splat(0), one = splat(1);
  const Vec decay = exp(if_at_most(g, zero, g, zero - g));  // e^-|g| cannot overflow
  return x * if_at_most(g, zero, decay, one) / (one + decay);
}

INLINE Vec tanh(const Vec& x) {
  const Vec zero = splat(0), one = splat(1), size = max(zero - x, x);
  const Vec decay = exp(splat(-2) * size), far = (one - decay) / (one + decay);
  // Near zero that difference cancels, and the Taylor series takes over.
  constexpr float kTaylor[] = {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
  Vec series = splat(-1382 / 155925.f);
  UNROLL for (float term : kTaylor) series = fma(series, x * x, splat(term));
  return if_at_most(size, splat(0.4f), x * series, if_at_most(x, zero, zero - far, far));
}

}  // namespace
}  // namespace jaxllm
