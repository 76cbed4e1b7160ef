// The kernels for quantized weights, for one instruction set. They are compiled apart from
// kernels.cc, whose rules they follow, because only they gain from dot-product instructions.
#include "quantized.h"

namespace jaxllm::JAXLLM_ISA {

extern const QuantizedKernels quantized = {quantized_linear, quantized_embed};

}  // namespace jaxllm::JAXLLM_ISA
