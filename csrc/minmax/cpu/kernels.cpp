// Threads take the tiles of plan.h, and hand their lines to the loops of lines.h.
#include "cpu/parallel.h"
#include "minmax/cpu/sums.h"

namespace torch_ext {
namespace minmax {
namespace {

using LineKernel = void (*)(const Lines&);

// Runs tiles on one thread, and owns its buffers for the inputs.
class TileWorker {
 public:
  TileWorker(const Plan& plan, int element_bytes, LineKernel kernel)
      : plan_(plan), element_bytes_(element_bytes), kernel_(kernel), step_dim_(plan.line_dims) {
    lines_.streams = plan.streams;
    while (step_dim_ + 1 < plan.args.dims && plan.tile[step_dim_] == 1) ++step_dim_;
    for (int index = 0; index < kOperands; ++index) {
      lines_.access[index] = plan.operands[index].access;
      if (step_dim_ < plan.args.dims) lines_.strides[index] = stride_bytes(index, step_dim_);
    }
  }

  // A gradient that is summed goes to its entry of `sums`.
  void process(const Tile& tile, std::array<void*, 2> sums = {}) {
    for (const int input : {kX, kY, kGrad}) {
      if (lines_.access[input] != Access::kAbsent) lines_.data[input] = fetch(input, tile);
    }
    const int64_t offset = tile.offset(plan_.result_strides.data()) * element_bytes_;
    for (const int side : {kX, kY}) {
      const bool dense = lines_.access[kFirstOutput + side] == Access::kDense;
      lines_.data[kFirstOutput + side] = dense
                                             ? static_cast<char*>(plan_.args.outputs[side]) + offset
                                             : static_cast<char*>(sums[side]);
    }
    lines_.length = product(plan_.line_dims, tile.extents.data());
    lines_.count = step_dim_ < tile.dims ? tile.extents[step_dim_] : 1;
    loop_over_lines(tile, tile.dims - 1, lines_);
  }

 private:
  int64_t stride_bytes(int operand, int dim) const {
    return plan_.operands[operand].strides[dim] * plan_.operands[operand].bytes;
  }

  // An input's tile, in the tensor or in its buffer.
  char* fetch(int input, const Tile& tile) {
    const Input& tensor = plan_.args.inputs[input];
    const Operand& operand = plan_.operands[input];
    char* source = static_cast<char*>(const_cast<void*>(tensor.data)) +
                   tile.offset(tensor.strides) * element_bytes_;
    if (operand.access != Access::kBuffered) return source;
    if (!buffered_[input].covers(source, tile)) {
      const Extents extents = without(tile.extents, operand.skipped);
      copy(make_loops(tile.dims, extents.data(), operand.strides.data(), tensor.strides),
           element_bytes_, buffers_[input], source);
      buffered_[input] = {source, tile.extents};
    }
    return buffers_[input];
  }

  // The loops around the kernel, from `dim` inwards.
  void loop_over_lines(const Tile& tile, int dim, Lines lines) const {
    if (dim <= step_dim_) return kernel_(lines);
    for (int64_t step = 0; step < tile.extents[dim]; ++step) {
      loop_over_lines(tile, dim - 1, lines);
      for (int index = 0; index < kOperands; ++index) lines.data[index] += stride_bytes(index, dim);
    }
  }

  const Plan& plan_;
  int element_bytes_;
  LineKernel kernel_;
  int step_dim_;  // along which the kernel itself steps from line to line
  Lines lines_{};
  BufferedRegion buffered_[kFirstOutput];
  alignas(64) char buffers_[kFirstOutput][kBufferBytes];
};

void run_tiles(const Plan& plan, int element_bytes, LineKernel kernel) {
  const Grid tiles(plan.args.dims, plan.args.sizes, plan.tile, plan.order);
  parallel_for(tiles.size(), plan.work, [&](int64_t begin, int64_t end) {
    TileWorker worker(plan, element_bytes, kernel);
    for (int64_t index = begin; index < end; ++index) worker.process(tiles[index]);
    if (plan.streams) end_streaming();
  });
}

template <class T>
void run_blocks(const Plan& plan, LineKernel kernel) {
  const int dims = plan.args.dims;
  const Grid blocks(dims, plan.args.sizes, plan.block, plan.order);
  const SummedGradient<T> gradients[] = {{plan, blocks, kX}, {plan, blocks, kY}};
  parallel_for(blocks.size(), plan.work, [&](int64_t begin, int64_t end) {
    TileWorker worker(plan, sizeof(T), kernel);
    ThreadSums<T> sums[] = {{plan, gradients[kX], kX}, {plan, gradients[kY], kY}};
    for (int64_t index = begin; index < end; ++index) {
      const Tile block = blocks[index];
      const Grid tiles(dims, block.extents.data(), plan.tile, plan.order);
      for (ThreadSums<T>& of_side : sums) of_side.begin_block();
      for (int64_t at = 0, count = tiles.size(); at < count; ++at) {
        Tile tile = tiles[at];
        const std::array targets{sums[kX].target(tile), sums[kY].target(tile)};
        for (int dim = 0; dim < dims; ++dim) tile.origin[dim] += block.origin[dim];
        worker.process(tile, targets);
      }
      for (ThreadSums<T>& of_side : sums) of_side.end_block(block);
    }
    if (plan.streams) end_streaming();
  });
  for (const SummedGradient<T>& gradient : gradients) gradient.finish();
}

template <class T, bool kBackward>
void run(const Args& args) {
  const Plan plan(args, sizeof(T), sizeof(Accumulator<T>));
  if constexpr (kBackward) {
    constexpr bool kCanSplit = !std::is_integral_v<T>;
    const LineKernel kernel =
        args.split_ties ? backward_lines<T, kCanSplit> : backward_lines<T, false>;
    args.summed == kNone ? run_tiles(plan, sizeof(T), kernel) : run_blocks<T>(plan, kernel);
  } else {
    run_tiles(plan, sizeof(T), args.maximum ? forward_lines<T, true> : forward_lines<T, false>);
  }
}

}  // namespace
}  // namespace minmax

template <>
void cpu_kernel<kIsa>(const minmax::Args& args) {
  minmax::dispatch(args, [&]<class T>(T, auto backward) { minmax::run<T, backward>(args); });
}

}  // namespace torch_ext
