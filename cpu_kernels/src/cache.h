// The layout inside a cache block.
//
// Tokens are stored in groups of kDepth, as panels that attention multiplies with in place.
// A group's keys are one panel whose columns are tokens. Its values are head_dim / kLanes
// panels whose rows are tokens. In an int8 cache, each of the two is followed by its tokens'
// float32 scales. A latent cache has only the keys.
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
  bool is_latent;

  explicit CacheView(const Cache& cache)
      : data(static_cast<T*>(cache.data)),
        kv_heads(cache.kv_heads),
        block_size(cache.block_size),
        width(round_up(cache.head_dim, kLanes)),
        is_latent(cache.is_latent) {}

  // The keys of the group that holds token `offset` of a block.
  T* keys(int64_t block, int64_t head, int64_t offset) const {
    const int64_t tokens = is_latent ? block_size : 2 * block_size;
    return data + ((block * kv_heads + head) * tokens + offset / kDepth * kDepth) * pitch();
  }

  // From a group's keys to its values.
  int64_t to_values() const { return is_latent ? 0 : block_size * pitch(); }

  // What one token's key, or its value, takes.
  int64_t pitch() const { return width + (kScaled<T> ? sizeof(float) : 0); }
};

// Rewrites the first `width` features of a group's keys in the layout of its values.
template <class T>
INLINE void keys_as_values(const T* __restrict keys, int64_t width, T* __restrict values) {
  for (int64_t d = 0; d < width; d += kLanes, keys += kLanes * kDepth, values += kLanes * kDepth) {
    if constexpr (std::is_same_v<T, Bfloat16>) {
      // Two features of two tokens fill 64 bits in both layouts, with the middle ones swapped.
      UNROLL for (int token = 0; token < kDepth; token += 2) {
        UNROLL for (int i = 0; i < kLanes; i += 2) {
          uint64_t four = read<uint64_t>(keys + panel_index<T, kDepth>(i, token));
          const uint64_t differences = (four ^ four >> 16) & 0xffff0000;
          four ^= differences | differences << 16;
          std::memcpy(values + panel_index<T, kLanes>(token, i), &four, sizeof four);
        }
      }
    } else {
      for (int token = 0; token < kDepth; ++token) {
        UNROLL for (int i = 0; i < kLanes; ++i) {
          values[panel_index<T, kLanes>(token, i)] = keys[panel_index<T, kDepth>(i, token)];
        }
      }
    }
  }
}

}  // namespace
}  // namespace jaxllm
