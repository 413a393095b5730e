#include "minmax/cpu/plan.h"

#include <bit>
#include <span>

#include "cpu/tuning.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {
namespace {

constexpr unsigned first_dims(int count) {
  return (1U << count) - 1;
}

// Brings the dimensions of a bit set to the front.
Order put_first(int dims, Order order, unsigned chosen) {
  std::stable_partition(order.begin(), order.begin() + dims,
                        [&](int dim) { return chosen >> dim & 1; });
  return order;
}

}  // namespace

Plan::Plan(const Args& args, int element_bytes, int widened_bytes) : args(args) {
  const int64_t capacity = kBufferBytes / widened_bytes;
  const int64_t elements = pack_strides(args.dims, args.sizes, 0, result_strides.data());
  streams = elements * element_bytes >= kStreamedBytes;
  for (int dim = 0; dim < args.dims; ++dim) {
    for (const int input : {kX, kY, kGrad}) {
      operands[input].broadcast |= unsigned{args.inputs[input].strides[dim] == 0} << dim;
    }
    for (const int side : {kX, kY}) {
      if (args.summed != side && args.summed != kBoth) continue;
      operands[kFirstOutput + side].broadcast |= (args.broadcast[dim] >> side & 1U) << dim;
    }
  }
  choose_tile(element_bytes, capacity);
  choose_line(element_bytes, widened_bytes / element_bytes);
  choose_access(element_bytes, widened_bytes);
  choose_order();
  if (args.summed != kNone) choose_block();
  for (const Operand& operand : operands) {
    if (operand.access == Access::kAbsent) continue;
    work += elements * widened_bytes * (operand.access == Access::kBuffered ? 2 : 1);
  }
}

void Plan::choose_tile(int element_bytes, int64_t capacity) {
  const int dims = args.dims;
  // Sets room aside for `wanted` elements along a set of dimensions, before dimension 0 takes all.
  const auto reserve = [&](unsigned chosen, int64_t wanted) {
    for (int dim = 0; dim < dims; ++dim) {
      if ((chosen >> dim & 1) == 0) continue;
      const int64_t room = capacity / product(dims, tile.data()) * tile[dim];
      tile[dim] = std::max(tile[dim], std::min({args.sizes[dim], wanted, room}));
      wanted = ceil_div(wanted, tile[dim]);
    }
  };
  reserve(first_dims(dims), kTransposedExtent);
  bool transposes = false;
  for (const Input& input : args.inputs) {
    const int dim = transposed_dim(dims, input.strides);
    if (dim < 0) continue;
    reserve(1U << dim, kTransposedExtent);
    transposes = true;
  }
  if (args.summed == kBoth) {
    // Only one gradient's running sums carry over from tile to tile: see choose_order(). The
    // other's are flushed after each tile, and so should get several terms within it.
    const unsigned of_x = operands[kFirstOutput + kX].broadcast;
    reserve(of_x & 1 ? of_x : operands[kFirstOutput + kY].broadcast, kTermsPerTile);
  }
  if (!transposes) capacity = std::min(capacity, kTileBytes / element_bytes);
  grow(dims, args.sizes, capacity, kCacheLine / element_bytes, tile);
}

Access Plan::access_of(int input, int dims) const {
  if (args.inputs[input].data == nullptr) return Access::kAbsent;
  if ((~operands[input].broadcast & first_dims(dims)) == 0) return Access::kConstant;
  for (int dim = 0; dim < dims; ++dim) {
    if (args.inputs[input].strides[dim] != result_strides[dim]) return Access::kBuffered;
  }
  return Access::kDense;
}

// Adds dimensions to the line while that pays. A broadcast or strided input then needs a buffer.
void Plan::choose_line(int element_bytes, int widening) {
  const bool costly_ends = kIsa != Isa::AVX512 && args.inputs[kGrad].data != nullptr;
  const int64_t short_bytes = costly_ends ? kShortUnmaskedLineBytes : kShortLineBytes * widening;
  const auto joins_cheaply = [&](int input) {
    const int dims = line_dims + 1;
    if (access_of(input, dims) != Access::kBuffered ||
        access_of(input, line_dims) == Access::kBuffered) {
      return true;
    }
    int64_t uses = 1;
    for (int dim = 0; dim < args.dims; ++dim) {
      if ((operands[input].broadcast >> dim & 1) == 0) continue;
      uses *= dim < dims ? args.sizes[dim] / tile[dim] : args.sizes[dim];
    }
    return uses >= kUsesPerBuffer;
  };
  for (; line_dims < args.dims && tile[line_dims - 1] == args.sizes[line_dims - 1]; ++line_dims) {
    const int64_t line_bytes = result_strides[line_dims] * element_bytes;
    if (line_bytes < short_bytes) continue;
    if (line_bytes >= kLongLineBytes ||
        !std::ranges::all_of(std::array{kX, kY, kGrad}, joins_cheaply)) {
      break;
    }
  }
}

void Plan::choose_access(int element_bytes, int widened_bytes) {
  const unsigned line = first_dims(line_dims);
  for (int index = 0; index < kOperands; ++index) {
    Operand& operand = operands[index];
    if (index < kFirstOutput) {
      operand.access = access_of(index, line_dims);
      std::copy_n(args.inputs[index].strides, kMaxDims, operand.strides.begin());
    } else {
      const Access summed =
          (~operand.broadcast & line) == 0 ? Access::kConstant : Access::kBuffered;
      const bool wanted = args.outputs[index - kFirstOutput] != nullptr;
      operand.access = !wanted ? Access::kAbsent : operand.broadcast == 0 ? Access::kDense : summed;
      operand.strides = result_strides;
    }
    if (operand.access != Access::kAbsent) operand.bytes = element_bytes;
    if (operand.access != Access::kBuffered) continue;
    if (index >= kFirstOutput) operand.bytes = widened_bytes;
    operand.skipped = operand.broadcast & ~line;
    pack_strides(args.dims, tile.data(), operand.skipped, operand.strides.data());
  }
}

// Tiles that use the same contents of a buffer follow each other. Only one operand can have that.
// Running sums gain most, and of two gradients, the one that has few terms within a tile.
void Plan::choose_order() {
  const int favoured = operands[kFirstOutput + kX].broadcast & 1 ? kY : kX;
  for (const int index : {kFirstOutput + favoured, kFirstOutput + 1 - favoured, kX, kY, kGrad}) {
    if (operands[index].access != Access::kBuffered || operands[index].broadcast == 0) continue;
    order = put_first(args.dims, order, operands[index].broadcast);
    break;
  }
}

void Plan::choose_block() {
  const Grid tiles(args.dims, args.sizes, tile);
  // Threads want many blocks. But blocks that add to the same total each write a partial one.
  const int64_t blocks = std::max(std::min<int64_t>(tiles.size() / 4, 4), tiles.size() / 24);
  int64_t tiles_left =
      ceil_div(tiles.size(), std::bit_floor<uint64_t>(std::clamp<int64_t>(blocks, 1, 128)));
  const std::span gradients(operands + kFirstOutput, 2);
  const Order preferred =
      put_first(args.dims, order, gradients[kX].broadcast | gradients[kY].broadcast);
  block = tile;
  for (int place = 0; place < args.dims && tiles_left > 1; ++place) {
    const int dim = preferred[place];
    int64_t most = tiles_left;
    for (const int side : {kX, kY}) {
      const unsigned broadcast = gradients[side].broadcast;
      if (broadcast == 0 || (broadcast >> dim & 1) != 0) continue;
      Extents strides;
      const int64_t totals = pack_strides(args.dims, block.data(), broadcast, strides.data());
      most = std::clamp<int64_t>(kTotalsPerBlock / totals, 1, most);
    }
    const int64_t count = even_part(tiles.counts()[dim], most);
    block[dim] = std::min(count * tile[dim], args.sizes[dim]);
    tiles_left /= count;
  }
  for (Operand& gradient : gradients) {
    if (gradient.access != Access::kConstant) continue;
    pack_strides(args.dims, block.data(), gradient.broadcast, gradient.strides.data());
    gradient.bytes = sizeof(double);
  }
}

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
