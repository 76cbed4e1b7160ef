// The activation functions.
#pragma once

#include "vec.h"

namespace jaxllm {
namespace {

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

// gpt-oss's gate: both sides are clamped, and the gated side is offset by one.
INLINE Vec clamped_swiglu(const Vec& gate, const Vec& up) {
  const Vec limit = splat(7), lowest = splat(-7);
  const auto capped = [&](const Vec& x) INLINE_LAMBDA { return if_at_most(limit, x, limit, x); };
  const Vec own = capped(gate);
  return gated(own, own * splat(1.702f)) * (max(lowest, capped(up)) + splat(1));
}

// Calls `f` with the function of (x, up) that `kind` names. Most are an activation of x, times up.
template <class F>
INLINE void with_activation(Activation kind, F f) {
  const auto times_up = [&](auto activation) INLINE_LAMBDA {
    f([=](const Vec& x, const Vec& up) INLINE_LAMBDA { return activation(x) * up; });
  };
  switch (kind) {
    case Activation::kSilu: return times_up([](const Vec& a) INLINE_LAMBDA { return gated(a, a); });
    case Activation::kGelu: return times_up([](const Vec& a) INLINE_LAMBDA { return gelu(a); });
    case Activation::kGeluTanh:
      return times_up([](const Vec& a) INLINE_LAMBDA {
        return gated(a, a * fma(a * a, splat(0.0713548163f), splat(1.59576912f)));
      });
    case Activation::kRelu:
      return times_up([](const Vec& a) INLINE_LAMBDA { return max(splat(0), a); });
    case Activation::kSigmoid:
      return times_up([](const Vec& a) INLINE_LAMBDA { return gated(splat(1), a); });
    case Activation::kRelu2:
      return times_up([](const Vec& a) INLINE_LAMBDA { return max(splat(0), a) * a; });
    case Activation::kClampedSwiglu:
      return f([](const Vec& x, const Vec& up) INLINE_LAMBDA { return clamped_swiglu(x, up); });
  }
}

}  // namespace
}  // namespace jaxllm
