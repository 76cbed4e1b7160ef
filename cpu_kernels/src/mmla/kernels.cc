// Linear layers on Arm's matrix instructions. This file follows the rules of ../kernels.cc.
#include "linear.h"
#include "quantized.h"

namespace jaxllm::JAXLLM_ISA {

extern const Linear bfloat16_linear = pair_linear;
extern const Linear many_quantized_rows = pair_quantized_linear;

}  // namespace jaxllm::JAXLLM_ISA
