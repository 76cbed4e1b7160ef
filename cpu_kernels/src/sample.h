// Draws one token per row: a grammar's mask, temperature, top-k and top-p, with no sort.
//
// A token's gap is how far its logit lies below the row's best. Both filters keep the tokens up
// to some gap, which bisection finds; the draw then inverts the cumulative weights.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

constexpr int kRun = 16 * kLanes;  // rows are padded to whole runs, which the draw skips by

constexpr auto one_each = [](int64_t) INLINE_LAMBDA { return splat(1); };

// The sum of weight(i) over the tokens from `first` to `end` whose gap is at most `limit`.
template <class Weight>
INLINE float mass_within(const float* gaps, int64_t first, int64_t end, float limit,
                         Weight weight) {
  Vec sums[2] = {splat(0), splat(0)};
  for (int64_t i = first; i < end; i += 2 * kLanes) {
    UNROLL for (int j = 0; j < 2; ++j) {
      const int64_t at = i + j * kLanes;
      sums[j] = sums[j] + if_at_most(load(gaps + at), splat(limit), weight(at), splat(0));
    }
  }
  return sum_lanes(sums[0] + sums[1]);
}

// The tokens that may still be drawn, in order, and padded to whole runs with infinite gaps.
struct Candidates {
  float *gaps, *weights;
  int32_t* spare;  // room for `ids`
  int64_t size;
  const int32_t* ids = nullptr;  // null while they are all the tokens

  int64_t id(int64_t i) const { return ids ? ids[i] : i; }

  void keep_within(float limit) {
    constexpr int kChecked = 4 * kLanes;  // tokens that are mostly passed over together
    int64_t kept = 0;
    for (int64_t first = 0; first < size; first += kChecked) {
      if (mass_within(gaps, first, first + kChecked, limit, one_each) == 0) continue;
      for (int64_t i = first; i < first + kChecked; ++i) {
        const float gap = gaps[i];
        gaps[kept] = gap, weights[kept] = weights[i], spare[kept] = static_cast<int32_t>(id(i));
        kept += gap <= limit;
      }
    }
    ids = spare, size = round_up(kept, kRun);
    for (; kept < size; ++kept) gaps[kept] = kInfinity;
  }

  // The least gap, up to `limit`, within which they weigh `target`. It is usually small, and few
  // are left to search. Floats that are not negative are ordered like their bits, so bisecting the
  // bits is exact.
  template <class Weight>
  float least_gap(float limit, float target, Weight weight) {
    for (float bound = 2; bound <= 16 && bound < limit; bound *= 2) {
      if (mass_within(gaps, 0, size, bound, weight) >= target) keep_within(limit = bound);
    }
    uint32_t low = 0, high = read<uint32_t>(&limit);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (mass_within(gaps, 0, size, read<float>(&middle), weight) >= target) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return read<float>(&high);
  }
};

// `gaps` is followed by room for two more arrays of its size.
inline int64_t draw(const Sampling& args, int64_t row, float* gaps, int64_t size) {
  float* weights = gaps + size;
  const Vec temperature = splat(-args.temperature[row]);
  for (int64_t i = 0; i < size; i += kLanes) store(weights + i, exp(load(gaps + i) / temperature));
  const auto weight = [=](int64_t i) INLINE_LAMBDA { return load(weights + i); };

  Candidates tokens{gaps, weights, reinterpret_cast<int32_t*>(weights + size), size};
  float limit = __FLT_MAX__;
  if (args.top_k[row] > 0 && args.top_k[row] < args.vocab) {
    limit = tokens.least_gap(limit, args.top_k[row], one_each);
  }
  if (args.top_p[row] < 1) {
    const float target = args.top_p[row] * mass_within(gaps, 0, tokens.size, limit, weight);
    limit = tokens.least_gap(limit, target, weight);
  }

  // Rounding can leave a little over at the end, so both walks remember their last candidate.
  double left = double{args.uniform[row]} * mass_within(gaps, 0, tokens.size, limit, weight);
  int64_t run = 0;
  double left_in_run = left;
  for (int64_t first = 0; first < tokens.size && left >= 0; first += kRun) {
    const float mass = mass_within(gaps, first, first + kRun, limit, weight);
    if (mass > 0) run = first, left_in_run = left, left -= mass;
  }
  int64_t token = 0;
  for (int64_t i = run; i < run + kRun && left_in_run >= 0; ++i) {
    if (gaps[i] <= limit && weights[i] > 0) token = tokens.id(i), left_in_run -= weights[i];
  }
  return token;
}

// Measures the gaps from the best of the allowed tokens, and makes the others' infinite. False if
// no token is left.
inline bool keep_allowed(const int32_t* allowed, const float* logits, int64_t vocab, float* gaps) {
  int32_t all = -1;
  for (int64_t i = 0; i < (vocab + 31) / 32; ++i) all &= allowed[i];
  if (all == -1) return true;

  Words bits[kParts];
  for (int lane = 0; lane < kLanes; ++lane) bits[lane / kWidth][lane % kWidth] = 1u << lane;
  const auto kept = [&](int64_t i) INLINE_LAMBDA {
    const uint32_t word = static_cast<uint32_t>(allowed[i / 32]) >> i % 32;
    Vec v = load(logits + i, vocab - i, -kInfinity);
    UNROLL for (int j = 0; j < kParts; ++j) {
      v.part[j] = (bits[j] & word) != 0 ? v.part[j] : broadcast(-kInfinity);
    }
    return v;
  };
  Vec tops = splat(-kInfinity);
  for (int64_t i = 0; i < vocab; i += kLanes) tops = max(tops, kept(i));
  const float top = max_lanes(tops) + 0.f;
  for (int64_t i = 0; i < vocab; i += kLanes) store(gaps + i, splat(top) - kept(i));
  return top > -kInfinity;
}

void sample(const Sampling& args) {
  const int64_t vocab = args.vocab, size = round_up(vocab, kRun), words = (vocab + 31) / 32;
  parallel_for(args.rows, [&](int64_t row) {
    const float* logits = args.logits + row * vocab;
    float* gaps = scratch<float>(Scratch::kTask, 3 * size);

    const float top = largest(logits, vocab) + 0.f;  // -0 would give negative gaps
    Vec totals = splat(0);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec gap = splat(top) - load(logits + i, vocab - i, -kInfinity);
      store(gaps + i, gap);
      totals = totals + exp(splat(0) - gap);
    }
    const float total = sum_lanes(totals);

    const bool open = total == total && (!args.allowed || keep_allowed(args.allowed + row * words,
                                                                       logits, vocab, gaps));
    int64_t token = 0;  // a row with NaN in it gets token 0, and NaN as its logprob
    if (open && args.temperature[row] > 0) {
      token = draw(args, row, gaps, size);
    } else if (open) {
      while (gaps[token] > 0) ++token;
    }
    args.tokens[row] = static_cast<int32_t>(token);
    args.logprobs[row] = -(top - logits[token]) - __builtin_logf(total);
  });
}

}  // namespace
}  // namespace jaxllm
