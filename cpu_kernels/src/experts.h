// A mixture of experts: each row goes through the few gated MLPs that its router likes best.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

struct Choice {
  int32_t expert, place;  // the place is a row of the results, which lie expert by expert
  float weight;
};

// A row's best experts, with ties in the order of ids, and their probabilities.
void route(const Experts& args, const float* logits, Choice* choices) {
  const auto beats = [=](int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  for (int k = 0; k < args.chosen; ++k) {
    int best = -1;
    for (int e = 0; e < args.count; ++e) {
      if ((k == 0 || beats(choices[k - 1].expert, e)) && (best < 0 || beats(e, best))) best = e;
    }
    if (best < 0) {  // NaNs have no order. An expert has room for each row only once.
      for (int e = 0; e < args.chosen; ++e) choices[e] = {e, 0, __builtin_nanf("")};
      return;
    }
    choices[k] = {best, 0, 0};
  }
  const Vec top = splat(logits[choices[0].expert]);
  Vec all = splat(0);
  for (int64_t e = 0; e < args.count; e += kLanes) {
    all = all + exp(load(logits + e, args.count - e, -kInfinity) - top);
  }
  float kept = 0;
  for (int k = 0; k < args.chosen; ++k) {
    kept += choices[k].weight = exp(splat(logits[choices[k].expert]) - top).part[0][0];
  }
  for (int k = 0; k < args.chosen; ++k) choices[k].weight /= args.rescale ? kept : sum_lanes(all);
}

Weight expert_of(Weight stack, int64_t expert) {
  stack.panels = static_cast<const char*>(stack.panels) + expert * stack.bytes;
  return stack;
}

// Only the chosen experts' weights are read, each once for all of its rows.
void experts(const Experts& args) {
  const int64_t rows = args.rows, width = args.gate.in_features, inner = args.gate.out_features;
  const int64_t pairs = rows * args.chosen;
  Choice* choices = scratch<Choice>(Scratch::kPlan, pairs);
  float* results = scratch<float>(Scratch::kExperts, pairs * width + rows * inner);
  float* mixed = results + pairs * width;
  parallel_rows(rows, args.count * args.chosen, [&](int64_t row) {
    route(args, args.logits + row * args.count, choices + row * args.chosen);
  });

  int32_t done = 0;
  for (int64_t expert = 0; expert < args.count; ++expert) {
    float* own = results + done * width;  // its inputs, and then its outputs
    int64_t count = 0;
    for (int64_t pair = 0; pair < pairs && count < rows; ++pair) {
      if (choices[pair].expert != expert) continue;
      std::memcpy(own + count * width, args.x + pair / args.chosen * width, width * sizeof(float));
      choices[pair].place = done + count++;
    }
    if (count == 0) continue;
    const Projection both[] = {
        {expert_of(args.gate, expert), nullptr, mixed},
        {expert_of(args.up, expert), nullptr, mixed, Epilogue::kGate, args.activation}};
    project({own, count}, both, 2);
    const Projection down{expert_of(args.down, expert), nullptr, own};
    project({mixed, count}, &down, 1);
    done += count;
  }

  parallel_rows(rows, width * args.chosen, [&](int64_t row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = splat(0);
      for (int k = 0; k < args.chosen; ++k) {
        const Choice& choice = choices[row * args.chosen + k];
        sum = fma(load(results + choice.place * width + i, width - i), splat(choice.weight), sum);
      }
      store(args.out + row * width + i, sum, width - i);
    }
  });
}

}  // namespace
}  // namespace jaxllm
