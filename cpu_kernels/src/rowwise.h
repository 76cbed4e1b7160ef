// The small kernels between the matrix products, each working on one row at a time.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

void rms_norm(const float* x, const float* gain, int64_t rows, int64_t width, float eps,
              float* out) {
  parallel_rows(rows, width, [=](int64_t row) {
    const float* from = x + row * width;
    Vec squares = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec v = load(from + i, width - i);
      squares = fma(v, v, squares);
    }
    const Vec scale = splat(1 / __builtin_sqrtf(sum_lanes(squares) / width + eps));
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      store(out + row * width + i, load(from + i, left) * scale * load(gain + i, left), left);
    }
  });
}

// Rotary embedding: feature i of each head turns with feature i + head_dim / 2.
void rotate(const float* x, const float* cos, const float* sin, int64_t rows, int64_t heads,
            int64_t head_dim, float* out) {
  const int64_t half = head_dim / 2;
  parallel_rows(rows, heads * head_dim, [=](int64_t row) {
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

void swiglu(const float* gate, const float* up, int64_t rows, int64_t width, float* out) {
  elementwise(gate, up, rows, width, out, [](const Vec& g, const Vec& u) INLINE_LAMBDA {
    const Vec zero = splat(0), one = splat(1);
    const Vec decay = exp(if_at_most(g, zero, g, zero - g));  // e^-|g| cannot overflow
    return g * if_at_most(g, zero, decay, one) / (one + decay) * u;
  });
}

void add(const float* x, const float* y, int64_t rows, int64_t width, float* out) {
  elementwise(x, y, rows, width, out, [](const Vec& a, const Vec& b) { return a + b; });
}

}  // namespace
}  // namespace jaxllm
