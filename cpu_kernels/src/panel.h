// Panels: the stored side of a matrix product, laid out so that a kernel reads it front to back.
//
// A panel is `Width` columns wide and is stored row after row, where a row is one term `k` of the
// dot products. bfloat16 panels keep rows k and k + 1 of a column in one 32-bit word, so that a
// shift or a mask widens a whole register.
#pragma once

#include <type_traits>

#include "vec.h"

namespace jaxllm {
namespace {

struct Float16 { uint16_t bits; };
struct Bfloat16 { uint16_t bits; };
struct Float8E5M2 { uint8_t bits; };
struct Float8E4M3 { uint8_t bits; };
struct ScaledByte { int8_t code; };  // its scale lies elsewhere (see cache.h)

// In the build for bfloat16 dot products, the left side of a product must be in pairs too. Each
// takes the place of its first term, so that no layout changes.
#ifdef JAXLLM_AVX512_BF16
constexpr bool kMultipliesPairs = true;
INLINE Vec paired(const Vec& terms) {
  return {(Floats)_mm512_maskz_cvtepu32_epi64(0xff, (__m256i)_mm512_cvtneps_pbh(terms.part[0]))};
}
#else
constexpr bool kMultipliesPairs = false;
INLINE Vec paired(const Vec& terms) { return terms; }
#endif

INLINE void pair_up(float* terms, int64_t count) {
  for (int64_t i = 0; kMultipliesPairs && i < count; i += kLanes) {
    store(terms + i, paired(load(terms + i, count - i)), count - i);
  }
}

// Calls `f` with a value of the type that `dtype` names.
template <class F>
INLINE void with_type(Dtype dtype, F f) {
  if (dtype == Dtype::kFloat16) return f(Float16{});
  if (dtype == Dtype::kBfloat16) return f(Bfloat16{});
  f(float{});
}

template <class F>
INLINE void with_cache_type(Dtype dtype, F f) {
  if (dtype == Dtype::kFloat8E5M2) return f(Float8E5M2{});
  if (dtype == Dtype::kFloat8E4M3) return f(Float8E4M3{});
  if (dtype == Dtype::kInt8) return f(ScaledByte{});
  with_type(dtype, f);
}

// With its sign in float16's place and one spare exponent bit, e4m3 reads as 1/256 of its value.
template <class Halves>
INLINE Halves e4m3_as_float16(Halves extended) {
  const Halves bits = extended << 7 & 0xbfff;
  return bits | ((bits + 0x80) & 0x4000);  // NaN: only all ones carry into the spare bit
}

INLINE Floats widen_codes(Bytes codes) {
#if defined(JAXLLM_AVX512)
  return _mm512_maskz_cvtepi32_ps(0xffff, _mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)codes));
#elif defined(JAXLLM_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)codes)));
#else
  using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
  return __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
#endif
}

template <class T, int Width>
constexpr int64_t panel_index(int64_t k, int64_t column) {
  if (std::is_same_v<T, Bfloat16>) return ((k >> 1) * Width + column) * 2 + (k & 1);
  return k * Width + column;
}

// Register `part` of row `k` of kLanes columns: of the panel at `low`, or of two half-width panels
// side by side. A build that multiplies pairs gets rows k and k + 1 as they are stored.
template <int Width, class T>
INLINE Floats load_part(int k, int part, const T* low, const T* high = nullptr) {
  constexpr bool kPaired = std::is_same_v<T, Bfloat16>;
  const int column = part * kWidth;
  const int64_t at = panel_index<T, Width>(kPaired ? k & ~1 : k, column % Width);
  const T* from = (column < Width ? low : high) + at;
#ifdef JAXLLM_NEON
  if constexpr (sizeof(T) == 1) {
    // Four bytes would fill half a register, so a part is half of eight.
    const int8x8_t raw = read<int8x8_t>(from - part % 2 * kWidth);
    if constexpr (std::is_same_v<T, ScaledByte>) {
      const int16x8_t both = vmovl_s8(raw);
      return vcvtq_f32_s32(part % 2 ? vmovl_high_s16(both) : vmovl_s16(vget_low_s16(both)));
    }
    const bool e4m3 = std::is_same_v<T, Float8E4M3>;
    const auto both = (float16x8_t)(e4m3 ? e4m3_as_float16((uint16x8_t)vmovl_s8(raw))
                                         : (uint16x8_t)vshll_n_s8(raw, 8));
    const Floats wide = part % 2 ? vcvt_high_f32_f16(both) : vcvt_f32_f16(vget_low_f16(both));
    return e4m3 ? wide * 256 : wide;
  }
#elif defined(JAXLLM_AVX2)
  // A shift competes with the multiply-adds for their ports more than a mask does. Read one element
  // early, the even row lies where a mask keeps it.
  if (kPaired && k % 2 == 0 && at > 0) return (Floats)(read<Words>(from - 1) & 0xffff0000);
#endif
  using Wide = std::conditional_t<std::is_same_v<T, Float16>, Shorts, Words>;
  std::conditional_t<sizeof(T) == 1, Bytes, Wide> raw;
  if constexpr (kWidth > Width) {
    read_halves(from, high + at, raw);
  } else {
    raw = read<decltype(raw)>(from);
  }
  if constexpr (std::is_same_v<T, Float16>) {
    return widen_float16(raw);
  } else if constexpr (std::is_same_v<T, Float8E5M2>) {
    return widen_float16(sign_extend(raw) << 8);
  } else if constexpr (std::is_same_v<T, Float8E4M3>) {
    return widen_float16(e4m3_as_float16(sign_extend(raw))) * 256;
  } else if constexpr (std::is_same_v<T, ScaledByte>) {
    return widen_codes(raw);
  } else if constexpr (kPaired && !kMultipliesPairs) {
    return (Floats)(k & 1 ? raw & 0xffff0000 : raw << 16);
  } else {
    return (Floats)raw;
  }
}

INLINE float widen(float x) { return x; }
INLINE float widen(Float16 x) { return widen_float16(Shorts{x.bits})[0]; }
INLINE float widen(Bfloat16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return read<float>(&bits);
}

// The narrow() family rounds to nearest, ties to even.
INLINE void narrow(float x, float& to) { to = x; }

INLINE void narrow(float x, Bfloat16& to) {
  const uint32_t bits = read<uint32_t>(&x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The bits of a small float that is nearest to `x`. Sizes beyond it get the magnitude `most`.
template <int Exponent, int Mantissa>
INLINE uint32_t small_float(float x, uint32_t most) {
  constexpr uint32_t kSign = 1 << (Exponent + Mantissa), kDropped = 23 - Mantissa;
  constexpr uint32_t kRebias = 128 - (1 << (Exponent - 1));
  const uint32_t bits = read<uint32_t>(&x) & 0x7fffffff;
  uint32_t magnitude;
  if (bits < (kRebias + 1) << 23) {
    const uint32_t anchor = (kRebias + 1 + kDropped) << 23;  // its last bit is worth one subnormal
    const float aligned = read<float>(&bits) + read<float>(&anchor);
    magnitude = read<uint32_t>(&aligned) - anchor;
  } else {
    const uint32_t half = (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    magnitude = x != x ? kSign - 1 : lesser((bits - (kRebias << 23) + half) >> kDropped, most);
  }
  return (read<uint32_t>(&x) >> 31) * kSign | magnitude;
}

// float16 overflows to infinity, and the 8-bit types stop at their largest number.
INLINE void narrow(float x, Float16& to) { to.bits = small_float<5, 10>(x, 0x7c00); }
INLINE void narrow(float x, Float8E5M2& to) { to.bits = small_float<5, 2>(x, 0x7b); }
INLINE void narrow(float x, Float8E4M3& to) { to.bits = small_float<4, 3>(x, 0x7e); }

}  // namespace
}  // namespace jaxllm
