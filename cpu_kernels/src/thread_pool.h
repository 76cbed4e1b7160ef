// The threads that kernels run on, and the scratch memory that each of them owns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxllm {

constexpr int kTasksPerThread = 4;  // that a job needs, for its threads to finish together

int num_threads();

// Runs task(context, i) for each i below `count`, and returns when all are done. The caller
// works too. Any thread may call it, even from a task: one that finds the pool busy works alone.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

template <class F>
void parallel_for(int64_t count, const F& f) {
  run_tasks(
      count, [](const void* context, int64_t i) { (*static_cast<const F*>(context))(i); }, &f);
}

// parallel_for over rows of about `width` floats, in tasks large enough to be worth a thread.
template <class F>
void parallel_rows(int64_t rows, int64_t width, const F& f) {
  const int64_t batch = 1 + 16384 / (width + 1);
  parallel_for((rows + batch - 1) / batch, [&](int64_t task) {
    for (int64_t row = task * batch; row < rows && row < (task + 1) * batch; ++row) f(row);
  });
}

// A kernel's caller fills kPlan, kNormed, kShared and kRepacked for all tasks; a task uses kTask
// and kOperands. A linear layer leaves kPlan, kExperts and kMatrix to the kernel that calls it.
enum class Scratch {
  kPlan, kNormed, kShared, kRepacked, kTask, kOperands, kExperts, kMatrix, kCount
};

// This thread's buffer of that kind, aligned to a cache line. It lasts until the next request.
void* scratch_bytes(Scratch kind, size_t bytes);

template <class T>
static T* scratch(Scratch kind, int64_t count) {
  return static_cast<T*>(scratch_bytes(kind, count * sizeof(T)));
}

}  // namespace jaxllm
