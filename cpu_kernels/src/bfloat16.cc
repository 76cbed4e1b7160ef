// Linear layers and attention on AVX-512's dot product of bfloat16 pairs, which on AMD's cores is
// twice as fast as float32. A product's left side is rounded to bfloat16, as it is on a GPU, and
// sums stay float32. This file follows the rules of kernels.cc.
#include "linear.h"
#include "vector_attention.h"

namespace jaxllm::JAXLLM_ISA {

extern const Products bfloat16 = {linear_as<Bfloat16>, attention_as<Bfloat16>};

}  // namespace jaxllm::JAXLLM_ISA
