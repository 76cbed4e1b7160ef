// Tells Linux where to put the pages of the weights and of the cache. It may refuse, at no harm.
#include "placement.h"

#include <atomic>

#include "kernels.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jaxllm {
namespace {

std::atomic<uint64_t> numa_nodes{0};

}  // namespace

// A bit for each NUMA node that the threads run on, or 0 if there is only one.
JAXLLM_EXPORT void jaxllm_use_numa_nodes(uint64_t nodes) { numa_nodes = nodes; }

void jaxllm_place([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory), first = round_up(start, kHugePage);
  if (first + kHugePage > start + bytes) return;
  const size_t size = (start + bytes - first) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), size, MADV_HUGEPAGE);

  // Left alone, all pages would land on the node of the thread that loads the model, and the other
  // nodes' bandwidth would go unused. A policy that the user has set, as with numactl, is kept.
  constexpr int kDefault = 0, kInterleave = 3;
  const uint64_t nodes = numa_nodes;
  int policy = -1;
  if (nodes) syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul);
  if (policy == kDefault) syscall(SYS_mbind, first, size, kInterleave, &nodes, 65ul, 0u);
#endif
}

}  // namespace jaxllm
