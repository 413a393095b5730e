// The tensor memory accelerator (TMA), which copies between global and shared memory, and the part
// of the driver that describes a matrix to it. Only matrices of 16-bit elements are modelled.
#pragma once

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(performance-enum-size): the driver's names and values.
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum CUtensorMapDataType { CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1 };
enum CUtensorMapInterleave { CU_TENSOR_MAP_INTERLEAVE_NONE };
enum CUtensorMapL2promotion { CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2 };
enum CUtensorMapFloatOOBfill { CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
enum CUtensorMapSwizzle {
  CU_TENSOR_MAP_SWIZZLE_NONE,
  CU_TENSOR_MAP_SWIZZLE_32B,
  CU_TENSOR_MAP_SWIZZLE_64B,
  CU_TENSOR_MAP_SWIZZLE_128B,
};
// NOLINTEND(performance-enum-size)

struct CUtensorMap {
  std::byte* data;
  int64_t columns, rows;
  uint64_t row_bytes;
  uint32_t box_columns, box_rows;
  uint32_t swizzle_width;  // one chunk where there is no swizzle
};

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill);

namespace torch_ext::emulation::tma {

// Outside the matrix, a box reads zeros and writes nothing.
void tma_load_2d(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t mbarrier);
void tma_store_2d(const CUtensorMap& map, int column, int row, uint32_t from);
void tma_load_1d(uint32_t to, const void* from, uint32_t bytes, uint32_t mbarrier);
void check_range(const void* global, uint32_t bytes);

// A thread's stores are carried out when it waits for them.
void finish_stores();
bool has_stores();

// The TMA sees a thread's own writes to shared memory only after its fence.
void note_shared_write();
void fence();

}  // namespace torch_ext::emulation::tma
