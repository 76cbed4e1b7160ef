// The recurrent operations for one instruction set, under the rules at the top of kernels.cc.
//
// All are batch invariant. A token goes through the same arithmetic whether it is decoded alone
// or lies in a long chunk, and a state is stored unrounded, so it does not matter where a sequence
// is cut into chunks. A task owns some columns of one sequence's state. It reads them before it
// writes any slot, which is what allows a sequence to write the slot that it reads.
#include "thread_pool.h"
#include "vec.h"

namespace jaxllm {
namespace {

constexpr int kConvStrip = 256;  // channels in one task of the convolution

// Lists the sequences that have tokens in this step, and returns their number.
int64_t find_live(const Sequences& seqs, int32_t*& live) {
  live = scratch<int32_t>(Scratch::kPlan, seqs.count);
  int64_t count = 0;
  for (int32_t seq = 0; seq < seqs.count; ++seq) {
    if (seqs.query_starts[seq + 1] > seqs.query_starts[seq]) live[count++] = seq;
  }
  return count;
}

void convolve_strip(const Convolution& args, int64_t seq, int64_t column) {
  const Sequences& seqs = args.seqs;
  const int64_t channels = args.channels, kept = args.num_taps - 1;
  const int64_t width = lesser<int64_t>(kConvStrip, channels - column);
  const int64_t first = seqs.query_starts[seq], end = seqs.query_starts[seq + 1];
  const auto stored = [&](int64_t slot, int64_t row) {
    return seqs.states + (slot * kept + row) * channels + column;
  };
  float* earlier = scratch<float>(Scratch::kTask, kept * kConvStrip);
  for (int64_t row = 0; row < kept; ++row) {
    float* to = earlier + row * kConvStrip;
    if (seqs.reads[seq]) std::memcpy(to, stored(seqs.reads[seq], row), width * sizeof(float));
    else std::memset(to, 0, width * sizeof(float));
  }
  const auto input = [&](int64_t token) -> const float* {
    if (token < first) return earlier + (token - first + kept) * kConvStrip;
    return args.x + token * channels + column;
  };

  for (int64_t token = first; token < end; ++token) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      Vec sum = args.bias ? load(args.bias + column + i, left) : splat(0);
      for (int64_t tap = 0; tap <= kept; ++tap) {
        const Vec weight = load(args.taps + tap * channels + column + i, left);
        sum = fma(weight, load(input(token - kept + tap) + i, left), sum);
      }
      store(args.out + token * channels + column + i, args.silu ? gated(sum, sum) : sum, left);
    }
    for (int64_t row = 0; seqs.writes[token] && row < kept; ++row) {
      const float* from = input(token + 1 - kept + row);
      std::memcpy(stored(seqs.writes[token], row), from, width * sizeof(float));
    }
  }
}

// The columns of a head's state do not affect one another. A strip of them is wide enough to keep
// the multipliers busy, and with 128 rows it stays in the L1 cache for a whole chunk.
constexpr int kStripVecs = kParts == 1 ? 2 : 1;
constexpr int kStrip = kStripVecs * kLanes;
constexpr int kLongChunk = 8;  // tokens, from which each strip is worth a task of its own

// The scalars of one token in one value head. The L2 norms are applied through them, so that the
// queries and keys can be read where they are.
struct Gates {
  float decay, beta, query_scale, key_scale;
};

float inverse_length(const float* x, int64_t count) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec part = load(x + i, count - i);
    squares = fma(part, part, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
}

float softplus(float x) {
  return greater(x, 0.f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x)));
}

void compute_gates(const DeltaRule& args, int64_t token, Gates* gates) {
  const int64_t group = args.value_heads / args.key_heads, key_dim = args.key_dim;
  const float root = __builtin_sqrtf(key_dim);
  for (int64_t key_head = 0; key_head < args.key_heads; ++key_head) {
    const int64_t row = (token * args.key_heads + key_head) * key_dim;
    const float query_scale = inverse_length(args.queries + row, key_dim) / root;
    const float key_scale = inverse_length(args.keys + row, key_dim);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      const int64_t at = token * args.value_heads + head;
      const float rate = __builtin_expf(args.a_log[head]);
      const float decay = __builtin_expf(-rate * softplus(args.a[at] + args.dt_bias[head]));
      gates[at] = {decay, 1 / (1 + __builtin_expf(-args.b[at])), query_scale, key_scale};
    }
  }
}

// Runs one strip of one head through a sequence's tokens. Only a head's last strip may not be Full.
template <bool Full>
void delta_strip(const DeltaRule& args, const Gates* gates, int64_t seq, int64_t head,
                 int64_t column) {
  const Sequences& seqs = args.seqs;
  const int64_t heads = args.value_heads, key_dim = args.key_dim, value_dim = args.value_dim;
  const int64_t first = seqs.query_starts[seq], end = seqs.query_starts[seq + 1];
  const int64_t width = Full ? kStrip : value_dim - column;
  const int64_t key_stride = args.key_heads * key_dim;
  const int64_t key_offset = head / (heads / args.key_heads) * key_dim;
  const auto stored = [&](int64_t slot) {
    return seqs.states + (slot * heads + head) * key_dim * value_dim + column;
  };
  float* strip = scratch<float>(Scratch::kTask, key_dim * kStrip);

  // `recalled` is the product of a token's key with the state before that token. Each sweep over
  // the strip computes it for the following token, so that a token costs only one sweep.
  Vec recalled[kStripVecs] = {};
  const float* key = args.keys + first * key_stride + key_offset;
  const float* from = seqs.reads[seq] ? stored(seqs.reads[seq]) : nullptr;
  for (int64_t i = 0; i < key_dim; ++i) {
    UNROLL for (int v = 0; v < kStripVecs; ++v) {
      const int at = v * kLanes;
      const Vec state = from ? load(from + i * value_dim + at, width - at) : splat(0);
      store(strip + i * kStrip + at, state);
      recalled[v] = fma(splat(key[i]), state, recalled[v]);
    }
  }

  for (int64_t token = first; token < end; ++token) {
    const Gates own = gates[token * heads + head];
    const int64_t place = (token * heads + head) * value_dim + column;
    const float* query = args.queries + token * key_stride + key_offset;
    const float* next_key = token + 1 < end ? key + key_stride : key;
    if (token + 2 < end) {  // Tokens lie too far apart for the hardware to see these reads coming.
      for (int64_t i = 0; i < key_dim; i += kLanes) {
        __builtin_prefetch(query + key_stride + i);
        __builtin_prefetch(next_key + key_stride + i);
      }
      UNROLL for (int at = 0; at < kStrip; at += kLanes) {
        __builtin_prefetch(args.values + place + heads * value_dim + at);
      }
    }
    Vec update[kStripVecs], read_out[kStripVecs];
    UNROLL for (int v = 0; v < kStripVecs; ++v) {
      const Vec value = load(args.values + place + v * kLanes, width - v * kLanes);
      const Vec error = fma(splat(-own.decay * own.key_scale), recalled[v], value);
      update[v] = error * splat(own.beta * own.key_scale);
      recalled[v] = read_out[v] = splat(0);
    }
    const Vec decay = splat(own.decay);
    for (int64_t i = 0; i < key_dim; ++i) {
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      UNROLL for (int v = 0; v < kStripVecs; ++v) {
        float* row = strip + i * kStrip + v * kLanes;
        const Vec state = fma(k, update[v], decay * load(row));
        store(row, state);
        read_out[v] = fma(q, state, read_out[v]);
        recalled[v] = fma(next, state, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kStripVecs; ++v) {
      const int at = v * kLanes;
      store(args.out + place + at, read_out[v] * splat(own.query_scale), width - at);
    }
    if (seqs.writes[token]) {
      float* to = stored(seqs.writes[token]);
      for (int64_t i = 0; i < key_dim; ++i) {
        std::memcpy(to + i * value_dim, strip + i * kStrip, width * sizeof(float));
      }
    }
    key = next_key;
  }
}

// One token, from one slot to another, with the arithmetic of `delta_strip`. It waits for memory,
// so it goes along whole rows, and meanwhile fetches the next head's state.
void delta_decode(const DeltaRule& args, const Gates* gates, int64_t seq, int64_t head) {
  const Sequences& seqs = args.seqs;
  const int64_t heads = args.value_heads, rows = args.key_dim, width = args.value_dim;
  const int64_t token = seqs.query_starts[seq], place = (token * heads + head) * width;
  const int64_t key_head = token * args.key_heads + head / (heads / args.key_heads);
  const float *key = args.keys + key_head * rows, *query = args.queries + key_head * rows;
  const float* from = seqs.states + (seqs.reads[seq] * heads + head) * rows * width;
  float* to = seqs.states + (seqs.writes[token] * heads + head) * rows * width;
  float *update = scratch<float>(Scratch::kTask, 2 * width), *read_out = update + width;
  std::memset(update, 0, 2 * width * sizeof(float));
  const float* ahead = from + rows * width;

  for (int64_t i = 0; i < rows; ++i) {
    const Vec k = splat(key[i]);
    for (int64_t c = 0; c < width; c += kLanes, ahead += kLanes / 2) {
      __builtin_prefetch(ahead, 0, 2);
      store(update + c, fma(k, load(from + i * width + c), load(update + c)));
    }
  }
  const Gates own = gates[token * heads + head];
  for (int64_t c = 0; c < width; c += kLanes) {
    const Vec value = load(args.values + place + c);
    const Vec error = fma(splat(-own.decay * own.key_scale), load(update + c), value);
    store(update + c, error * splat(own.beta * own.key_scale));
  }
  const Vec decay = splat(own.decay);
  for (int64_t i = 0; i < rows; ++i) {
    const Vec k = splat(key[i]), q = splat(query[i]);
    for (int64_t c = 0; c < width; c += kLanes, ahead += kLanes / 2) {
      __builtin_prefetch(ahead, 0, 2);
      const Vec state = fma(k, load(update + c), decay * load(from + i * width + c));
      store(to + i * width + c, state);
      store(read_out + c, fma(q, state, load(read_out + c)));
    }
  }
  for (int64_t c = 0; c < width; c += kLanes) {
    store(args.out + place + c, load(read_out + c) * splat(own.query_scale));
  }
}

// The selective scan keeps fewer sums in registers than the delta rule, and so takes wider strips.
constexpr int kScanVecs = kParts <= 2 ? 4 / kParts : 1;
constexpr int kScanStrip = kScanVecs * kLanes;

// Runs one strip of one head through a sequence's tokens. Each token is one sweep, from where the
// last one left the state to the slot that wants it, or else to scratch memory.
template <bool Full>
void scan_strip(const Scan& args, int64_t seq, int64_t head, int64_t column) {
  const Sequences& seqs = args.seqs;
  const int64_t heads = args.heads, state_dim = args.state_dim, head_dim = args.head_dim;
  const int64_t width = Full ? kScanStrip : head_dim - column;
  struct Strip {
    float* data;
    int64_t pitch;
  };
  const Strip own{scratch<float>(Scratch::kTask, state_dim * kScanStrip), kScanStrip};
  const auto in_slot = [&](int64_t slot) {
    if (slot == 0) return own;
    return Strip{seqs.states + (slot * heads + head) * state_dim * head_dim + column, head_dim};
  };
  if (seqs.reads[seq] == 0) std::memset(own.data, 0, state_dim * kScanStrip * sizeof(float));

  const float rate = __builtin_expf(args.a_log[head]);
  Strip from = in_slot(seqs.reads[seq]);
  for (int64_t token = seqs.query_starts[seq]; token < seqs.query_starts[seq + 1]; ++token) {
    const int64_t place = (token * heads + head) * head_dim + column;
    const int64_t group = (token * args.groups + head / (heads / args.groups)) * state_dim;
    const float dt = softplus(args.dt[token * heads + head] + args.dt_bias[head]);
    const Vec decay = splat(__builtin_expf(-rate * dt));
    Vec update[kScanVecs], read_out[kScanVecs];
    UNROLL for (int v = 0; v < kScanVecs; ++v) {
      const Vec value = load(args.values + place + v * kLanes, width - v * kLanes);
      update[v] = value * splat(dt), read_out[v] = value * splat(args.skip[head]);
    }
    const Strip to = in_slot(seqs.writes[token]);
    for (int64_t i = 0; i < state_dim; ++i) {
      const Vec k = splat(args.keys[group + i]), q = splat(args.queries[group + i]);
      UNROLL for (int v = 0; v < kScanVecs; ++v) {
        const int at = v * kLanes;
        const Vec old = load(from.data + i * from.pitch + at, width - at);
        const Vec state = fma(k, update[v], decay * old);
        store(to.data + i * to.pitch + at, state, width - at);
        read_out[v] = fma(q, state, read_out[v]);
      }
    }
    UNROLL for (int v = 0; v < kScanVecs; ++v) {
      store(args.out + place + v * kLanes, read_out[v], width - v * kLanes);
    }
    from = to;
  }
}

}  // namespace

namespace JAXLLM_ISA {

void causal_conv(const Convolution& args) {
  int32_t* live;
  const int64_t count = find_live(args.seqs, live), strips = ceil_div(args.channels, kConvStrip);
  if (count == 0) return;
  const int64_t mean_tokens = args.seqs.query_starts[args.seqs.count] / count;
  parallel_rows(count * strips, mean_tokens * args.num_taps * kConvStrip, [&](int64_t task) {
    convolve_strip(args, live[task / strips], task % strips * kConvStrip);
  });
}

void gated_delta_rule(const DeltaRule& args) {
  const int32_t* starts = args.seqs.query_starts;
  const int64_t tokens = starts[args.seqs.count], heads = args.value_heads;
  Gates* gates = scratch<Gates>(Scratch::kShared, tokens * heads);
  parallel_rows(tokens, 2 * args.key_heads * args.key_dim,
                [&](int64_t token) { compute_gates(args, token, gates); });

  int32_t* live;
  const int64_t count = find_live(args.seqs, live), strips = ceil_div(args.value_dim, kStrip);
  parallel_for(count * heads * strips, [&](int64_t task) {
    const int64_t seq = live[task / strips / heads], head = task / strips % heads;
    int64_t first = task % strips, end = first + 1;
    // A short chunk waits for memory, and so one thread reads all of a head's adjacent strips.
    if (starts[seq + 1] - starts[seq] < kLongChunk) end = first == 0 ? strips : first;
    const bool is_decode = starts[seq + 1] - starts[seq] == 1 && args.value_dim % kLanes == 0 &&
                           args.seqs.reads[seq] && args.seqs.writes[starts[seq]];
    if (is_decode && first == 0) return delta_decode(args, gates, seq, head);
    for (int64_t column = first * kStrip; column < end * kStrip; column += kStrip) {
      const bool full = column + kStrip <= args.value_dim;
      (full ? delta_strip<true> : delta_strip<false>)(args, gates, seq, head, column);
    }
  });
}

void selective_scan(const Scan& args) {
  int32_t* live;
  const int64_t count = find_live(args.seqs, live);
  parallel_for(count * args.heads, [&](int64_t task) {
    const int64_t seq = live[task / args.heads], head = task % args.heads;
    for (int64_t column = 0; column < args.head_dim; column += kScanStrip) {
      const bool full = column + kScanStrip <= args.head_dim;
      (full ? scan_strip<true> : scan_strip<false>)(args, seq, head, column);
    }
  });
}

}  // namespace JAXLLM_ISA
}  // namespace jaxllm
