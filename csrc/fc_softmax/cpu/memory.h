// A sweep's own memory, and the prefetching of what it will need next.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>

#include "core/block_cache.h"
#include "fc_softmax/matrix.h"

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
// loop. So the traffic hides behind the arithmetic. Scattered vectors are fetched a few cache lines
// at a time, between the steps.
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
    scattered_ = {};
  }

  // The first `count` rows of a matrix with row_ids.
  void add_scattered(const Matrix& matrix, int64_t count, int64_t row_bytes) {
    // A row may begin anywhere within a line.
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(matrix.data) | matrix.row_stride * matrix.element_bytes()) %
            kCacheLine ==
        0;
    const int64_t lines = ceil_div(row_bytes, kCacheLine) + (is_aligned ? 0 : 1);
    scattered_ = {matrix, count, lines};
  }

  void add(const void* first, int64_t bytes) {
    if (first == nullptr || bytes <= 0) return;
    ranges_.at(count_++) = {static_cast<const char*>(first), bytes};
    bytes_ += bytes;
    stride_ = std::min(kCacheLine, ceil_div(bytes_, steps_));
  }

  // The addresses for the next steps, or `idle` for each if none are left.
  Run advance(int64_t steps, const void* idle) {
    if (scattered_.row < scattered_.rows) fetch_scattered(steps);
    if (count_ == 0) return {static_cast<const char*>(idle), 0};
    auto& [first, bytes] = ranges_[count_ - 1];
    const Run run{first, stride_};
    first += steps * stride_;
    bytes -= steps * stride_;
    if (bytes <= 0) --count_;
    return run;
  }

 private:
  struct Scattered {
    Matrix matrix;
    int64_t rows = 0;
    int64_t lines = 0;  // of each
    int64_t row = 0;
    int64_t line = 0;
    int64_t credit = 0;
  };

  void fetch_scattered(int64_t steps) {
    Scattered& next = scattered_;
    for (next.credit += steps * next.rows * next.lines; next.credit > 0 && next.row < next.rows;) {
      const char* first = static_cast<const char*>(next.matrix.only(next.row).data);
      for (; next.credit > 0 && next.line < next.lines; next.credit -= steps_) {
        __builtin_prefetch(first + next.line++ * kCacheLine, 0, 2);
      }
      if (next.line < next.lines) return;
      next.line = 0;
      ++next.row;
    }
  }

  Scattered scattered_;
  std::array<std::pair<const char*, int64_t>, 3> ranges_{};
  int64_t count_ = 0;
  int64_t steps_ = 1;
  int64_t bytes_ = 0;
  int64_t stride_ = 0;
};

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
