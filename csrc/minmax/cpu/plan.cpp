#include "minmax/cpu/plan.h"

#include <bit>

namespace torch_ext::minmax::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kTileBytes = 16 << 10;  // buffers stay in the first-level cache
constexpr int64_t kTransposedSide = 64;
constexpr int64_t kTermsPerTile = 16;

// Short lines are joined through buffers. Others are if further lines can use those buffers too,
// unless they are long. Without AVX-512's masks, a line's end costs more in backward.
constexpr int64_t kShortLineBytes = 64;
constexpr int64_t kShortUnmaskedLineBytes = 512;
constexpr int64_t kLongLineBytes = 1024;

constexpr unsigned first_dims(int count) {
  return (1U << count) - 1;
}

// Brings the dimensions of a bit set to the front.
Order put_first(int dims, const Order& order, unsigned chosen) {
  Order result;
  int place = 0;
  for (const unsigned wanted : {1, 0}) {
    for (int at = 0; at < dims; ++at) {
      if ((chosen >> order[at] & 1) == wanted) result[place++] = order[at];
    }
  }
  return result;
}

}  // namespace

Plan::Plan(const Args& args, int element_bytes, int widened_bytes) : args(args) {
  const int64_t capacity = kBufferBytes / widened_bytes;
  const int64_t elements = pack_strides(args.dims, args.sizes, 0, result_strides.data());
  bytes = elements * element_bytes;
  for (int dim = 0; dim < args.dims; ++dim) {
    for (const int input : {kX, kY, kGrad}) {
      operands[input].repeats |= unsigned{args.inputs[input].strides[dim] == 0} << dim;
    }
    for (const int side : {kX, kY}) {
      if (args.summed != side && args.summed != kBoth) continue;
      operands[kFirstOutput + side].repeats |= (args.repeats[dim] >> side & 1U) << dim;
    }
  }
  if (elements <= std::min(capacity, kTileBytes / element_bytes)) {
    std::copy_n(args.sizes, args.dims, tile.begin());
  } else {
    shape_tile(element_bytes, capacity);
  }
  choose_line(element_bytes, widened_bytes / element_bytes);
  place_operands();
  for (const Operand& operand : operands) {
    if (operand.form == Form::kAbsent) continue;
    work += elements * widened_bytes * (operand.form == Form::kBuffered ? 2 : 1);
  }
}

void Plan::shape_tile(int element_bytes, int64_t capacity) {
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
  reserve(first_dims(dims), kTransposedSide);
  bool transposes = false;
  for (const Input& input : args.inputs) {
    const int dim = transposed_dim(dims, input.strides);
    if (dim < 0) continue;
    reserve(1U << dim, kTransposedSide);
    transposes = true;
  }
  if (args.summed == kBoth) {
    // Only one gradient's sums can last from tile to tile. The other's need terms within a tile.
    const unsigned of_x = operands[kFirstOutput + kX].repeats;
    reserve(of_x & 1 ? of_x : operands[kFirstOutput + kY].repeats, kTermsPerTile);
  }
  if (!transposes) capacity = std::min(capacity, kTileBytes / element_bytes);
  grow(dims, args.sizes, capacity, kCacheLine / element_bytes, tile);
}

Form Plan::form_of(int input, int dims) const {
  if (args.inputs[input].data == nullptr) return Form::kAbsent;
  if ((~operands[input].repeats & first_dims(dims)) == 0) return Form::kConstant;
  for (int dim = 0; dim < dims; ++dim) {
    if (args.inputs[input].strides[dim] != result_strides[dim]) return Form::kBuffered;
  }
  return Form::kDense;
}

void Plan::choose_line(int element_bytes, int widening) {
  const bool costly_ends = kIsa != Isa::AVX512 && args.inputs[kGrad].data != nullptr;
  const int64_t short_bytes = costly_ends ? kShortUnmaskedLineBytes : kShortLineBytes * widening;
  const auto joins_cheaply = [&](int input) {
    const int dims = line_dims + 1;
    if (form_of(input, dims) != Form::kBuffered || form_of(input, line_dims) == Form::kBuffered) {
      return true;
    }
    int64_t uses = 1;
    for (int dim = 0; dim < args.dims; ++dim) {
      if ((operands[input].repeats >> dim & 1) == 0) continue;
      uses *= dim < dims ? args.sizes[dim] / tile[dim] : args.sizes[dim];
    }
    return uses >= 8;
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

void Plan::place_operands() {
  const unsigned line = first_dims(line_dims);
  for (int index = 0; index < kOperands; ++index) {
    Operand& operand = operands[index];
    if (index < kFirstOutput) {
      operand.form = form_of(index, line_dims);
      std::copy_n(args.inputs[index].strides, kMaxDims, operand.strides.begin());
    } else {
      const Form summed = (~operand.repeats & line) == 0 ? Form::kConstant : Form::kBuffered;
      const bool wanted = args.outputs[index - kFirstOutput] != nullptr;
      operand.form = !wanted ? Form::kAbsent : operand.repeats == 0 ? Form::kDense : summed;
      operand.strides = result_strides;
    }
    if (operand.form != Form::kBuffered) continue;
    operand.skipped = operand.repeats & ~line;
    pack_strides(args.dims, tile.data(), operand.skipped, operand.strides.data());
  }

  // Tiles that share a buffer follow each other. Sums gain most by that, and of two gradients,
  // the one that shape_tile() set no room aside for.
  const int favoured = operands[kFirstOutput + kX].repeats & 1 ? kY : kX;
  for (const int index : {kFirstOutput + favoured, kFirstOutput + 1 - favoured, kX, kY, kGrad}) {
    if (operands[index].form != Form::kBuffered || operands[index].repeats == 0) continue;
    order = put_first(args.dims, order, operands[index].repeats);
    break;
  }
}

Extents Plan::block() const {
  const Grid tiles(args.dims, args.sizes, tile);
  // Enough for the threads, but blocks that share a total each leave a partial one in memory.
  const int64_t blocks = std::max(std::min<int64_t>(tiles.size() / 4, 4), tiles.size() / 24);
  int64_t budget =
      ceil_div(tiles.size(), std::bit_floor<uint64_t>(std::clamp<int64_t>(blocks, 1, 128)));
  const Operand* gradients = operands + kFirstOutput;
  const Order preferred =
      put_first(args.dims, order, gradients[kX].repeats | gradients[kY].repeats);
  Extents extents = tile;
  for (int place = 0; place < args.dims && budget > 1; ++place) {
    const int dim = preferred[place];
    int64_t most = budget;
    for (const int side : {kX, kY}) {
      const unsigned repeats = gradients[side].repeats;
      if (repeats == 0 || (repeats >> dim & 1) != 0) continue;
      Extents strides;
      const int64_t totals = pack_strides(args.dims, extents.data(), repeats, strides.data());
      most = std::clamp<int64_t>(kTotalsPerBlock / totals, 1, most);
    }
    const int64_t count = even_part(tiles.counts()[dim], most);
    extents[dim] = std::min(count * tile[dim], args.sizes[dim]);
    budget /= count;
  }
  return extents;
}

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
