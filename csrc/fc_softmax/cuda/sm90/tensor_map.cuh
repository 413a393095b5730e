// What Hopper's kernels need of the host: a Stream with descriptions of its matrices for TMA.
#pragma once

#include "fc_softmax/cuda/fused/tile.cuh"
#include "fc_softmax/cuda/sm90/ptx.cuh"

namespace torch_ext::fc_softmax::fused::sm90 {

// In boxes of `box_rows` x 64 entries. Outside the matrix, it loads zeros and stores
// nothing.
inline CUtensorMap make_tensor_map(const void* data, int64_t rows, int64_t columns,
                                   int64_t row_stride, uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
#else
    check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)};
  const cuuint64_t stride = row_stride * 2;
  const cuuint32_t box[] = {kPanelFeatures, box_rows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &stride, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("torch_ext: the driver refused a tensor map");
  }
  return map;
}

struct MappedStream : Stream {
  explicit MappedStream(const Stream& stream)
      : Stream(stream),
        streamed_map(make_tensor_map(streamed, streamed_count, features, features, kTile)) {
    if (out != nullptr) out_map = make_tensor_map(out, held_count, streamed_count, out_stride, 16);
  }

  CUtensorMap streamed_map;
  CUtensorMap out_map{};
};

}  // namespace torch_ext::fc_softmax::fused::sm90
