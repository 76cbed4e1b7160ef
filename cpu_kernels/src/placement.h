#pragma once

#include <cstddef>

#include "kernels.h"

namespace jaxllm {

// Asks for untouched memory to be backed by huge pages, interleaved over the threads' NUMA nodes.
JAXLLM_EXPORT void jaxllm_place(void* memory, size_t bytes);

}  // namespace jaxllm
