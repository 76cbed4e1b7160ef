// The small kernels between the matrix products, each working on one row at a time.
#pragma once

#include "activation.h"
#include "norm.h"

namespace jaxllm {
namespace {

void norm(const Norm& norm, const float* x, int64_t rows, int64_t width, float* out) {
  parallel_rows(rows, width,
                [&](int64_t row) { normalize(norm, x + row * width, width, out + row * width); });
}

// RoPE of one token: feature i of each head turns with feature i + half. Any others are copied.
inline void rotate(const float* x, const float* cos, const float* sin, int64_t heads,
                   int64_t head_dim, int64_t half, float* out) {
  if (2 * half < head_dim) std::memcpy(out, x, heads * head_dim * sizeof(float));
  for (int64_t at = 0; at < heads * head_dim; at += head_dim) {
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const Vec c = load(cos + i, left), s = load(sin + i, left);
      const Vec a = load(x + at + i, left), b = load(x + at + half + i, left);
      store(out + at + i, a * c - b * s, left);
      store(out + at + half + i, b * c + a * s, left);
    }
  }
}

void apply_rope(const float* x, const float* cos, const float* sin, int64_t rows, int64_t heads,
                int64_t head_dim, int64_t half, float* out) {
  const int64_t size = heads * head_dim;
  parallel_rows(rows, size, [=](int64_t row) {
    rotate(x + row * size, cos + row * half, sin + row * half, heads, head_dim, half,
           out + row * size);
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

// The activation of `x`, times `up` unless that is null.
void activate(Activation kind, const float* x, const float* up, int64_t rows, int64_t width,
              float* out) {
  with_activation(kind, [=](auto f) {
    elementwise(x, up ? up : x, rows, width, out,
                [=](const Vec& a, const Vec& b) INLINE_LAMBDA { return f(a, up ? b : splat(1)); });
  });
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
