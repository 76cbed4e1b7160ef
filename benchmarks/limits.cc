// Prints how many bytes a second some threads can read from memory, and how many operations they
// can do, in float32, on bfloat16 pairs or on AMX's tiles. Usage: limits THREADS
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <numeric>
#include <thread>
#include <vector>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif
#if defined(__AMX_BF16__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));

constexpr size_t kMemory = size_t{1} << 30, kPiece = 256 << 10, kLine = 64;
constexpr double kTurnSeconds = 0.08;
constexpr int kTurns = 6, kChains = kBytes == 16 ? 20 : 12;
constexpr long kSteps = 500'000;
volatile float sink;

// The sum of the threads' rates, each repeating `work` until the time is up. A slow core then
// holds up no other, as in an engine whose threads take over one another's tasks.
template <class F>
double calls_per_second(int threads, F work) {
  std::vector<double> rates(threads);
  std::vector<std::thread> team;
  for (int t = 0; t < threads; ++t) {
    team.emplace_back([&, t] {
      const auto start = std::chrono::steady_clock::now();
      std::chrono::duration<double> taken{};
      size_t calls = 0;
      for (; taken.count() < kTurnSeconds; taken = std::chrono::steady_clock::now() - start) {
        work(t, calls++);
      }
      rates[t] = calls / taken.count();
    });
  }
  for (auto& thread : team) thread.join();
  return std::accumulate(rates.begin(), rates.end(), 0.0);
}

// Some processors need several streams to fill their queue of reads, or prefetches into the L2 cache.
template <int Streams, int Locality = 3>
double bytes_per_second(const char* memory, int threads) {
  const size_t length = kMemory / threads / Streams / kLine * kLine - 67 * kLine;
  const size_t piece = std::min(kPiece, length);
  return Streams * piece * calls_per_second(threads, [=](int t, size_t call) {
    Floats sums[Streams] = {};
    const size_t first = call % (length / piece) * piece;
    for (size_t at = first; at < first + piece; at += kLine) {
#pragma GCC unroll 8
      for (int s = 0; s < Streams; ++s) {
        const char* line = memory + (t * Streams + s) * length + at;
        __builtin_prefetch(line + (Locality == 3 ? 2048 : 8192) / Streams, 0, Locality);
        sums[s] += *reinterpret_cast<const Floats*>(line);
      }
    }
    for (const Floats& sum : sums) sink = sum[0];
  });
}

// What the best way of reading sustains. A shared machine's bandwidth comes and goes within
// seconds, so the ways take turns, and the best single trial would be luck.
double bandwidth(const char* memory, int threads) {
  double (*const ways[])(const char*, int) = {bytes_per_second<1>, bytes_per_second<4>,
                                              bytes_per_second<8>, bytes_per_second<4, 2>};
  double totals[std::size(ways)] = {};
  for (int turn = 0; turn < kTurns; ++turn) {
    for (size_t i = 0; i < std::size(ways); ++i) totals[i] += ways[i](memory, threads);
  }
  return *std::max_element(totals, std::end(totals)) / kTurns;
}

// `add` puts `products` more into each lane of a chain.
template <class Add>
double operations(int threads, int products, Add add) {
  const auto work = [=](int, size_t) {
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
  };
  double best = 0;
  for (int turn = 0; turn < kTurns; ++turn) {
    best = std::max(best, calls_per_second(threads, work));
  }
  return 2.0 * products * kSteps * kChains * (kBytes / 4) * best;
}

#if defined(__AMX_BF16__)
// Four sums of 16 by 16 take 32 terms at a time. The tiles hold numbers, since zeros run faster.
double tile_operations(int threads) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18, kTileSteps = 20'000;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  alignas(64) unsigned char config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  std::vector<unsigned short> numbers(16 * 32);
  for (unsigned short& number : numbers) number = 0x3c00 | (std::rand() & 0x81ff);
  const auto work = [&](int, size_t) {
    asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
    _tile_loadd(4, numbers.data(), 64);
    _tile_loadd(5, numbers.data(), 64);
    for (int step = 0; step < kTileSteps; ++step) {
      _tile_dpbf16ps(0, 4, 5);
      _tile_dpbf16ps(1, 4, 5);
      _tile_dpbf16ps(2, 4, 5);
      _tile_dpbf16ps(3, 4, 5);
    }
  };
  double best = 0;
  for (int turn = 0; turn < kTurns; ++turn) best = std::max(best, calls_per_second(threads, work));
  return 2.0 * 16 * 16 * 32 * 4 * kTileSteps * best;
}
#endif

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
#if defined(__AMX_BF16__)
  most = std::max(most, tile_operations(threads));
#endif
  std::printf("%g %g\n", bytes, most);
}
