// Division by a value fixed for a whole launch, as a product and a shift: GPUs have no divider.
#pragma once

#include <bit>

#include "core/kernel.h"

namespace torch_ext {

class Divider {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divider() = default;
  explicit Divider(int64_t divisor)
      : divisor_(divisor), shift_(std::bit_width(static_cast<uint64_t>(divisor - 1))) {
    const Wide excess = (Wide{1} << shift_) - divisor;
    multiplier_ = (excess << 64) / divisor + 1;
  }

  TE_HOST_DEVICE int64_t divisor() const { return divisor_; }

  // Exact for every value >= 0.
  TE_HOST_DEVICE Result divide(int64_t value) const {
    const uint64_t bits = value;
    const uint64_t high = Wide{bits} * multiplier_ >> 64;
    const auto quotient = static_cast<int64_t>((high + bits) >> shift_);
    return {quotient, value - quotient * divisor_};
  }

 private:
  using Wide = unsigned __int128;

  int64_t divisor_ = 1;
  uint64_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace torch_ext
