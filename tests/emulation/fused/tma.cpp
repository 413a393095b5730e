#include "tma.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <vector>

#include "block.h"

namespace torch_ext::emulation::tma {
namespace {

constexpr uint32_t kElement = 2;  // bytes

struct Box {
  CUtensorMap map;
  int column, row;
  uint32_t shared;

  uint32_t row_bytes() const { return map.box_columns * kElement; }
  uint32_t bytes() const { return map.box_rows * row_bytes(); }

  // Calls copy(shared, global, bytes) for each chunk, with the bytes that are inside the matrix.
  template <class Copy>
  void for_each_chunk(const Copy& copy) const {
    require(shared % 128 == 0, "a box in shared memory must start at a multiple of 128 bytes");
    require(row >= 0 && column >= 0 && column * kElement % kChunk == 0,
            "a box must start inside its matrix, at a multiple of 16 bytes");
    for (uint32_t offset = 0; offset < bytes(); offset += kChunk) {
      const int64_t at_row = int64_t{row} + offset / row_bytes();
      const int64_t at_byte = int64_t{column} * kElement + offset % row_bytes();
      const int64_t left = at_row < map.rows ? map.columns * kElement - at_byte : 0;
      copy(shared_at(swizzled(shared + offset, map.swizzle_width), kChunk, kChunk),
           map.data + at_row * map.row_bytes + at_byte, std::clamp<int64_t>(left, 0, kChunk));
    }
  }
};

std::array<std::vector<Box>, kMaxThreads> stores;
std::bitset<kMaxThreads> unfenced;

// Through a pointer, or the compiler would inline it out of AddressSanitizer's sight.
void* (*const volatile checked_memcpy)(void*, const void*, size_t) = std::memcpy;

}  // namespace

void tma_load_2d(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t mbarrier) {
  const Box box{map, column, row, to};
  start_load(to, box.bytes(), mbarrier, [box] {
    box.for_each_chunk([](std::byte* shared, const std::byte* global, size_t inside) {
      std::fill_n(shared, kChunk, std::byte{0});
      checked_memcpy(shared, global, inside);
    });
  });
}

void tma_store_2d(const CUtensorMap& map, int column, int row, uint32_t from) {
  for (int other = 0; other < kLanes; ++other) {
    require(!unfenced[thread_in_block() - lane() + other],
            "a warp's writes to shared memory need a fence before the TMA reads them");
  }
  stores[thread_in_block()].push_back({map, column, row, from});
}

void tma_load_1d(uint32_t to, const void* from, uint32_t bytes, uint32_t mbarrier) {
  check_range(from, bytes);
  start_load(to, bytes, mbarrier,
             [=] { checked_memcpy(shared_at(to, bytes, kChunk), from, bytes); });
}

void check_range(const void* global, uint32_t bytes) {
  require(reinterpret_cast<uintptr_t>(global) % kChunk == 0 && bytes % kChunk == 0,
          "a bulk copy's address and size must be multiples of 16 bytes");
}

void finish_stores() {
  std::vector<Box>& boxes = stores[thread_in_block()];
  for (const Box& box : boxes) {
    box.for_each_chunk([](const std::byte* shared, std::byte* global, size_t inside) {
      checked_memcpy(global, shared, inside);
    });
  }
  boxes.clear();
}

bool has_stores() {
  return !stores[thread_in_block()].empty();
}

void note_shared_write() {
  unfenced.set(thread_in_block());
}

void fence() {
  unfenced.reset(thread_in_block());
}

}  // namespace torch_ext::emulation::tma

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType /*type*/, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  using namespace torch_ext::emulation;
  require(rank == 2 && steps[0] == 1 && steps[1] == 1, "only dense boxes of matrices are modelled");
  const uint32_t width = kChunk << swizzle;
  const uint32_t box_row_bytes = box[0] * tma::kElement;
  bool valid = reinterpret_cast<uintptr_t>(data) % kChunk == 0 && strides[0] % kChunk == 0 &&
               strides[0] < uint64_t{1} << 40 && box_row_bytes % kChunk == 0 &&
               (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box_row_bytes <= width);
  for (const int dim : {0, 1}) {
    valid &= sizes[dim] > 0 && sizes[dim] <= uint64_t{1} << 32 && box[dim] > 0 && box[dim] <= 256;
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box_row_bytes == width,
          "only boxes as wide as their swizzle are modelled");
  *map = {.data = static_cast<std::byte*>(data),
          .columns = static_cast<int64_t>(sizes[0]),
          .rows = static_cast<int64_t>(sizes[1]),
          .row_bytes = strides[0],
          .box_columns = box[0],
          .box_rows = box[1],
          .swizzle_width = width};
  return CUDA_SUCCESS;
}
