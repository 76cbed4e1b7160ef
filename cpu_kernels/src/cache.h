// The layout inside a cache block, and the kernel that writes keys and values into it.
//
// Tokens are stored in groups of kDepth, as panels that attention multiplies with in place.
// A group's keys are one panel whose columns are tokens. Its values are head_dim / kLanes
// panels whose rows are tokens.
#pragma once

#include "panel.h"
#include "thread_pool.h"

namespace jaxllm {
namespace {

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
    return data + ((block * kv_heads + head) * 2 * block_size + offset / kDepth * kDepth) * width;
  }

  // From a group's keys to its values.
  int64_t to_values() const { return block_size * width; }
};

void reshape_and_cache(const float* keys, const float* values, const int32_t* slots, int64_t rows,
                       const Cache& cache) {
  with_cache_type(cache.dtype, [&](auto type) {
    using T = decltype(type);
    const CacheView<T> view(cache);
    const int64_t head_dim = cache.head_dim;
    parallel_rows(rows, 8 * view.kv_heads * head_dim, [&](int64_t row) {
      const int64_t block = slots[row] / view.block_size, offset = slots[row] % view.block_size;
      const int64_t token = offset % kDepth;
      for (int64_t head = 0; head < view.kv_heads; ++head) {
        const int64_t from = (row * view.kv_heads + head) * head_dim;
        T* key_panel = view.keys(block, head, offset);
        T* value_panel = key_panel + view.to_values();
        for (int64_t d = 0; d < view.width; d += kLanes, value_panel += kDepth * kLanes) {
          UNROLL for (int i = 0; i < kLanes; ++i) {
            const bool real = d + i < head_dim;
            narrow(real ? keys[from + d + i] : 0, key_panel[panel_index<T, kDepth>(d + i, token)]);
            narrow(real ? values[from + d + i] : 0, value_panel[panel_index<T, kLanes>(token, i)]);
          }
        }
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
