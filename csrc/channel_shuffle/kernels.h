#pragma once

#include "core/kernel.h"

namespace torch_ext {
namespace shuffle {

// Tensors are seen as [rows, channels, plane] arrays of opaque words. In the contiguous format a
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

struct Args {
  int64_t rows, plane;
  int word_bytes;  // 1, 2, 4, 8 or 16; divides the inputs' addresses and strides
  int64_t groups, group_size;
  Input inputs[2];
  Output outputs[2];  // neighbours; only the second may be empty
};

struct alignas(16) Word128 {
  uint64_t halves[2];
};

// Calls body(Word{}).
template <class Body>
void dispatch_word(int bytes, const Body& body) {
  switch (bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Word128{});
  }
}

}  // namespace shuffle

TE_DECLARE_KERNEL(shuffle::Args);

}  // namespace torch_ext
