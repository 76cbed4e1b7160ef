// Chooses, at run time, which instruction set's build of the kernels is used.
#include <atomic>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxllm {

namespace avx512_bf16 { extern const Products bfloat16; }
namespace avx512_vnni { extern const QuantizedKernels quantized; }
namespace avx512 { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace avx2_vnni { extern const QuantizedKernels quantized; }
namespace avx2 { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace neon_dotprod { extern const QuantizedKernels quantized; }
namespace neon { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace portable { extern const Kernels table; extern const QuantizedKernels quantized; }

namespace {

struct Isa {
  const char* name;
  const Kernels* table;
  const QuantizedKernels* quantized;
  Products bfloat16 = {table->linear, table->paged_attention};
};

#ifdef JAXLLM_HAS_AVX2
// Most versions of clang cannot ask about these with __builtin_cpu_supports.
enum Extension { kAvxVnni = 4, kAvx512Bf16 = 5 };

[[maybe_unused]] bool has(Extension bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}
#endif

#ifdef JAXLLM_HAS_NEON_DOTPROD
bool has_dotprod() {
#if defined(__APPLE__)
  return true;  // since the M1
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

// Best first.
std::vector<Isa> find_supported() {
  std::vector<Isa> found;
#ifdef JAXLLM_HAS_AVX2
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
#ifdef JAXLLM_HAS_AVX512_VNNI
      if (__builtin_cpu_supports("avx512vnni")) {
#ifdef JAXLLM_HAS_AVX512_BF16
        // It costs a rounding, and only on AMD's cores has it been measured to pay.
        if (has(kAvx512Bf16) && __builtin_cpu_is("amd")) {
          found.push_back(
              {"avx512_bf16", &avx512::table, &avx512_vnni::quantized, avx512_bf16::bfloat16});
        }
#endif
        found.push_back({"avx512_vnni", &avx512::table, &avx512_vnni::quantized});
      }
#endif
      found.push_back({"avx512", &avx512::table, &avx512::quantized});
    }
#ifdef JAXLLM_HAS_AVX2_VNNI
    if (has(kAvxVnni)) found.push_back({"avx2_vnni", &avx2::table, &avx2_vnni::quantized});
#endif
    found.push_back({"avx2", &avx2::table, &avx2::quantized});
  }
#endif
#ifdef JAXLLM_HAS_NEON_DOTPROD
  if (has_dotprod()) found.push_back({"neon_dotprod", &neon::table, &neon_dotprod::quantized});
#endif
#ifdef JAXLLM_HAS_NEON
  found.push_back({"neon", &neon::table, &neon::quantized});
#endif
  found.push_back({"portable", &portable::table, &portable::quantized});
  return found;
}

const std::vector<Isa> supported = find_supported();
std::atomic<const Isa*> chosen{&supported.front()};

}  // namespace

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed)->table; }

const QuantizedKernels& quantized_kernels() {
  return *chosen.load(std::memory_order_relaxed)->quantized;
}

void project(const float* x, int64_t rows, const Projection* projections, int count) {
  const Isa& isa = *chosen.load(std::memory_order_relaxed);
  for (int first = 0, end = 0; first < count; first = end) {
    const Weight& weight = projections[first].weight;
    const auto alike = [&](const Weight& other) {
      return other.dtype == weight.dtype && other.slab_bytes == weight.slab_bytes;
    };
    while (end < count && alike(projections[end].weight)) ++end;
    const auto linear = weight.slab_bytes                  ? isa.quantized->linear
                        : weight.dtype == Dtype::kBfloat16 ? isa.bfloat16.linear
                                                           : isa.table->linear;
    linear(x, rows, projections + first, end - first);
  }
}

void attend(const Attention& args) {
  const Isa& isa = *chosen.load(std::memory_order_relaxed);
  if (args.cache.dtype == Dtype::kBfloat16) return isa.bfloat16.paged_attention(args);
  isa.table->paged_attention(args);
}

JAXLLM_EXPORT int jaxllm_num_isas() { return static_cast<int>(supported.size()); }
JAXLLM_EXPORT const char* jaxllm_isa_name(int index) { return supported[index].name; }
JAXLLM_EXPORT void jaxllm_use_isa(int index) { chosen = &supported[index]; }

}  // namespace jaxllm
