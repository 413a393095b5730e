// Output channel `member * groups + group` is channel `group * group_size + member` of the inputs.
#pragma once

#include "core/kernel.h"

namespace torch_ext {
namespace shuffle {

// The CPU sees tensors as samples, channels and pixels, with any strides. It lists these three
// dimensions as the outputs lie, from the innermost out.
constexpr int kDims = 3;

struct View {
  char* data;
  int64_t channels;
  int64_t strides[kDims];  // in elements
};

struct CpuArgs {
  int element_bytes;
  int64_t groups, group_size;
  int64_t first_channel;  // of the outputs
  int channel_dim;
  int64_t sizes[kDims];  // the channels are the two outputs'
  View inputs[2];
  View outputs[2];  // dense neighbours; only the second may be empty
};

// A GPU sees tensors as [rows, channels, plane] arrays of opaque words. In the contiguous format a
// row is a sample; in channels_last it is a pixel, and a plane is one word.
struct Input {
  const char* data;
  int64_t channels;
  int64_t row_stride, channel_stride, plane_stride;  // in bytes
};

// Dense, and aligned to 16 bytes.
struct Output {
  char* data;
  int64_t first_channel, channels;
};

struct CudaArgs {
  int64_t rows, plane;
  int word_bytes;  // 1, 2, 4, 8 or 16; divides the inputs' addresses and strides
  int64_t groups, group_size;
  Input inputs[2];
  Output outputs[2];  // neighbours; only the second may be empty
};

struct alignas(16) Word128 {
  uint64_t halves[2];
};

}  // namespace shuffle

TE_DECLARE_CPU_KERNEL(shuffle::CpuArgs);
TE_DECLARE_CUDA_KERNEL(shuffle::CudaArgs);

}  // namespace torch_ext
