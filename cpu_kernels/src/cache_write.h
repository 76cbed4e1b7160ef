// Writes a step's keys and values into their cache blocks, with RoPE or without.
#pragma once

#include "cache.h"
#include "rowwise.h"
#include "tile.h"

namespace jaxllm {
namespace {

// Writes a token's key or value to its group. `place` says where in the group a feature goes.
template <class T, class Place>
INLINE void write_token(const float* x, int64_t head_dim, int64_t width, int64_t token, T* group,
                        Place place) {
  const auto each_feature = [&](auto write) INLINE_LAMBDA {
    for (int64_t d = 0; d < width; d += kLanes) {
      float wide[kLanes];
      T narrowed[kLanes];
      store(wide, load(x + d, head_dim - d));
      // Left as a loop, and apart from the scattered stores, this is vectorized.
      _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) write(wide[i], narrowed[i]);
      UNROLL for (int i = 0; i < kLanes; ++i) group[place(d, i)] = narrowed[i];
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

// Prefetches the lines that a token's key and value go to. Its key is spread over the whole group.
template <class T>
INLINE void prefetch_token(const CacheView<T>& view, const T* group, int64_t token) {
  for (int64_t d = 0; d < view.width; d += kLanes, group += kPassSize) {
    prefetch_run<kPassSize>(group);
    prefetch_line(group + view.to_values() + panel_index<T, kLanes>(token, 0));
  }
}

inline void reshape_and_cache(const float* keys, const float* values, const int32_t* slots,
                              int64_t rows, const Cache& cache, const Rope* rope) {
  with_cache_type(cache.dtype, [&](auto type) {
    using T = decltype(type);
    const CacheView<T> view(cache);
    const int64_t head_dim = cache.head_dim, size = view.kv_heads * head_dim;
    parallel_rows(rows, 24 * size, [&](int64_t row) {
      const int64_t block = slots[row] / view.block_size, offset = slots[row] % view.block_size;
      const int64_t token = offset % kDepth;
      for (int64_t head = 0; head < view.kv_heads; ++head) {
        prefetch_token(view, view.keys(block, head, offset), token);
      }
      const float* own_keys = keys + row * size;
      if (rope) {
        const int64_t half = rope->half, first = row * rope->heads * head_dim;
        const float *cos = rope->cos + row * half, *sin = rope->sin + row * half;
        float* turned = scratch<float>(Scratch::kTask, size);
        rotate(rope->queries + first, cos, sin, rope->heads, head_dim, half,
               rope->queries_out + first);
        rotate(own_keys, cos, sin, view.kv_heads, head_dim, half, turned);
        own_keys = turned;
      }
      for (int64_t head = 0; head < view.kv_heads; ++head) {
        const int64_t from = head * head_dim;
        T* group = view.keys(block, head, offset);
        write_token(own_keys + from, head_dim, view.width, token, group, [&](int64_t d, int i) {
          return d * kDepth + panel_index<T, kDepth>(i, token);
        });
        if (view.is_latent) continue;
        const float* own_values = values + row * size;
        group += view.to_values();
        write_token(own_values + from, head_dim, view.width, token, group, [&](int64_t d, int i) {
          return d * kDepth + panel_index<T, kLanes>(token, i);
        });
      }
    });
  });
}

}  // namespace
}  // namespace jaxllm
