// Measures the chosen instruction set's own products against the plain vector kernels.
//
// Both read the same bytes, so the inputs need no packing. The sizes take each kernel down its path
// for few rows and its path for many.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"

namespace jaxllm {
namespace {

constexpr int64_t kWidth = 2 * kGroup, kFewRows = 3, kManyRows = 37;
using Floats = std::vector<float>;

Floats random_floats(int64_t count) {
  std::minstd_rand random(count);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

std::vector<uint16_t> random_bfloat16(int64_t count) {
  std::vector<uint16_t> halves;
  for (float value : random_floats(count)) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    halves.push_back(bits >> 16);
  }
  return halves;
}

// The largest difference, as a share of the largest expected value. NaN counts as infinite.
float relative_error(const Floats& result, const Floats& expected) {
  float error = 0, size = 0;
  for (size_t i = 0; i < result.size(); ++i) {
    const float difference = std::abs(result[i] - expected[i]);
    error = std::isnan(difference) ? INFINITY : std::max(error, difference);
    size = std::max(size, std::abs(expected[i]));
  }
  return error / size;
}

float linear_error(const Weight& weight, Linear reference) {
  float error = 0;
  for (int64_t rows : {kFewRows, kManyRows}) {
    const Floats x = random_floats(rows * kWidth);
    Floats result(rows * kWidth), expected(rows * kWidth);
    const Projection own{weight, nullptr, result.data()}, plain{weight, nullptr, expected.data()};
    project({x.data(), rows}, &own, 1);
    reference({x.data(), rows}, &plain, 1);
    error = std::max(error, relative_error(result, expected));
  }
  return error;
}

float bfloat16_error() {
  const auto panels = random_bfloat16(kWidth * kWidth);
  constexpr int64_t kBytes = 2 * kWidth * kWidth;
  return linear_error({panels.data(), Dtype::kBfloat16, kWidth, kWidth, nullptr, kBytes},
                      kernels().linear);
}

float quantized_error() {
  constexpr int64_t kSlabBytes = kLanes * (2 + kGroup);  // Q8_0's
  constexpr int64_t kBytes = kWidth / kLanes * kWidth / kGroup * kSlabBytes;
  std::vector<int8_t> slabs;
  // As the upper half of a float16, each of these bytes gives a scale of a moderate size.
  for (float value : random_floats(kBytes)) slabs.push_back(static_cast<int8_t>(56 + 8 * value));
  const Layout layout{0, kGroup, 2 * kLanes, kSlabBytes, ScaleType::kFloat16, false, 128, 1, {}};
  return linear_error({slabs.data(), Dtype::kInt8, kWidth, kWidth, &layout, kBytes},
                      quantized_kernels().linear);
}

// Two sequences with one head, whose tokens are each in one large block.
float attention_error() {
  constexpr int32_t kTokens = 320, kRows = kFewRows + kManyRows;
  const int32_t starts[] = {0, kFewRows, kRows}, lengths[] = {kTokens - 5, 70}, tables[] = {0, 1};
  auto blocks = random_bfloat16(2 * 2 * kTokens * kWidth);
  const Floats queries = random_floats(kRows * kWidth);
  Floats result(kRows * kWidth), expected(kRows * kWidth);
  Attention args{};
  args.queries = queries.data();
  args.cache = {blocks.data(), Dtype::kBfloat16, 1, kTokens, kWidth};
  args.query_starts = starts, args.context_lens = lengths, args.block_tables = tables;
  args.seqs = 2, args.table_width = args.heads = 1;
  args.scale = 0.5f, args.window = kTokens, args.value_dim = kWidth;
  args.out = result.data();
  attend(args);
  args.out = expected.data();
  kernels().paged_attention(args);
  return relative_error(result, expected);
}

}  // namespace

// Writes the errors of the bfloat16 linear layer, the quantized one, and attention.
JAXLLM_EXPORT void jaxllm_self_check(float* errors) {
  errors[0] = bfloat16_error(), errors[1] = quantized_error(), errors[2] = attention_error();
}

}  // namespace jaxllm
