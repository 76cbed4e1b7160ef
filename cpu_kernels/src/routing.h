// Chooses each row's experts from its router's logits, and the share that each gets.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

// Returns the place of the first of the highest values, and replaces that value with -infinity.
// If every value is NaN or -infinity, it returns -1.
inline int take_best(float* values, int64_t count) {
  const float top = largest(values, count);
  for (int i = 0; top > -kInfinity && i < count; ++i) {
    if (values[i] != top) continue;
    values[i] = -kInfinity;
    return i;
  }
  return -1;
}

// Rules out the experts of all but the groups whose two best experts rank highest together.
inline void keep_best_groups(const Routing& args, float* ranks, float* spare) {
  const int64_t size = args.count / args.groups;
  float* merits = spare + size;
  for (int64_t group = 0; group < args.groups; ++group) {
    std::memcpy(spare, ranks + group * size, size * sizeof(float));
    merits[group] = largest(spare, size);
    take_best(spare, size);
    merits[group] += largest(spare, size);
  }
  for (int64_t kept = 0; kept < args.chosen_groups; ++kept) take_best(merits, args.groups);
  for (int64_t expert = 0; expert < args.count; ++expert) {
    if (merits[expert / size] != -kInfinity) ranks[expert] = -kInfinity;
  }
}

inline void route_row(const Routing& args, int64_t row) {
  const int64_t count = args.count, chosen = args.chosen;
  const float* logits = args.logits + row * count;
  float* scores = scratch<float>(Scratch::kTask, 4 * count);
  float* ranks = scores + count;
  const Vec top = splat(largest(logits, count));
  Vec sums = splat(0);
  for (int64_t e = 0; e < count; e += kLanes) {
    const Vec own = load(logits + e, count - e, -kInfinity);
    const Vec score = args.sigmoid ? gated(splat(1), own) : exp(own - top);
    sums = sums + score;
    store(scores + e, score, count - e);
    const Vec bias = args.bias ? load(args.bias + e, count - e) : splat(0);
    store(ranks + e, (args.sigmoid ? score : own) + bias, count - e);
  }
  if (args.chosen_groups < args.groups) keep_best_groups(args, ranks, ranks + count);

  int32_t* experts = args.experts + row * chosen;
  float* shares = args.shares + row * chosen;
  const float all = sum_lanes(sums);
  float kept = 0;
  for (int64_t k = 0; k < chosen; ++k) {
    experts[k] = all == all ? take_best(ranks, count) : -1;
    if (experts[k] < 0) {  // NaNs have no order
      for (int e = 0; e < chosen; ++e) experts[e] = e, shares[e] = __builtin_nanf("");
      return;
    }
    kept += shares[k] = scores[experts[k]];
  }
  const float total = args.rescale ? kept + args.epsilon : args.sigmoid ? 1 : all;
  for (int64_t k = 0; k < chosen; ++k) shares[k] = shares[k] / total * args.scale;
}

void route(const Routing& args) {
  parallel_rows(args.rows, args.count * args.chosen, [&](int64_t row) { route_row(args, row); });
}

}  // namespace
}  // namespace jaxllm
