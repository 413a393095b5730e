// How the CPU kernel cuts a shape and reaches each operand. None of it depends on the number of
// threads, so neither do the sums.
//
// - A line is one pass of the innermost loop: the first `line_dims` dimensions of a tile.
// - A tile is the lines for which the buffers are filled once. Threads take tiles.
// - A block is the tiles whose totals one thread holds at once. Threads take blocks instead where
//   a gradient is summed (sums.h).
//
// A set of dimensions is an unsigned, with a bit for each.
#pragma once

#include "cpu/grid.h"
#include "minmax/cpu/tuning.h"
#include "minmax/kernels.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

using namespace cpu;

// The inputs, then the outputs.
constexpr int kFirstOutput = 3, kOperands = 5;

// How the innermost loop reaches an operand.
enum class Access : uint8_t {
  kAbsent,
  kDense,
  kConstant,  // one value of an input, or one total of a gradient
  kBuffered,  // a dense copy of an input, or a gradient's running sums, one for each element
};

struct Operand {
  Access access = Access::kAbsent;
  Extents strides;         // from line to line: in the tensor, its buffer or its totals
  int bytes = 0;           // of one element there
  unsigned broadcast = 0;  // the set of dimensions along which it is broadcast
  unsigned skipped = 0;    // those of them that its buffer lacks
};

struct Plan {
  // `widened_bytes` is an element's size while it is computed on.
  Plan(const Args& args, int element_bytes, int widened_bytes);

  const Args& args;
  Operand operands[kOperands];
  Extents result_strides;
  bool streams;      // dense outputs bypass the cache
  int64_t work = 0;  // as parallel_for() measures it
  Extents tile = kOnes;
  Extents block;  // only where a gradient is summed
  int line_dims = 1;
  Order order = kMemoryOrder;  // of tiles

 private:
  void choose_tile(int element_bytes, int64_t capacity);
  void choose_line(int element_bytes, int widening);
  void choose_access(int element_bytes, int widened_bytes);
  void choose_order();
  void choose_block();
  Access access_of(int input, int dims) const;  // for lines of `dims` dimensions
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
