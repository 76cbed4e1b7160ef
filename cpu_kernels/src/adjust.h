// Changes each row's logits before a draw. A penalty costs only as much as the tokens that it sees.
#pragma once

#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

inline void penalize(const Adjustments& args, int64_t row, float* logits) {
  const int32_t* history = args.history + args.owners[row] * args.history_width;
  const auto each_seen = [&](auto f) INLINE_LAMBDA {
    for (int64_t at = args.first[row]; at < args.end[row]; ++at) f(history[at], at);
  };
  // Only the entries of the tokens seen mean anything. -1 marks those that are done.
  int32_t* counts = scratch<int32_t>(Scratch::kTask, args.vocab);
  each_seen([&](int32_t token, int64_t) { counts[token] = 0; });
  each_seen([&](int32_t token, int64_t at) { counts[token] += at >= args.num_prompt_tokens[row]; });
  each_seen([&](int32_t token, int64_t) {
    if (counts[token] < 0) return;
    const float logit = logits[token], divisor = args.repetition[row], count = counts[token];
    logits[token] = (logit > 0 ? logit / divisor : logit * divisor) -
                    args.presence[row] * (count > 0) - args.frequency[row] * count;
    counts[token] = -1;
  });
}

inline void drop_unlikely(float* logits, int64_t vocab, float most_gap) {
  const float top = largest(logits, vocab);
  for (int64_t i = 0; i < vocab; ++i) {
    logits[i] = top - logits[i] > most_gap ? -kInfinity : logits[i];
  }
}

void adjust(const Adjustments& args) {
  const int64_t vocab = args.vocab, words = (vocab + 31) / 32;
  parallel_for(args.rows, [&](int64_t row) {
    float* logits = args.out + row * vocab;
    std::memcpy(logits, args.logits + row * vocab, vocab * sizeof(float));
    for (int64_t word = 0; word < words; ++word) {
      const uint32_t bits = args.allowed[row * words + word];
      for (int64_t i = 0; ~bits && i < lesser<int64_t>(32, vocab - 32 * word); ++i) {
        logits[32 * word + i] = bits >> i & 1 ? logits[32 * word + i] : -kInfinity;
      }
    }
    const int64_t edits = args.owners[row] * args.edits_width;
    for (int64_t i = edits; i < edits + args.num_edits[row]; ++i) {
      logits[args.edited[i]] += args.amounts[i];
    }
    penalize(args, row, logits);
    if (args.most_gap[row] < kInfinity) drop_unlikely(logits, vocab, args.most_gap[row]);
  });
}

}  // namespace
}  // namespace jaxllm
