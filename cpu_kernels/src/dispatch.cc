// Chooses, at run time, which instruction set's build of the kernels is used.
#include <atomic>
#include <vector>

#include "kernels.h"

namespace jaxllm {

namespace avx512 { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace neon { extern const Kernels table; }
namespace portable { extern const Kernels table; }

namespace {

struct Isa {
  const char* name;
  const Kernels* table;
};

// Best first.
std::vector<Isa> find_supported() {
  std::vector<Isa> found;
#ifdef JAXLLM_HAS_AVX512
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) found.push_back({"avx512", &avx512::table});
#endif
#ifdef JAXLLM_HAS_AVX2
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", &avx2::table});
  }
#endif
#ifdef JAXLLM_HAS_NEON
  found.push_back({"neon", &neon::table});
#endif
  found.push_back({"portable", &portable::table});
  return found;
}

const std::vector<Isa> supported = find_supported();
std::atomic<const Kernels*> chosen{supported.front().table};

}  // namespace

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed); }

JAXLLM_EXPORT int jaxllm_num_isas() { return static_cast<int>(supported.size()); }
JAXLLM_EXPORT const char* jaxllm_isa_name(int index) { return supported[index].name; }
JAXLLM_EXPORT void jaxllm_use_isa(int index) { chosen = supported[index].table; }

}  // namespace jaxllm
