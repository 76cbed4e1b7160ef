// The small kernels between the matrix products, each working on one row at a time.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

// RMSNorm, or with a bias LayerNorm, which first takes away the mean.
void norm(const float* x, const float* gain, const float* bias, int64_t rows, int64_t width,
          float eps, float* out) {
  parallel_rows(rows, width, [=](int64_t row) {
    const float* from = x + row * width;
    Vec sums = splat(0), squares = splat(0);
    for (int64_t i = 0; bias && i < width; i += kLanes) sums = sums + load(from + i, width - i);
    const float mean = bias ? sum_lanes(sums) / width : 0;
    const auto centred = [=](int64_t i) { return load(from + i, width - i, mean) - splat(mean); };
    for (int64_t i = 0; i < width; i += kLanes) squares = fma(centred(i), centred(i), squares);
    const Vec scale = splat(1 / __builtin_sqrtf(sum_lanes(squares) / width + eps));
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec scaled = centred(i) * scale * load(gain + i, left);
      store(out + row * width + i, bias ? scaled + load(bias + i, left) : scaled, left);
    }
  });
}

// Rotary embedding: feature i of each head turns with feature i + half. Any others are copied.
void apply_rope(const float* x, const float* cos, const float* sin, int64_t rows, int64_t heads,
                int64_t head_dim, int64_t half, float* out) {
  parallel_rows(rows, heads * head_dim, [=](int64_t row) {
    const int64_t size = heads * head_dim;
    if (2 * half < head_dim) std::memcpy(out + row * size, x + row * size, size * sizeof(float));
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const Vec c = load(cos + row * half + i, left), s = load(sin + row * half + i, left);
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t at = (row * heads + head) * head_dim + i;
        const Vec a = load(x + at, left), b = load(x + at + half, left);
        store(out + at, a * c - b * s, left);
        store(out + at + half, b * c + a * s, left);
      }
    }
  });
}

template <class F>
INLINE void elementwise(const float* x, const float* y, int64_t rows, int64_t width, float* out,
                        F f) {
  parallel_rows(rows, width, [=](int64_t row) {
    const int64_t end = (row + 1) * width;
    for (int64_t i = row * width; i < end; i += kLanes) {
      store(out + i, f(load(x + i, end - i), load(y + i, end - i)), end - i);
    }
  });
}

// x times the normal distribution's CDF, by formula 26.2.17 of Abramowitz and Stegun.
INLINE Vec gelu(const Vec& x) {
  const Vec zero = splat(0), one = splat(1);
  const Vec t = one / fma(max(zero - x, x), splat(0.2316419f), one);
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
  Vec series = splat(1.330274429f);
  UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const Vec tail = splat(0.39894228f) * exp(splat(-0.5f) * x * x) * series;
  return x * if_at_most(x, zero, tail, one - tail);
}

// The activation of `x`, times `up` unless that is null.
void activate(Activation kind, const float* x, const float* up, int64_t rows, int64_t width,
              float* out) {
  const auto apply = [=](auto f) {
    elementwise(x, up ? up : x, rows, width, out,
                [=](const Vec& a, const Vec& b) INLINE_LAMBDA { return up ? f(a) * b : f(a); });
  };
  switch (kind) {
    case Activation::kSilu: return apply([](const Vec& a) INLINE_LAMBDA { return gated(a, a); });
    case Activation::kGelu: return apply([](const Vec& a) INLINE_LAMBDA { return gelu(a); });
    case Activation::kGeluTanh:
      return apply([](const Vec& a) INLINE_LAMBDA {
        return gated(a, a * fma(a * a, splat(0.0713548163f), splat(1.59576912f)));
      });
    case Activation::kRelu: return apply([](const Vec& a) { return max(splat(0), a); });
    case Activation::kSigmoid:
      return apply([](const Vec& a) INLINE_LAMBDA { return gated(splat(1), a); });
  }
}

void soft_cap(const float* x, float cap, int64_t rows, int64_t width, float* out) {
  elementwise(x, x, rows, width, out, [=](const Vec& a, const Vec&) INLINE_LAMBDA {
    return splat(cap) * tanh(a / splat(cap));
  });
}

void add(const float* x, const float* y, int64_t rows, int64_t width, float* out) {
  elementwise(x, y, rows, width, out, [](const Vec& a, const Vec& b) { return a + b; });
}

}  // namespace
}  // namespace jaxllm
