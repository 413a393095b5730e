// A sweep's own memory, and the prefetching of what it will need next.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>

#include "core/block_cache.h"
#include "core/kernel.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// Aligned, uninitialised arrays that live as long as this does. For one thread's use.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    const int64_t bytes = round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return static_cast<T*>(arrays_.emplace_back(block_cache()->allocate(bytes)).get());
  }

  template <class T>
  T* take_if(bool needed, int64_t count) {
    return needed ? take<T>(count) : nullptr;
  }

 private:
  c10::SmallVector<c10::DataPtr, 64> arrays_;
};

// Up to three ranges of memory, of which a GEMM prefetches one address in each step of its inner
// loop. So the traffic hides behind the arithmetic.
class Prefetcher {
 public:
  struct Run {
    const char* first;
    int64_t stride;
  };

  // Forgets the earlier ranges. The new ones will be spread over about this many steps.
  void restart(int64_t steps) {
    steps_ = std::max<int64_t>(steps, 1);
    bytes_ = 0;
    count_ = 0;
  }

  void add(const void* first, int64_t bytes) {
    if (first == nullptr || bytes <= 0) return;
    ranges_.at(count_++) = {static_cast<const char*>(first), bytes};
    bytes_ += bytes;
    stride_ = std::min(kCacheLine, ceil_div(bytes_, steps_));
  }

  // The addresses for the next steps, or `idle` for each if none are left.
  Run advance(int64_t steps, const void* idle) {
    if (count_ == 0) return {static_cast<const char*>(idle), 0};
    auto& [first, bytes] = ranges_[count_ - 1];
    const Run run{first, stride_};
    first += steps * stride_;
    bytes -= steps * stride_;
    if (bytes <= 0) --count_;
    return run;
  }

 private:
  std::array<std::pair<const char*, int64_t>, 3> ranges_{};
  int64_t count_ = 0;
  int64_t steps_ = 1;
  int64_t bytes_ = 0;
  int64_t stride_ = 0;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
