#include "mma.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <vector>

#include "block.h"

namespace torch_ext::emulation::mma {
namespace {

struct Copy {
  uint32_t to;
  const void* from;  // null for zeros
};

struct Queue {
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

std::array<Queue, kMaxThreads> queues;

// Calls body(each lane's operands) once for the warp.
template <class Operands, class Body>
void for_warp(const Operands& operands, const Body& body) {
  struct Offer {
    const Operands* operands;
    bool served = false;
  } own{&operands};
  const WarpValues& offers = exchange_in_warp(~0U, std::bit_cast<uint64_t>(&own));
  if (own.served) return;
  require(offers.lanes == ~0U, "a lane misses an instruction for the whole warp");
  std::array<Operands, kLanes> lanes;
  for (int lane = 0; lane < kLanes; ++lane) {
    auto* offer = std::bit_cast<Offer*>(offers.values[lane]);
    lanes[lane] = *offer->operands;
    offer->served = true;
  }
  body(lanes);
}

struct Product {
  float* d;
  const uint32_t* a;
  const uint32_t* b;
};

// A register has two neighbouring depths of one row of a, or of one column of b. Four lanes share
// eight depths.
template <class T>
void multiply_lanes(const std::array<Product, kLanes>& lanes) {
  const auto value = [](uint32_t pair, int depth) {
    return float(T(pair >> depth % 2 * 16 & 0xffff, T::from_bits()));
  };
  float b[16][8];
  for (int depth = 0; depth < 16; ++depth) {
    for (int column = 0; column < 8; ++column) {
      b[depth][column] = value(lanes[4 * column + depth % 8 / 2].b[depth / 8], depth);
    }
  }
  for (int row = 0; row < 16; ++row) {
    const Product* quad = &lanes[row % 8 * 4];
    const int half = row / 8;
    float sums[8] = {};
    for (int depth = 0; depth < 16; ++depth) {
      const float a = value(quad[depth % 8 / 2].a[depth / 8 * 2 + half], depth);
      for (int column = 0; column < 8; ++column) sums[column] += a * b[depth][column];
    }
    for (int column = 0; column < 8; ++column) {
      quad[column / 2].d[2 * half + column % 2] += sums[column];
    }
  }
}

}  // namespace

void cp_async(uint32_t to, const void* from, bool exists) {
  require(std::bit_cast<uintptr_t>(from) % kChunk == 0, "a misaligned cp.async");
  poison_shared(to, kChunk);
  queues[thread_in_block()].uncommitted.push_back({to, exists ? from : nullptr});
}

void cp_async_commit() {
  Queue& queue = queues[thread_in_block()];
  queue.groups.emplace_back().swap(queue.uncommitted);
}

void cp_async_wait(int groups_still_running) {
  static constexpr std::byte kZeros[kChunk] = {};
  static const volatile size_t bytes = kChunk;  // an inlined memcpy would escape the sanitizer
  auto& groups = queues[thread_in_block()].groups;
  for (; std::ssize(groups) > groups_still_running; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memcpy(shared_at(copy.to, kChunk, kChunk), copy.from ? copy.from : kZeros, bytes);
    }
  }
}

bool has_copies() {
  const Queue& queue = queues[thread_in_block()];
  return !queue.uncommitted.empty() || !queue.groups.empty();
}

void ldmatrix(uint32_t* matrices, uint32_t row, bool transposed) {
  struct Load {
    uint32_t* matrices;
    uint32_t row;
  };
  for_warp(Load{matrices, row}, [&](const std::array<Load, kLanes>& lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t values[8][8];
      for (int index = 0; index < 8; ++index) {
        std::memcpy(values[index], shared_at(lanes[8 * matrix + index].row, kChunk, kChunk),
                    kChunk);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto at = [&](int column) -> uint32_t {
          return transposed ? values[column][lane / 4] : values[lane / 4][column];
        };
        lanes[lane].matrices[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

void multiply(float* d, const uint32_t* a, const uint32_t* b, bool bfloat16) {
  for_warp(Product{d, a, b}, bfloat16 ? multiply_lanes<c10::BFloat16> : multiply_lanes<c10::Half>);
}

}  // namespace torch_ext::emulation::mma
