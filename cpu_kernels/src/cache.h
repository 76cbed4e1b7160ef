// The layout inside a cache block, and the kernel that writes keys and values into it.
//
// Tokens are stored in groups of kDepth, as panels that attention multiplies with in place.
// A group's keys are one panel whose columns are tokens. Its values are head_dim / kLanes
// panels whose rows are tokens. In an int8 cache, each of the two is followed by its tokens'
// float32 scales.
#pragma once

#include "panel.h"
#include "thread_pool.h"

namespace jaxllm {
namespace {

template <class T>
constexpr bool kScaled = std::is_same_v<T, ScaledByte>;

template <class T>
struct CacheView {
  T* data;
  int64_t kv_heads, block_size;
  int64_t width;  // head_dim, padded

  explicit CacheView(const Cache& cache)
      : data(static_cast<T*>(cache.data)),
        kv_heads(cache.kv_heads),
        block_size(cache.block_size),
        width(round_up(cache.head_dim, kLanes)) {}

  // The keys of the group that holds token `offset` of a block.
  T* keys(int64_t block, int64_t head, int64_t offset) const {
    return data + ((block * kv_heads + head) * 2 * block_size + offset / kDepth * kDepth) * pitch();
  }

  // From a group's keys to its values.
  int64_t to_values() const { return block_size * pitch(); }

  // What one token's key, or its value, takes.
  int64_t pitch() const { return width + (kScaled<T> ? sizeof(float) : 0); }
};

// Writes a token's key or value to its group. `place` says where in the group a feature goes.
template <class T, class Place>
INLINE void write_token(const float* x, int64_t head_dim, int64_t width, int64_t token, T* group,
                        Place place) {
  const auto each_feature = [&](auto write) INLINE_LAMBDA {
    for (int64_t d = 0; d < width; d += kLanes) {
      UNROLL for (int i = 0; i < kLanes; ++i) {
        write(d + i < head_dim ? x[d + i] : 0, group[place(d, i)]);
      }
    }
  };
  if constexpr (kScaled<T>) {
    // The code 127 stands for the largest magnitude, rounded up to a bfloat16 as the other backends
    // keep it. As an integer, NaN is the largest.
    uint32_t bits = 0;
    for (int64_t d = 0; d < head_dim; ++d) bits = greater(bits, read<uint32_t>(x + d) & 0x7fffffff);
    bits = (bits + 0xffff) & 0xffff0000;
    const bool finite = bits < 0x7f800000, normal = finite && bits >= 0x800000;
    const float size = read<float>(&bits), scale = finite ? size / 127 : __builtin_nanf("");
    std::memcpy(group + kDepth * width + token * sizeof scale, &scale, sizeof scale);
    each_feature([&](float value, T& to) INLINE_LAMBDA {
      // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the lowest bits.
      const float biased = (normal ? value / size * 127 : 0) + 0x1.8p23f;
      to.code = static_cast<int8_t>(read<uint32_t>(&biased));
    });
  } else {
    each_feature([](float value, T& to) INLINE_LAMBDA { narrow(value, to); });
  }
}

inline void reshape_and_cache(const float* keys, const float* values, const int32_t* slots,
                              int64_t rows, const Cache& cache) {
  with_cache_type(cache.dtype, [&](auto type) {
    using T = decltype(type);
    const CacheView<T> view(cache);
    const int64_t head_dim = cache.head_dim;
    parallel_rows(rows, 8 * view.kv_heads * head_dim, [&](int64_t row) {
      const int64_t block = slots[row] / view.block_size, offset = slots[row] % view.block_size;
      const int64_t token = offset % kDepth;
      for (int64_t head = 0; head < view.kv_heads; ++head) {
        const int64_t from = (row * view.kv_heads + head) * head_dim;
        T* group = view.keys(block, head, offset);
        write_token(keys + from, head_dim, view.width, token, group, [&](int64_t d, int i) {
          return d * kDepth + panel_index<T, kDepth>(i, token);
        });
        group += view.to_values();
        write_token(values + from, head_dim, view.width, token, group, [&](int64_t d, int i) {
          return d * kDepth + panel_index<T, kLanes>(token, i);
        });
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
