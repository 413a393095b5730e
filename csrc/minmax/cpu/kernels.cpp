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
      : plan_(plan), element_bytes_(element_bytes), kernel_(kernel) {
    lines_.streams = plan.bytes >= kStreamedBytes;
    for (int dim = plan.line_dims; dim < plan.args.dims; ++dim) {
      if (plan.tile[dim] > 1) outer_dims_[outer_count_++] = dim;
    }
    for (int index = 0; index < kOperands; ++index) {
      const Operand& operand = plan.operands[index];
      lines_.access[index] = operand.access;
      set_strides(index, operand.strides, operand.access == Access::kAbsent ? 0 : element_bytes);
    }
  }

  TileWorker(const TileWorker&) = delete;
  TileWorker& operator=(const TileWorker&) = delete;
  ~TileWorker() {
    if (lines_.streams) end_streaming();
  }

  void set_strides(int index, const Extents& strides, int bytes) {
    for (int outer = 0; outer < outer_count_; ++outer) {
      (outer == 0 ? lines_.strides : strides_[outer])[index] = strides[outer_dims_[outer]] * bytes;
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
    lines_.count = outer_count_ == 0 ? 1 : tile.extents[outer_dims_[0]];
    loop_over_lines(tile, outer_count_ - 1);
  }

 private:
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

  // The loops around the kernel, which itself steps along the first of the outer dimensions.
  void loop_over_lines(const Tile& tile, int outer) {
    if (outer <= 0) return kernel_(lines_);
    const int64_t count = tile.extents[outer_dims_[outer]];
    const auto advance = [&](int64_t steps) {
      for (int index = 0; index < kOperands; ++index) {
        lines_.data[index] += steps * strides_[outer][index];
      }
    };
    for (int64_t step = 0; step < count; ++step, advance(1)) loop_over_lines(tile, outer - 1);
    advance(-count);
  }

  const Plan& plan_;
  int element_bytes_;
  LineKernel kernel_;
  int outer_count_ = 0;
  int outer_dims_[kMaxDims];
  int64_t strides_[kMaxDims][kOperands];  // in bytes, along the outer dimensions but the first
  Lines lines_{};
  BufferedRegion buffered_[kFirstOutput];
  alignas(64) char buffers_[kFirstOutput][kBufferBytes];
};

void run_tiles(const Plan& plan, int element_bytes, LineKernel kernel) {
  const Grid tiles(plan.args.dims, plan.args.sizes, plan.tile, plan.order);
  parallel_for(tiles.size(), plan.work, [&](int64_t begin, int64_t end) {
    TileWorker worker(plan, element_bytes, kernel);
    for (int64_t index = begin; index < end; ++index) worker.process(tiles[index]);
  });
}

template <class T>
void run_blocks(const Plan& plan, LineKernel kernel) {
  const int dims = plan.args.dims;
  const Extents extents = plan.block();
  const Grid blocks(dims, plan.args.sizes, extents, plan.order);
  const SummedGradient<T> gradients[] = {{plan, extents, blocks, kX}, {plan, extents, blocks, kY}};
  parallel_for(blocks.size(), plan.work, [&](int64_t begin, int64_t end) {
    TileWorker worker(plan, sizeof(T), kernel);
    ThreadSums<T> thread_sums[] = {{plan, gradients[kX], kX}, {plan, gradients[kY], kY}};
    const auto for_each_sum = [&](const auto& body) {
      for (const int side : {kX, kY}) {
        if (plan.sums(side)) body(side);
      }
    };
    for_each_sum([&](int side) {
      const Operand& operand = plan.operands[kFirstOutput + side];
      operand.access == Access::kBuffered
          ? worker.set_strides(kFirstOutput + side, operand.strides, sizeof(Accumulator<T>))
          : worker.set_strides(kFirstOutput + side, gradients[side].total_strides,
                               sizeof(Total<T>));
    });
    for (int64_t index = begin; index < end; ++index) {
      const Tile block = blocks[index];
      const Grid tiles(dims, block.extents.data(), plan.tile, plan.order);
      for_each_sum([&](int side) { thread_sums[side].begin_block(); });
      for (int64_t at = 0, count = tiles.size(); at < count; ++at) {
        Tile tile = tiles[at];
        std::array<void*, 2> sums{};
        for_each_sum([&](int side) { sums[side] = thread_sums[side].target(tile); });
        for (int dim = 0; dim < dims; ++dim) tile.origin[dim] += block.origin[dim];
        worker.process(tile, sums);
      }
      for_each_sum([&](int side) { thread_sums[side].end_block(block); });
    }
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
