// Linear layers and attention on AMX, or on its twin. This file follows the rules of ../kernels.cc.
#include "attention.h"
#include "linear.h"
#include "quantized.h"

namespace jaxllm::JAXLLM_ISA {

extern const Products bfloat16 = {tile_linear, tile_attention};
extern const Linear many_quantized_rows = tile_quantized_linear;

}  // namespace jaxllm::JAXLLM_ISA
