// The handles of collectives that have been started.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <exception>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace torch_ext::shm {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

class Work final : public c10d::Work {
 public:
  Work(int rank, const char* name, Tensors outputs)
      : c10d::Work(rank, c10d::OpType::UNKNOWN, (std::string("shm:") + name).c_str()),
        outputs_(std::move(outputs)) {}

  Tensors result() override {
    TORCH_CHECK(isCompleted(), "shm: expected wait() to be called before result()");
    return outputs_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    const auto outcome = [](const c10::ivalue::Future& done) {
      using c10d::WorkResult;
      return c10::IValue(
          static_cast<int64_t>(done.hasError() ? WorkResult::COMM_ERROR : WorkResult::SUCCESS));
    };
    return future_->then(outcome, c10::IntType::get());
  }

  void complete(const std::exception_ptr& error) {
    if (error) {
      future_->setError(error);
    } else {
      future_->markCompleted(outputs_);
    }
    finish(error);
  }

 private:
  Tensors outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

// What a barrier has to wait for. It keeps no work alive.
class StartedWork {
 public:
  void add(const WorkPtr& work) {
    const std::scoped_lock lock(mutex_);
    // Pruning only when the list is full keeps the cost of a call constant.
    if (started_.size() == started_.capacity()) {
      std::erase_if(started_, [](const auto& weak) { return weak.expired(); });
      started_.reserve(2 * started_.size());
    }
    started_.emplace_back(work);
  }

  std::vector<WorkPtr> take_unfinished() {
    std::unique_lock lock(mutex_);
    const auto started = std::exchange(started_, {});
    lock.unlock();
    std::vector<WorkPtr> unfinished;
    for (const auto& weak : started) {
      WorkPtr work = weak.lock();
      if (work && !work->isCompleted()) unfinished.push_back(std::move(work));
    }
    return unfinished;
  }

 private:
  std::mutex mutex_;
  std::vector<c10::weak_intrusive_ptr<c10d::Work>> started_;
};

}  // namespace torch_ext::shm
