#include "scheduler.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace torch_ext::emulation {
namespace {

constexpr size_t kMostThreads = 1024;  // of a block
constexpr size_t kStackBytes = size_t{256} << 10;

// A stack, on which CUDA threads run one after another until one of them has to wait.
struct Coroutine {
  const void* stack;
  size_t stack_bytes;
  bool started;
  void* registers[5];  // for __builtin_setjmp
};

// GCC wants this outside the function that holds the __builtin_setjmp.
[[noreturn, gnu::noinline]] void resume(Coroutine& coroutine) {
  __builtin_longjmp(coroutine.registers, 1);
}

struct Thread {
  dim3 position;
  Coroutine* coroutine;
  unsigned awaited_lanes;  // while it waits for its warp
  uint64_t offered;
  const WarpValues* received;
  // The last two exchanges in which this was the lowest lane. Released threads run in order, so all
  // lanes have read one by the time that this thread starts the next but one.
  std::array<WarpValues, 2> results;
  bool last_result;
};

// Sets of lanes.
struct Warp {
  unsigned running;
  unsigned waiting;
};

dim3 position(uint64_t index, dim3 extent) {
  return dim3(index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y);
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure has to repeat.
class Scheduler {
 public:
  static Scheduler& instance() {
    static Scheduler scheduler;
    return scheduler;
  }

  void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
    const std::lock_guard lock(mutex_);
    gridDim = grid;
    blockDim = block;
    kernel_ = &kernel;
    threads_.resize(size_t{block.x} * block.y * block.z);
    for (size_t index = 0; index < threads_.size(); ++index) {
      threads_[index].position = position(index, block);
    }
    const std::vector<size_t> thread_order = shuffled(threads_.size());
    for (const size_t index : shuffled(size_t{grid.x} * grid.y * grid.z)) {
      blockIdx = position(index, grid);
      unstarted_ = thread_order;
      run_block();
      if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

  int thread() const { return static_cast<int>(current_); }
  int lane() const { return thread() % kLanes; }

  void sleep_among(Sleepers& sleepers) {
    sleepers.push_back(current_);
    wait();
  }

  void wake(Sleepers& sleepers) {
    released_.insert(released_.begin(), sleepers.begin(), sleepers.end());
    sleepers.clear();
  }

  int count_in_block(bool vote) {
    at_barrier_.push_back(current_);
    votes_ += vote;
    release_block();
    wait();
    return counted_votes_;
  }

  const WarpValues& exchange_in_warp(unsigned mask, uint64_t value) {
    if ((mask >> lane() & 1) == 0) abort_with("a lane is missing from its own mask");
    Thread& thread = threads_[current_];
    thread.awaited_lanes = mask;
    thread.offered = value;
    warp().waiting |= 1U << lane();
    release_warp(mask);
    wait();
    return *thread.received;
  }

 private:
  std::vector<size_t> shuffled(size_t count) {
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  void run_block() {
    for (size_t index = 0; index < threads_.size(); ++index) {
      warps_[index / kLanes].running |= 1U << index % kLanes;
    }
    running_ = threads_.size();
    switch_to(next());
    if (running_ != 0) abort_with("deadlock: every thread of a block waits for another");
  }

  Coroutine* next() {
    if (!released_.empty()) {
      become(released_.front());
      released_.pop_front();
      return threads_[current_].coroutine;
    }
    if (unstarted_.empty()) return &host_;
    if (idle_.empty()) add_coroutine();
    Coroutine* coroutine = idle_.back();
    idle_.pop_back();
    return coroutine;
  }

  void become(size_t thread) {
    current_ = thread;
    threadIdx = threads_[thread].position;
  }

  void wait() {
    threads_[current_].coroutine = active_;
    switch_to(next());
  }

  void add_coroutine() {
    char* stack = stacks_.emplace_back(std::make_unique_for_overwrite<char[]>(kStackBytes)).get();
    idle_.push_back(&coroutines_.emplace_back(stack, kStackBytes));
  }

  static void start(Coroutine& coroutine) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = const_cast<void*>(coroutine.stack), .ss_size = kStackBytes};
    makecontext(&context, [] { instance().run_threads(); }, 0);
    coroutine.started = true;
    setcontext(&context);
  }

  [[noreturn]] void run_threads() {
    finish_switch();
    while (true) {
      while (!unstarted_.empty()) {
        become(unstarted_.back());
        unstarted_.pop_back();
        run_thread();
      }
      idle_.push_back(active_);
      switch_to(next());
    }
  }

  void run_thread() {
    try {
      (*kernel_)();
    } catch (...) {
      error_ = std::current_exception();
    }
    warp().running &= ~(1U << lane());
    --running_;
    release_block();
    for_each_lane(warp().waiting,
                  [&](size_t index) { release_warp(threads_[index].awaited_lanes); });
  }

  // Not swapcontext or longjmp: AddressSanitizer intercepts them, and forgets the stack's red
  // zones. Nor setcontext, whose system call would take most of a kernel's time.
  void switch_to(Coroutine* target) {
    if (target == active_) return;
    if (__builtin_setjmp(active_->registers) != 0) return finish_switch();
    previous_ = std::exchange(active_, target);
    __sanitizer_start_switch_fiber(nullptr, target->stack, target->stack_bytes);
    target->started ? resume(*target) : start(*target);
  }

  void finish_switch() {
    __sanitizer_finish_switch_fiber(nullptr, &previous_->stack, &previous_->stack_bytes);
  }

  void release_block() {
    if (at_barrier_.size() != running_) return;
    counted_votes_ = std::exchange(votes_, 0);
    released_.insert(released_.end(), at_barrier_.rbegin(), at_barrier_.rend());
    at_barrier_.clear();
  }

  Warp& warp() { return warps_[current_ / kLanes]; }
  size_t lowest_of(unsigned lanes) const { return current_ - lane() + std::countr_zero(lanes); }

  // Calls body(thread) for these lanes of the current warp.
  template <class Body>
  void for_each_lane(unsigned lanes, const Body& body) const {
    for (; lanes != 0; lanes &= lanes - 1) body(lowest_of(lanes));
  }

  void release_warp(unsigned mask) {
    const unsigned lanes = mask & warp().running;
    if ((lanes & warp().waiting) != lanes) return;
    bool agree = true;
    for_each_lane(lanes, [&](size_t index) { agree &= threads_[index].awaited_lanes == mask; });
    if (!agree) return;
    Thread& lowest = threads_[lowest_of(lanes)];
    lowest.last_result = !lowest.last_result;
    WarpValues& result = lowest.results[lowest.last_result ? 1 : 0];
    result.values.fill(~uint64_t{0});  // an absent lane's value is undefined: make it a NaN
    result.lanes = lanes;
    warp().waiting &= ~lanes;
    for_each_lane(lanes, [&](size_t index) {
      result.values[index % kLanes] = threads_[index].offered;
      threads_[index].received = &result;
      released_.push_back(index);
    });
  }

  std::mutex mutex_;
  std::mt19937 random_;
  const std::function<void()>* kernel_ = nullptr;
  std::exception_ptr error_;

  std::vector<Thread> threads_;
  std::array<Warp, kMostThreads / kLanes> warps_{};
  std::vector<size_t> unstarted_, at_barrier_;
  std::deque<size_t> released_;
  size_t current_ = 0, running_ = 0;
  int votes_ = 0, counted_votes_ = 0;

  std::vector<std::unique_ptr<char[]>> stacks_;
  std::deque<Coroutine> coroutines_;
  std::vector<Coroutine*> idle_;
  Coroutine host_{.started = true};
  Coroutine* active_ = &host_;
  Coroutine* previous_ = nullptr;
};

}  // namespace

void abort_with(const char* message) {
  std::fprintf(stderr, "CUDA emulation: %s\n", message);
  std::abort();
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > kMostThreads || block.z > 64 || grid.x > INT32_MAX ||
      grid.y > 65535 || grid.z > 65535) {
    throw std::runtime_error("CUDA emulation: invalid configuration argument");
  }
  if (std::getenv("TORCH_EXT_DRY_RUN") != nullptr) return;  // see cards.py
  Scheduler::instance().run_grid(grid, block, kernel);
}

int lane() {
  return Scheduler::instance().lane();
}

int thread_in_block() {
  return Scheduler::instance().thread();
}

void sleep_among(Sleepers& sleepers) {
  Scheduler::instance().sleep_among(sleepers);
}

void wake(Sleepers& sleepers) {
  Scheduler::instance().wake(sleepers);
}

int count_in_block(bool vote) {
  return Scheduler::instance().count_in_block(vote);
}

const WarpValues& exchange_in_warp(unsigned mask, uint64_t value) {
  return Scheduler::instance().exchange_in_warp(mask, value);
}

}  // namespace torch_ext::emulation
