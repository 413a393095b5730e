// Runs a group's collectives one at a time, in the order of the calls.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace torch_ext::shm {

// Must be owned by a shared_ptr. Its threads share that ownership, so that nobody has to join them
// while holding Python's lock, which they may need.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  using Clock = std::chrono::steady_clock;
  using Body = std::function<void()>;
  using Completion = std::function<void(std::exception_ptr)>;

  // `abort` makes the running body, and all later ones, throw. Any thread may call it.
  explicit Sequencer(std::function<void()> abort = [] {}) : abort_(std::move(abort)) {}

  // Runs `body` on this thread, after everything submitted before it.
  void run(const Body& body);
  // Runs `body` in the background, then `completion`, which may itself submit work and wait for it.
  void submit(Body body, Completion completion);
  // Returns once all submitted work has been run and destroyed.
  void drain();
  // As drain(), but aborts the work that is unfinished at `deadline`.
  void drain_or_abort(Clock::time_point deadline);
  // Lets the threads end when the work runs out.
  void close();

  // drain_or_abort() for every sequencer that this process made.
  static void drain_or_abort_all(Clock::time_point deadline);

 private:
  struct Task {
    uint64_t turn;
    Body body;
    Completion completion;
  };

  bool drain_until(Clock::time_point deadline);
  std::exception_ptr run_in_turn(uint64_t turn, const Body& body);
  void serve();

  std::function<void()> abort_;
  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable progressed_;
  std::deque<Task> tasks_;
  uint64_t next_turn_ = 0;
  uint64_t current_turn_ = 0;
  int64_t unfinished_ = 0;
  int threads_ = 0;
  bool closed_ = false;
};

}  // namespace torch_ext::shm
