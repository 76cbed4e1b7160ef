// Prints how many bytes a second some threads can read from memory, and how many operations they
// can do, in float32 or on bfloat16 pairs. Usage: limits THREADS
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <thread>
#include <vector>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));

constexpr size_t kMemory = size_t{1} << 30, kLine = 64;
constexpr int kPasses = 2, kTurns = 6, kChains = kBytes == 16 ? 20 : 12;
constexpr long kSteps = 60'000'000;
volatile float sink;

template <class F>
double least_seconds(int threads, int trials, F work) {
  double least = 1e9;
  while (trials--) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int t = 0; t < threads; ++t) team.emplace_back(work, t);
    for (auto& thread : team) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    least = std::min(least, taken.count());
  }
  return least;
}

// Some processors need several streams to fill their queue of reads, or prefetches into the L2 cache.
template <int Streams, int Locality = 3>
double seconds_per_byte(const char* memory, int threads) {
  const size_t length = kMemory / threads / Streams / kLine * kLine - 67 * kLine;
  const double seconds = least_seconds(threads, 1, [=](int t) {
    Floats sums[Streams] = {};
    for (int pass = 0; pass < kPasses; ++pass) {
      for (size_t at = 0; at < length; at += kLine) {
#pragma GCC unroll 8
        for (int s = 0; s < Streams; ++s) {
          const char* line = memory + (t * Streams + s) * length + at;
          __builtin_prefetch(line + (Locality == 3 ? 2048 : 8192) / Streams, 0, Locality);
          sums[s] += *reinterpret_cast<const Floats*>(line);
        }
      }
    }
    for (const Floats& sum : sums) sink = sum[0];
  });
  return seconds / (1.0 * kPasses * threads * Streams * length);
}

// What the best way of reading sustains. A shared machine's bandwidth comes and goes within
// seconds, so the ways take turns, and the best single trial would be luck.
double bandwidth(const char* memory, int threads) {
  double (*const ways[])(const char*, int) = {seconds_per_byte<1>, seconds_per_byte<4>,
                                              seconds_per_byte<8>, seconds_per_byte<4, 2>};
  double totals[std::size(ways)] = {};
  for (int turn = 0; turn < kTurns; ++turn) {
    for (size_t i = 0; i < std::size(ways); ++i) totals[i] += ways[i](memory, threads);
  }
  return kTurns / *std::min_element(totals, std::end(totals));
}

// `add` puts `products` more into each lane of a chain.
template <class Add>
double operations(int threads, int products, Add add) {
  const double seconds = least_seconds(threads, 3, [=](int) {
    const Floats factor = Floats{} + sink, term = factor + 1;
    Floats chains[kChains];
    for (Floats& chain : chains) chain = Floats{} + sink;
    for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
      for (Floats& chain : chains) chain = add(chain, factor, term);
    }
    Floats total = {};
    for (const Floats& chain : chains) total += chain;
    for (int i = 0; i < kBytes / 4; ++i) sink = 0 * total[i];
  });
  return 2.0 * products * threads * kSteps * kChains * (kBytes / 4) / seconds;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  auto* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kMemory));
#ifdef MADV_HUGEPAGE
  madvise(memory, kMemory, MADV_HUGEPAGE);
#endif
  std::memset(memory, 0x30, kMemory);
  const double bytes = bandwidth(memory, threads);
  sink = 0;
  double most = operations(threads, 1, [](Floats sum, Floats a, Floats b) { return sum * a + b; });
#if defined(__AVX512BF16__)
  most = std::max(most, operations(threads, 2, [](Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }));
#endif
  std::printf("%g %g\n", bytes, most);
}
