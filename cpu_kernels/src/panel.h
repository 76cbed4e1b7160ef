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

// Calls `f` with a value of the type that `dtype` names.
template <class F>
INLINE void with_type(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::kFloat32: return f(float{});
    case Dtype::kFloat16: return f(Float16{});
    case Dtype::kBfloat16: return f(Bfloat16{});
  }
}

template <class T, int Width>
constexpr int64_t panel_index(int64_t k, int64_t column) {
  if (std::is_same_v<T, Bfloat16>) return ((k >> 1) * Width + column) * 2 + (k & 1);
  return k * Width + column;
}

// Row `k` of kLanes columns: of the panel at `low`, or of two half-width panels side by side.
template <int Width, class T>
INLINE Vec load_row(int k, const T* low, const T* high = nullptr) {
  constexpr bool kPaired = std::is_same_v<T, Bfloat16>;
  Vec out;
  UNROLL for (int i = 0; i < kParts; ++i) {
    const int column = i * kWidth;
    const int64_t at = panel_index<T, Width>(kPaired ? k & ~1 : k, column % Width);
    std::conditional_t<std::is_same_v<T, Float16>, Shorts, Words> raw;
    if constexpr (kWidth > Width) {
      read_halves(low + at, high + at, raw);
    } else {
      raw = read<decltype(raw)>((column < Width ? low : high) + at);
    }
    if constexpr (std::is_same_v<T, Float16>) {
      out.part[i] = widen_float16(raw);
    } else if constexpr (kPaired) {
      out.part[i] = (Floats)(k & 1 ? raw & 0xffff0000 : raw << 16);
    } else {
      out.part[i] = (Floats)raw;
    }
  }
  return out;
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

INLINE void narrow(float x, Float16& to) {
  const uint32_t bits = read<uint32_t>(&x) & 0x7fffffff;
  const float size = read<float>(&bits);
  uint32_t magnitude;
  if (size < 0x1p-14f) {
    const float aligned = size + 0.5f;  // the last bit of 0.5 is worth one float16 subnormal
    magnitude = read<uint32_t>(&aligned) & 0x7ff;
  } else if (size < 65520.f) {
    magnitude = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  } else {
    magnitude = x != x ? 0x7e00 : 0x7c00;
  }
  to.bits = (read<uint32_t>(&x) >> 16 & 0x8000) | magnitude;
}

}  // namespace
}  // namespace jaxllm
