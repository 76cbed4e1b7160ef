// Linear layers over stacks of matrices: a mixture of experts, and a matrix for each head.
#pragma once

#include "rowwise.h"

namespace jaxllm {
namespace {

Weight matrix_of(Weight stack, int64_t index) {
  stack.panels = static_cast<const char*>(stack.panels) + index * stack.bytes;
  return stack;
}

// Calls f(i) for each of `count` matrices, none of which has more than `largest_share` of the work.
// Where they divide evenly enough, each thread takes whole ones, and so waits for no other thread.
// Otherwise the threads share each matrix.
template <class F>
void for_each_matrix(int64_t count, double largest_share, const F& f) {
  if (largest_share * kTasksPerThread * num_threads() <= 1) return parallel_for(count, f);
  for (int64_t i = 0; i < count; ++i) f(i);
}

// Runs one expert on `rows` rows of x, which it replaces with its results.
void run_expert(const Experts& args, int32_t expert, float* x, int64_t rows) {
  const int64_t width = args.up.weight.in_features, inner = args.up.weight.out_features;
  float* biases = scratch<float>(Scratch::kMatrix, (rows + 1) * (2 * inner + width));
  float *mixed = biases + 2 * inner + width, *reordered = mixed + rows * inner;
  const auto projection = [&](const Stack& stack, float* bias, float* out) {
    if (stack.biases.panels) look_up(&expert, 1, stack.biases, bias);
    return Projection{matrix_of(stack.weight, expert), stack.biases.panels ? bias : nullptr, out};
  };
  const auto input = [&](const Stack& stack, const float* from) {
    if (!stack.orders) return Input{from, rows};
    const int64_t count = stack.weight.in_features;
    const int32_t* order = stack.orders + expert * count;
    for (int64_t at = 0; at < rows * count; at += count) {
      for (int64_t k = 0; k < count; ++k) {
        reordered[at + k] = from[at + lesser<uint32_t>(order[k], count - 1)];
      }
    }
    return Input{reordered, rows};
  };
  Projection up = projection(args.up, biases, mixed);
  if (args.gate.weight.panels) {
    up.epilogue = Epilogue::kGate, up.activation = args.activation;
    const Projection both[] = {projection(args.gate, biases + inner, mixed), up};
    const bool share_input = !args.gate.orders && !args.up.orders;
    project(input(args.gate, x), both, share_input ? 2 : 1);
    if (!share_input) project(input(args.up, x), &up, 1);
  } else {
    project(input(args.up, x), &up, 1);
    activate(args.activation, mixed, nullptr, rows, inner, mixed);
  }
  const Projection down = projection(args.down, biases + 2 * inner, x);
  project(input(args.down, mixed), &down, 1);
}

// Only the chosen experts' weights are read, each once for all of its rows.
void experts(const Experts& args) {
  const int64_t width = args.up.weight.in_features, pairs = args.rows * args.chosen;
  const int64_t count = args.count;
  const auto is_here = [&](int64_t pair) {
    return args.experts[pair] >= 0 && args.experts[pair] < count;
  };

  // A counting sort gives each pair of a row and an expert its place among the results.
  int32_t* starts = scratch<int32_t>(Scratch::kPlan, 3 * count + 2 * pairs);
  int32_t *ends = starts + count, *active = ends + count;
  int32_t *places = active + count, *sources = places + pairs;
  std::memset(ends, 0, count * sizeof(int32_t));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (is_here(pair)) ++ends[args.experts[pair]];
  }
  int32_t total = 0, most = 0, num_active = 0;
  for (int32_t expert = 0; expert < count; ++expert) {
    const int32_t rows = ends[expert];
    if (rows > 0) active[num_active++] = expert;
    starts[expert] = ends[expert] = total;
    total += rows, most = greater(most, rows);
  }
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (is_here(pair)) sources[places[pair] = ends[args.experts[pair]]++] = pair / args.chosen;
  }

  float* results = scratch<float>(Scratch::kExperts, total * width);
  for_each_matrix(num_active, most / greater<double>(total, 1), [&](int64_t i) {
    const int32_t expert = active[i], first = starts[expert], end = ends[expert];
    for (int64_t place = first; place < end; ++place) {
      std::memcpy(results + place * width, args.x + sources[place] * width, width * sizeof(float));
    }
    run_expert(args, expert, results + first * width, end - first);
  });

  parallel_rows(args.rows, width * args.chosen, [&](int64_t row) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = splat(0);
      for (int64_t pair = row * args.chosen; pair < (row + 1) * args.chosen; ++pair) {
        if (!is_here(pair)) continue;
        const Vec result = load(results + places[pair] * width + i, width - i);
        sum = fma(result, splat(args.shares[pair]), sum);
      }
      store(args.out + row * width + i, sum, width - i);
    }
  });
}

void head_linear(const HeadLinear& args) {
  const int64_t rows = args.rows, heads = args.heads;
  const int64_t inputs = args.weight.in_features, outputs = args.weight.out_features;
  for_each_matrix(heads, 1.0 / heads, [&](int64_t head) {
    float* x = scratch<float>(Scratch::kMatrix, rows * (inputs + outputs));
    float* y = x + rows * inputs;
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(x + row * inputs, args.x + (row * heads + head) * inputs, inputs * sizeof(float));
    }
    const Projection own{matrix_of(args.weight, head), nullptr, y};
    project({x, rows}, &own, 1);
    for (int64_t row = 0; row < rows; ++row) {
      float* to = args.out + (row * heads + head) * outputs;
      std::memcpy(to, y + row * outputs, outputs * sizeof(float));
    }
  });
}

}  // namespace
}  // namespace jaxllm
