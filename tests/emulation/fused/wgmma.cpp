#include "wgmma.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <cstring>
#include <deque>
#include <vector>

#include "block.h"

namespace torch_ext::emulation::wgmma {
namespace {

constexpr int kRows = 16;  // of a warp
constexpr int kDepth = 16;
constexpr int kPerChunk = kChunk / sizeof(uint16_t);

struct Queue {
  std::vector<Product> uncommitted;
  std::deque<std::vector<Product>> groups;
  bool fenced = false;
};

std::array<Queue, kMaxThreads> queues;

// A matrix descriptor, as the PTX manual lays it out.
struct Layout {
  explicit Layout(uint64_t bits)
      : start(field(bits, 0)),
        leading(field(bits, 16)),
        stride(field(bits, 32)),
        width(std::array{kChunk, 128U, 64U, 32U}[bits >> 62]) {
    require((bits & ~0xc000'3fff'3fff'3fffU) == 0,
            "a descriptor has reserved bits, or a base offset, which is not modelled");
  }

  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) * kChunk; }

  // The chunk with eight depths of one column.
  uint32_t along_depth(uint32_t column, uint32_t depth) const {
    const uint32_t next_chunk = width == kChunk ? leading : kChunk;
    return swizzled(start + column % 8 * width + column / 8 * stride + depth / 8 * next_chunk,
                    width);
  }

  // The chunk with eight columns at one depth.
  uint32_t along_columns(uint32_t column, uint32_t depth) const {
    require(width > kChunk, "a transposed operand without a swizzle is not modelled");
    const uint32_t byte = column * sizeof(uint16_t);
    return swizzled(
        start + byte % width + byte / width * leading + depth % 8 * width + depth / 8 * stride,
        width);
  }

  uint32_t start, leading, stride;
  uint32_t width;  // of a swizzled row; one chunk where there is no swizzle
};

using Right = float[kDepth][kMaxColumns];

template <class T>
void read_right(const Product& product, Right& b) {
  const Layout layout(product.b);
  const bool transposed = product.transposed;
  for (int column = 0; column < product.columns; column += transposed ? kPerChunk : 1) {
    for (int depth = 0; depth < kDepth; depth += transposed ? 1 : kPerChunk) {
      const uint32_t address =
          transposed ? layout.along_columns(column, depth) : layout.along_depth(column, depth);
      T chunk[kPerChunk];
      std::memcpy(chunk, shared_at(address, kChunk, kChunk), kChunk);
      for (int i = 0; i < kPerChunk; ++i) {
        (transposed ? b[depth][column + i] : b[depth + i][column]) = chunk[i];
      }
    }
  }
}

// A row is spread over four lanes, two columns in eight to each, and a lane has rows r and r + 8.
template <class T>
void multiply(const std::array<Product, kLanes>& lanes) {
  const Product& product = lanes[0];
  Right b;
  read_right<T>(product, b);
  for (int row = 0; row < kRows; ++row) {
    const Product* quad = &lanes[row % 8 * 4];
    const int half = row / 8;
    float sums[kMaxColumns] = {};
    for (int depth = 0; depth < kDepth; ++depth) {
      const uint32_t pair = quad[depth % 8 / 2].a[depth / 8 * 2 + half];
      const float a = T(pair >> depth % 2 * 16 & 0xffff, T::from_bits());
      for (int column = 0; column < product.columns; ++column) sums[column] += a * b[depth][column];
    }
    for (int column = 0; column < product.columns; ++column) {
      float& entry = quad[column % 8 / 2].d[column / 8 * 4 + 2 * half + column % 2];
      entry = product.accumulate ? entry + sums[column] : sums[column];
    }
  }
}

void finish_oldest_group(Queue* warp) {
  const size_t count = warp[0].groups.front().size();
  for (size_t index = 0; index < count; ++index) {
    std::array<Product, kLanes> lanes;
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = warp[lane].groups.at(0).at(index);
      require(lanes[lane].b == lanes[0].b, "a warp's lanes give different descriptors");
    }
    lanes[0].bfloat16 ? multiply<c10::BFloat16>(lanes) : multiply<c10::Half>(lanes);
  }
  for (int lane = 0; lane < kLanes; ++lane) warp[lane].groups.pop_front();
}

}  // namespace

void fence() {
  queues[thread_in_block()].fenced = true;
}

void start(const Product& product) {
  Queue& queue = queues[thread_in_block()];
  require(queue.fenced, "a product starts without a fence since the last wait");
  queue.uncommitted.push_back(product);
}

void commit() {
  Queue& queue = queues[thread_in_block()];
  queue.groups.emplace_back().swap(queue.uncommitted);
}

void wait(int groups_still_running) {
  exchange_in_warp(~0U, 0);
  Queue& queue = queues[thread_in_block()];
  // The first lane to go on does the work of all.
  while (std::ssize(queue.groups) > groups_still_running) finish_oldest_group(&queue - lane());
  queue.fenced = false;
}

bool has_products() {
  const Queue& queue = queues[thread_in_block()];
  return !queue.uncommitted.empty() || !queue.groups.empty();
}

}  // namespace torch_ext::emulation::wgmma
