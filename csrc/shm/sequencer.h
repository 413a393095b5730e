// Runs a group's collectives one at a time, in the order of the calls.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

namespace torch_ext::shm {

// Must be owned by a shared_ptr. Its threads share that ownership, so that nobody has to join them
// while holding Python's lock, which they may need.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  using Body = std::function<void()>;
  using Completion = std::function<void(std::exception_ptr)>;

  // Runs `body` on this thread, after everything submitted before it.
  void run(const Body& body);
  // Runs `body` in the background, then `completion`, which may itself submit work and wait for it.
  void submit(Body body, Completion completion);
  // Returns once all submitted work has been run and destroyed.
  void drain();
  // Lets the threads end when the work runs out.
  void close();

  // Drains every sequencer that this process made.
  static void drain_all();

 private:
  struct Task {
    uint64_t turn;
    Body body;
    Completion completion;
  };

  std::exception_ptr run_in_turn(uint64_t turn, const Body& body);
  void serve();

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
