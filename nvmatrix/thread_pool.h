// The CPU's workers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace nvmatrix {

// The cores that this process may run on.
int available_cores();

class ThreadPool {
 public:
  // The calling thread counts as one of `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int threads() const;

  // Calls task(index, worker) for each index below `count` and returns when all are done, rethrowing the
  // first exception. Which worker takes which index varies: use `worker` only to pick scratch space.
  void for_each(std::int64_t count, const std::function<void(std::int64_t, int)>& task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nvmatrix
