// The layout inside a cache block.
//
// Tokens are stored in groups of kDepth, as panels that attention multiplies with in place.
// A group's keys are one panel whose columns are tokens. Its values are head_dim / kLanes
// panels whose rows are tokens. In an int8 cache, each of the two is followed by its tokens'
// float32 scales.
#pragma once

#include "panel.h"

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

}  // namespace
}  // namespace jaxllm
