// The tiles that need the most registers, for test_machine_code.py. Compiling all the kernels
// would take many times as long.
#include "linear.h"
#include "quantized.h"
#include "vector_attention.h"

namespace jaxllm {

#ifndef JAXLLM_NEON_DOTPROD
void* floats[] = {
    (void*)multiply_panels<kTileRows, 1, float>,
    (void*)multiply_panels<kTileRows, 1, Float16>,
    (void*)multiply_panels<kTileRows, 1, Bfloat16>,
    (void*)multiply_panels<3, tile_columns(3, kStreams), Bfloat16>,
    (void*)attend_span<kMostRows<Bfloat16>, Bfloat16>,
    (void*)attend_span<kMostRows<Float8E4M3>, Float8E4M3>,
    (void*)attend_span<kMostRows<ScaledByte>, ScaledByte>,
};
#endif

// Q6_K has twice the scales, and rereads up to three of them from the stack for each row.
void* bytes[] = {
    (void*)multiply_slabs<Q8_0>,
    (void*)multiply_slabs<Q4_0>,
    (void*)multiply_slabs<Q5_K>,
};

}  // namespace jaxllm
