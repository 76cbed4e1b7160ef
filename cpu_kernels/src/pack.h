#pragma once

#include "kernels.h"

namespace jaxllm {

// A word is what stays together: a float16, a float32 or a pair of bfloat16. It leaves the padding
// as it is, so `to` must start as zeros if it has any.
JAXLLM_EXPORT void jaxllm_pack(const char* from, int64_t rows, int64_t row_bytes,
                               int64_t word_bytes, int64_t panel_bytes, char* to);

}  // namespace jaxllm
