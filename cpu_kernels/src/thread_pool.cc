// A pool built for many short jobs on cores that it shares with the HTTP server.
//
// Each thread starts on a run of consecutive tasks, which keeps its memory reads in one stream,
// and then steals from the ends of the others' runs. A job is done when its tasks are, so a worker
// that is asleep or off its core delays nothing but the one task that it may hold.
//
// The threads form teams, so that no counter is written by more than a few of them. A thread steals
// from its team, and then from the one thread that has its seat in each other team.
#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__APPLE__)
#include <pthread/qos.h>
#endif

namespace jaxllm {
namespace {

using std::chrono::microseconds;

constexpr int kMostThreads = 256, kTeamSize = 8;
// Long enough to bridge the gaps between a step's kernels; an idle server sleeps.
constexpr microseconds kWorkerSpin{300};
// A task that takes longer has probably lost its core. Sleeping offers it the caller's.
constexpr microseconds kCallerSpin{150};

// Flushes subnormals to zero while in scope: they are slow, and all threads must round alike.
class FlushSubnormals {
#if defined(__x86_64__)
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
  static constexpr uint64_t kFlush = 0x8040;
#elif defined(__aarch64__)
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
  static constexpr uint64_t kFlush = 1 << 24;
#else
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
  static constexpr uint64_t kFlush = 0;
#endif
  const uint64_t saved_ = get();

 public:
  FlushSubnormals() { set(saved_ | kFlush); }
  ~FlushSubnormals() { set(saved_); }
};

// Lets threads wait for a condition on atomics: spinning at first, then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(microseconds spin, Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + spin;
    do {
      for (int i = 0; i < 64; ++i) {
        if (ready()) return;
#if defined(__x86_64__)
        _mm_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
      std::this_thread::yield();  // the thread that we wait for may be queued on this core
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

// The tasks left of one thread's share. Both ends are in one word, so one swap claims a task.
class alignas(128) Run {
 public:
  void reset(uint64_t first, uint64_t end) {
    ends_.store(end << 32 | first, std::memory_order_release);
  }

  // The task claimed, or -1.
  int64_t take(bool from_front) {
    uint64_t ends = ends_.load(std::memory_order_relaxed);
    while (true) {
      const int64_t first = ends & 0xffffffff, end = ends >> 32;
      if (first >= end) return -1;
      if (ends_.compare_exchange_weak(ends, from_front ? ends + 1 : ends - (1ull << 32))) {
        return from_front ? first : end - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> ends_{0};
};

// The runs of kTeamSize threads.
struct Team {
  Run runs[kTeamSize];
  alignas(128) std::atomic<int64_t> unfinished{0};
};

class Pool {
 public:
  int size() const { return size_; }

  void resize(int threads) {
    std::lock_guard lock(in_use_);
    size_ = std::clamp(threads, 1, kMostThreads);
    for (; started_ < size_; ++started_) std::thread(&Pool::serve, this, started_).detach();
  }

  // False if another thread is using the pool, or there is nobody to share with.
  bool try_run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    std::unique_lock lock(in_use_, std::try_to_lock);
    const int threads = size_;
    if (!lock || threads == 1) return false;
    task_ = task;
    context_ = context;
    const auto start = [=](int thread) {
      return ceil_div(count * std::min(thread, threads), threads);
    };
    const auto share = [=](int team) {
      return start((team + 1) * kTeamSize) - start(team * kTeamSize);
    };
    const int teams = ceil_div(threads, kTeamSize);
    int busy = 0;
    for (int team = 0; team < teams; ++team) {
      teams_[team].unfinished.store(share(team), std::memory_order_relaxed);
      busy += share(team) > 0;
    }
    busy_teams_.store(busy, std::memory_order_relaxed);
    for (int t = 0; t < threads; ++t) {
      teams_[t / kTeamSize].runs[t % kTeamSize].reset(start(t), start(t + 1));
    }
    ++jobs_;
    posted_.notify();
    work(0);
    // All who would take a run may be asleep, so the caller leaves no task unclaimed.
    for (int team = 1; team < teams; ++team) {
      if (teams_[team].unfinished > 0) take_runs(team, 1, kTeamSize - 1, false);
    }
    finished_.wait(kCallerSpin, [&] { return busy_teams_ == 0; });
    return true;
  }

 private:
  void serve(int self) {
#if defined(__APPLE__)
    // macOS has no affinity: the class is how a thread asks for a performance core.
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INTERACTIVE, 0);
#endif
    FlushSubnormals flush;
    uint64_t seen = 0;
    while (true) {
      posted_.wait(kWorkerSpin, [&] { return jobs_ != seen && self < size_; });
      seen = jobs_;
      work(self);
    }
  }

  void work(int self) {
    const int teams = ceil_div(size_, kTeamSize), own = self / kTeamSize, seat = self % kTeamSize;
    take_runs(own, seat, kTeamSize, true);
    for (int i = 1; i < teams; ++i) take_runs((own + i) % teams, seat, 1, false);
  }

  // Does what is left of `count` of a team's runs, from `seat` on. task_ is read only after a
  // claim: the job cannot end before that task is reported.
  void take_runs(int index, int seat, int count, bool owns_first) {
    Team& team = teams_[index];
    int64_t done = 0;
    for (int i = 0; i < count; ++i) {
      Run& run = team.runs[(seat + i) % kTeamSize];
      for (int64_t task; (task = run.take(owns_first && i == 0)) >= 0; ++done)
        task_(context_, task);
    }
    if (done > 0 && (team.unfinished -= done) == 0 && --busy_teams_ == 0) finished_.notify();
  }

  std::mutex in_use_;
  int started_ = 1;
  Team teams_[kMostThreads / kTeamSize];
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<int> size_{1};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> busy_teams_{0};
  alignas(128) Signal posted_, finished_;
};

// Never destroyed: its workers sleep through the exit of the process.
Pool& pool = *new Pool;

}  // namespace

int num_threads() { return pool.size(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  FlushSubnormals flush;
  thread_local bool holds_pool = false;  // a task may have tasks of its own
  if (count > 1 && !holds_pool) {
    holds_pool = true;
    const bool has_run = pool.try_run(count, task, context);
    holds_pool = false;
    if (has_run) return;
  }
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

void* scratch_bytes(Scratch kind, size_t bytes) {
  struct alignas(64) Line { char bytes[64]; };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t size = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::kCount)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (buffer.size < bytes) {
    buffer.size = std::max(bytes, 2 * buffer.size);
    buffer.lines.reset(new Line[ceil_div(buffer.size, sizeof(Line))]);
  }
  return buffer.lines.get();
}

JAXLLM_EXPORT void jaxllm_set_num_threads(int threads) { pool.resize(threads); }

}  // namespace jaxllm
