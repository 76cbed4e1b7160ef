// How a linear layer is cut into tasks, whatever the type of its weights.
#pragma once

#include "activation.h"
#include "norm.h"
#include "tile.h"

namespace jaxllm {
namespace {

// A row block's activations stay in the L2 cache while the weights stream past them.
constexpr int64_t kRowBlockBytes = 384 << 10;
constexpr int64_t kLeastBlockRows = 48;

// A task's share of a weight: `count` panels from `first` on, spaced evenly through the matrix.
// A thread that takes consecutive strips therefore reads `count` unbroken runs of memory.
struct Strip {
  int64_t first, spacing;
  int count;
};

// A tile prefetches `ahead` elements beyond those it reads, less `lag` with every pass.
struct Prefetch {
  int64_t ahead, lag;

  // For tile `t` of the `count` that share the fetching of the next strip, which hides it behind
  // their arithmetic. `panel` and `pass` are sizes, in elements.
  static Prefetch share(int t, int count, int64_t panel, int64_t pass) {
    return {panel + panel * t / count, pass - pass / count};
  }
};

// Prefetches a run of memory in `calls` equal shares.
class Prefetcher {
 public:
  Prefetcher(const void* from, int64_t bytes, int64_t calls)
      : at_(static_cast<const char*>(from)),
        end_(at_ + bytes),
        lines_(ceil_div(bytes, calls * kCacheLine)) {}

  INLINE void advance() {
    for (int64_t i = 0; i < lines_ && at_ < end_; ++i, at_ += kCacheLine) prefetch_line(at_);
  }

 private:
  const char *at_, *end_;
  int64_t lines_;
};

// Whether the projections are a gate and what it gates. A task then does its share of both, in
// order, so that the gate is still in the cache.
inline bool is_gated_pair(const Projection* projections, int count) {
  return count == 2 && projections[1].epilogue == Epilogue::kGate;
}

// Calls f(projection, strip, first tile, number of tiles) for each strip and each row block.
// `columns` is the width of the first tile, which has the fewest rows and so is the widest. If
// threads would be left idle, strips are `narrowest` wide, and the rows are cut into more blocks.
template <int TileRows, class F>
INLINE void for_each_strip(const Projection* projections, int count, Split tiles, int columns,
                           int narrowest, int64_t row_bytes, F f) {
  const int together = is_gated_pair(projections, count) ? 2 : 1;
  const int64_t block_rows = greater(kLeastBlockRows, kRowBlockBytes / row_bytes);
  Split blocks = Split::at_most(tiles.parts, block_rows / TileRows);
  // Wide strips reuse a tile's activations. Without row blocks to share out, narrow ones balance
  // the threads better.
  int width = blocks.parts > 1 ? kStreams : columns;
  const auto num_strips = [&](const Projection& projection) {
    return ceil_div(projection.weight.out_features, kLanes * width);
  };
  const auto all_strips = [&] {
    int64_t strips = 0;
    for (int p = 0; p < count; p += together) strips += num_strips(projections[p]);
    return strips;
  };
  const int64_t wanted = kTasksPerThread * num_threads();
  if (blocks.parts * all_strips() < wanted) width = narrowest;
  const int64_t strips = all_strips();
  blocks.parts = lesser(greater(blocks.parts, wanted / greater<int64_t>(strips, 1)), tiles.parts);

  parallel_for(blocks.parts * strips, [&](int64_t task) {
    const int64_t block = task / strips;
    int64_t strip = task % strips;
    const Projection* projection = projections;
    while (strip >= num_strips(*projection)) strip -= num_strips(*projection++);
    const Strip own{strip, num_strips(*projection), width};
    for (int i = 0; i < together; ++i) {
      f(projection[i], own, blocks.start(block), blocks.length(block));
    }
  });
}

// Gives `rows` of a panel's sums, which are `stride` apart, their bias and their epilogue, and
// writes them to the output from `row` and `column` on.
NOINLINE inline void write_sums(const float* sums, int64_t stride, int64_t rows,
                                const Projection& projection, int64_t row, int64_t column) {
  const int64_t width = projection.weight.out_features, left = width - column;
  if (left <= 0) return;
  const bool biased = projection.bias;
  const Vec bias = biased ? load(projection.bias + column, left) : splat(0);
  float* const first = projection.out + row * width + column;
  const auto write = [&](auto combine) INLINE_LAMBDA {
    for (int64_t r = 0; r < rows; ++r) {
      const Vec sum = load(sums + r * stride);
      store(first + r * width, combine(first + r * width, biased ? sum + bias : sum), left);
    }
  };
  switch (projection.epilogue) {
    case Epilogue::kReplace: return write([](float*, const Vec& y) INLINE_LAMBDA { return y; });
    case Epilogue::kActivate:
      return with_activation(projection.activation, [&](auto f) INLINE_LAMBDA {
        write([=](float*, const Vec& y) INLINE_LAMBDA { return f(y, splat(1)); });
      });
    case Epilogue::kAdd:
      return write([=](float* old, const Vec& y) INLINE_LAMBDA { return load(old, left) + y; });
    case Epilogue::kGate:
      return with_activation(projection.activation, [&](auto f) INLINE_LAMBDA {
        write([=](float* old, const Vec& y) INLINE_LAMBDA { return f(load(old, left), y); });
      });
  }
}

}  // namespace
}  // namespace jaxllm
