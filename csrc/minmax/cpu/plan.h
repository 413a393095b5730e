// How the CPU kernel cuts a shape and reaches each operand. None of it depends on the number of
// threads, so neither do the sums.
//
// A *line* is a run of the result, made of the first `line_dims` dimensions. A *tile* is the lines
// that share one filling of the buffers. A *block* is the tiles whose sums a thread holds at once.
#pragma once

#include "cpu/grid.h"
#include "minmax/kernels.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

using namespace cpu;

constexpr int64_t kBufferBytes = 32 << 10;
constexpr int64_t kTotalsPerBlock = 16 << 10;

// The inputs, then the outputs.
constexpr int kFirstOutput = 3, kOperands = 5;

// What an operand is along a line.
enum class Form : uint8_t {
  kAbsent,
  kDense,
  kConstant,  // one value of an input, or one total of a gradient
  kBuffered,  // a dense copy of an input, or a gradient's running sums, one for each element
};

struct Operand {
  Form form = Form::kAbsent;
  Extents strides;       // from line to line: in the tensor or its buffer
  unsigned repeats = 0;  // the set of dimensions along which it is broadcast
  unsigned skipped = 0;  // those of them that its buffer lacks
};

struct Plan {
  // `widened_bytes` is an element's size while it is computed on.
  Plan(const Args& args, int element_bytes, int widened_bytes);

  bool sums(int side) const { return operands[kFirstOutput + side].repeats != 0; }

  // The blocks' extents, for a backward pass that sums.
  Extents block() const;

  const Args& args;
  Operand operands[kOperands];
  Extents result_strides;
  int64_t bytes;     // of the result
  int64_t work = 0;  // as parallel_for() measures it
  Extents tile = kOnes;
  int line_dims = 1;
  Order order = kMemoryOrder;  // of tiles

 private:
  void shape_tile(int element_bytes, int64_t capacity);
  void choose_line(int element_bytes, int widening);
  void place_operands();
  Form form_of(int input, int dims) const;
};

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
