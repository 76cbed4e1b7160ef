// RMSNorm and LayerNorm of one row, by themselves or on the way into a linear layer.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

inline void normalize(const Norm& norm, const float* x, int64_t width, float* out) {
  const float *gain = norm.gain, *bias = norm.bias;
  Vec sums = splat(0), squares = splat(0);
  for (int64_t i = 0; bias && i < width; i += kLanes) sums = sums + load(x + i, width - i);
  const float mean = bias ? sum_lanes(sums) / width : 0;
  const auto centred = [=](int64_t i) { return load(x + i, width - i, mean) - splat(mean); };
  for (int64_t i = 0; i < width; i += kLanes) squares = fma(centred(i), centred(i), squares);
  const Vec scale = splat(1 / __builtin_sqrtf(sum_lanes(squares) / width + norm.eps));
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    const Vec scaled = centred(i) * scale * load(gain + i, left);
    store(out + i, bias ? scaled + load(bias + i, left) : scaled, left);
  }
}

// Some rows as a linear layer multiplies them. Normalised ones last until the task asks again.
inline const float* input_rows(const Input& input, int64_t first, int64_t count, int64_t width) {
  const float* x = input.x + first * width;
  if (!input.norm.gain) return x;
  float* normed = scratch<float>(Scratch::kTask, count * width);
  for (int64_t r = 0; r < count; ++r) {
    normalize(input.norm, x + r * width, width, normed + r * width);
  }
  return normed;
}

}  // namespace
}  // namespace jaxllm
