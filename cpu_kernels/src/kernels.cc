// The kernels for one instruction set. CMake compiles this file once for each.
//
// The headers below keep everything in an unnamed namespace and use no standard containers:
// the linker must never find an AVX-512 copy of a function that the portable build shares.
#include "kernels.h"

#include "adapters.h"
#include "adjust.h"
#include "cache_write.h"
#include "experts.h"
#include "float8.h"
#include "linear.h"
#include "routing.h"
#include "rowwise.h"
#include "sample.h"
#include "vector_attention.h"

namespace jaxllm::JAXLLM_ISA {

// These are in recurrent.cc.
void causal_conv(const Convolution& args);
void gated_delta_rule(const DeltaRule& args);
void selective_scan(const Scan& args);

extern const Kernels table = {
    linear, embed, float8_linear, float8_embed, route, experts, head_linear, add_lora, norm,
    apply_rope, activate, soft_cap, add, reshape_and_cache, paged_attention, causal_conv,
    gated_delta_rule, selective_scan, adjust, sample,
};

}  // namespace jaxllm::JAXLLM_ISA
