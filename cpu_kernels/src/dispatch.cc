// Chooses, at run time, which instruction set's build of the kernels is used.
#include <atomic>
#include <cstring>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jaxllm {

namespace avx512_amx { extern const Products bfloat16; extern const Linear many_quantized_rows; }
namespace amx_twin { extern const Products bfloat16; extern const Linear many_quantized_rows; }
namespace avx512_bf16 { extern const Products bfloat16; }
namespace avx512_vnni { extern const QuantizedKernels quantized; }
namespace avx512 { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace avx2_vnni { extern const QuantizedKernels quantized; }
namespace avx2 { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace neon_mmla { extern const Linear bfloat16_linear, many_quantized_rows; }
namespace neon_dotprod { extern const QuantizedKernels quantized; }
namespace neon { extern const Kernels table; extern const QuantizedKernels quantized; }
namespace portable { extern const Kernels table; extern const QuantizedKernels quantized; }

namespace {

struct Isa {
  const char* name;
  const Kernels* table;
  const QuantizedKernels* quantized;
  Products bfloat16 = {table->linear, table->paged_attention};
  // This gives the same bits as quantized->linear, and replaces it from `many_rows` on.
  Linear many_quantized_rows = quantized->linear;
  int64_t many_rows = 10;
};

#ifdef JAXLLM_HAS_AVX2
// Most versions of clang cannot ask about these with __builtin_cpu_supports.
enum Extension { kAvxVnni = 4, kAvx512Bf16 = 5 };

[[maybe_unused]] bool has(Extension bit) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
}
#endif

#ifdef JAXLLM_HAS_AVX512_AMX
// Linux lends the tiles only to a process that asks for them.
bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBfloat16 = 1 << 22, kTiles = 1 << 24, kInt8 = 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && !(~d & (kBfloat16 | kTiles | kInt8)) &&
         has(kAvx512Bf16) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

#ifdef JAXLLM_HAS_NEON_DOTPROD
// An extension of Arm's, as macOS and Linux name it.
struct Extension {
  const char* sysctl_name;
  int word, bit;
};
[[maybe_unused]] constexpr Extension kDotProduct{"hw.optional.arm.FEAT_DotProd", 1, 20},
    kI8mm{"hw.optional.arm.FEAT_I8MM", 2, 13}, kBf16{"hw.optional.arm.FEAT_BF16", 2, 14};

bool has([[maybe_unused]] Extension extension) {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(extension.sysctl_name, &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return getauxval(extension.word == 1 ? AT_HWCAP : AT_HWCAP2) >> extension.bit & 1;
#else
  return false;
#endif
}
#endif

#ifdef JAXLLM_HAS_NEON_MMLA
void add_arm_matrix_isas(std::vector<Isa>& found) {
  if (!has(kDotProduct) || !has(kI8mm)) return;
  Isa isa{"neon_i8mm", &neon::table, &neon_dotprod::quantized};
  isa.many_quantized_rows = neon_mmla::many_quantized_rows, isa.many_rows = 4;
  found.push_back(isa);
  if (!has(kBf16)) return;
  isa.name = "neon_bf16", isa.bfloat16.linear = neon_mmla::bfloat16_linear;
#ifdef __APPLE__
  found.push_back(isa);  // it costs a rounding, and is known to pay only on Arm's own cores
#else
  found.insert(found.begin(), isa);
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
#ifdef JAXLLM_HAS_AVX512_AMX
        if (has_amx()) {
          found.push_back({"avx512_amx", &avx512::table, &avx512_vnni::quantized,
                           avx512_amx::bfloat16, avx512_amx::many_quantized_rows});
        }
#endif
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
#ifdef JAXLLM_HAS_NEON_MMLA
  add_arm_matrix_isas(found);
#endif
#ifdef JAXLLM_HAS_NEON_DOTPROD
  if (has(kDotProduct)) found.push_back({"neon_dotprod", &neon::table, &neon_dotprod::quantized});
#endif
#ifdef JAXLLM_HAS_NEON
  found.push_back({"neon", &neon::table, &neon::quantized});
#endif
  found.push_back({"portable", &portable::table, &portable::quantized});
#ifdef JAXLLM_HAS_AMX_TWIN
  found.push_back({"amx_twin", &portable::table, &portable::quantized, amx_twin::bfloat16,
                   amx_twin::many_quantized_rows});
#endif
  return found;
}

const std::vector<Isa> supported = find_supported();
std::atomic<const Isa*> chosen{&supported.front()};

}  // namespace

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed)->table; }

const QuantizedKernels& quantized_kernels() {
  return *chosen.load(std::memory_order_relaxed)->quantized;
}

namespace {

bool are_alike(const Weight& a, const Weight& b) {
  if (a.layout && b.layout) return std::memcmp(a.layout, b.layout, sizeof(Layout)) == 0;
  return a.dtype == b.dtype;
}

Linear linear_for(const Isa& isa, const Weight& weight, int64_t rows) {
  if (weight.dtype == Dtype::kBfloat16) return isa.bfloat16.linear;
  if (!weight.layout) return isa.table->linear;
  if (weight.layout->format == Layout::kFloat8) return isa.table->float8_linear;
  return rows < isa.many_rows ? isa.quantized->linear : isa.many_quantized_rows;
}

}  // namespace

void project(const Input& input, const Projection* projections, int count) {
  const Isa& isa = *chosen.load(std::memory_order_relaxed);
  for (int first = 0, end = 0; first < count; first = end) {
    const Weight& weight = projections[first].weight;
    while (end < count && are_alike(weight, projections[end].weight)) ++end;
    linear_for(isa, weight, input.rows)(input, projections + first, end - first);
  }
}

void look_up(const int32_t* ids, int64_t rows, const Weight& table, float* out) {
  if (!table.layout) return kernels().embed(ids, rows, table, out);
  const bool is_float8 = table.layout->format == Layout::kFloat8;
  (is_float8 ? kernels().float8_embed : quantized_kernels().embed)(ids, rows, table, out);
}

void attend(const Attention& args) {
  const Isa& isa = *chosen.load(std::memory_order_relaxed);
  const bool has_own_build = args.cache.dtype == Dtype::kBfloat16 && !args.cache.is_latent;
  (has_own_build ? isa.bfloat16.paged_attention : isa.table->paged_attention)(args);
}

JAXLLM_EXPORT int jaxllm_num_isas() { return static_cast<int>(supported.size()); }
JAXLLM_EXPORT const char* jaxllm_isa_name(int index) { return supported[index].name; }
JAXLLM_EXPORT void jaxllm_use_isa(int index) { chosen = &supported[index]; }

}  // namespace jaxllm
