#include "shm/sequencer.h"

#include <pthread.h>
#include <unistd.h>

#include <thread>
#include <utility>
#include <vector>

namespace torch_ext::shm {
namespace {

// As in Gloo. A completion that waits for a later collective, as DDP's PowerSGD hook does, needs a
// second thread to run it.
constexpr int kThreads = 2;

// Aborted work ends at once, unless it waits for something else, such as Gloo.
constexpr std::chrono::milliseconds kUnwindTime{500};

struct Started {
  std::weak_ptr<Sequencer> sequencer;
  pid_t process;  // a forked child has the entry, but not the threads
};
std::mutex started_mutex;
std::vector<Started> started;

}  // namespace

void Sequencer::run(const Body& body) {
  std::unique_lock lock(mutex_);
  const uint64_t turn = next_turn_++;
  lock.unlock();
  if (const std::exception_ptr error = run_in_turn(turn, body)) std::rethrow_exception(error);
}

void Sequencer::submit(Body body, Completion completion) {
  std::unique_lock lock(mutex_);
  if (threads_ == 0) {
    const std::scoped_lock started_lock(started_mutex);
    std::erase_if(started, [](const Started& entry) { return entry.sequencer.expired(); });
    started.push_back({weak_from_this(), getpid()});
  }
  for (; threads_ < kThreads; ++threads_) {
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
  }
  tasks_.push_back({next_turn_++, std::move(body), std::move(completion)});
  ++unfinished_;
  lock.unlock();
  has_task_.notify_one();
}

void Sequencer::drain() {
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [&] { return unfinished_ == 0; });
}

void Sequencer::drain_or_abort(Clock::time_point deadline) {
  if (drain_until(deadline)) return;
  abort_();
  drain_until(Clock::now() + kUnwindTime);
}

void Sequencer::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  has_task_.notify_all();
}

void Sequencer::drain_or_abort_all(Clock::time_point deadline) {
  std::unique_lock lock(started_mutex);
  const std::vector<Started> entries = started;
  lock.unlock();
  for (const Started& entry : entries) {
    const std::shared_ptr<Sequencer> sequencer = entry.sequencer.lock();
    if (sequencer && entry.process == getpid()) sequencer->drain_or_abort(deadline);
  }
}

bool Sequencer::drain_until(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return progressed_.wait_until(lock, deadline, [&] { return unfinished_ == 0; });
}

std::exception_ptr Sequencer::run_in_turn(uint64_t turn, const Body& body) {
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [&] { return current_turn_ == turn; });
  lock.unlock();
  std::exception_ptr error;
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  ++current_turn_;
  progressed_.notify_all();
  return error;
}

void Sequencer::serve() {
  pthread_setname_np(pthread_self(), "torch_ext_shm");
  std::unique_lock lock(mutex_);
  while (true) {
    has_task_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
    if (tasks_.empty()) break;
    {
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task.completion(run_in_turn(task.turn, task.body));
    }
    lock.lock();
    --unfinished_;
    progressed_.notify_all();
  }
  --threads_;
}

}  // namespace torch_ext::shm
