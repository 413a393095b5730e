// Cuts the outputs into tiles, which threads share. An input in another memory format than the
// outputs is staged: each tile of it is first copied into a buffer, in the outputs' format.
#include <vector>

#include "channel_shuffle/cpu/channels.h"
#include "channel_shuffle/cpu/tuning.h"
#include "cpu/grid.h"
#include "cpu/parallel.h"

namespace torch_ext {
namespace shuffle {
namespace {

bool needs_staging(const CpuArgs& args, const View& input) {
  if (input.channels == 0) return false;
  if (args.channel_dim == 0) return input.strides[0] != 1;
  return transposed_dim(kDims, input.strides) == args.channel_dim;
}

Extents choose_tile(const CpuArgs& args, int64_t bytes) {
  Extents tile = kOnes;
  bool whole_channels = args.channel_dim == 0;
  for (const View& input : args.inputs) {
    whole_channels |= needs_staging(args, input);
    const int across = transposed_dim(kDims, input.strides);
    if (across < 0) continue;
    tile[across] = even_part(args.sizes[across], kTransposedExtent);
    tile[0] = even_part(args.sizes[0], kTransposedLineBytes / args.element_bytes);
  }
  if (whole_channels) tile[args.channel_dim] = args.sizes[args.channel_dim];
  const int64_t plane_bytes = product(args.channel_dim, args.sizes) * args.element_bytes;
  int64_t capacity =
      whole_channels ? kRevisitedTileBytes : std::max(kTileBytes, kPlanesPerTile * plane_bytes);
  if (bytes >= kWorkPerThread && at::get_num_threads() > 1) {
    capacity = std::clamp(bytes / (kTilesPerCpuThread * at::get_num_threads()), kSmallestTileBytes,
                          capacity);
  }
  grow(kDims, args.sizes, capacity / args.element_bytes, /*granule=*/1, tile);
  return tile;
}

// The arguments for one tile. The views still start at channel 0, since a tile's sources lie
// anywhere along the channels.
CpuArgs restricted(CpuArgs args, Tile tile) {
  tile.origin[args.channel_dim] = 0;
  std::copy_n(tile.extents.begin(), kDims, args.sizes);
  for (View* view : {args.inputs, args.inputs + 1, args.outputs, args.outputs + 1}) {
    view->data += tile.offset(view->strides) * args.element_bytes;
  }
  return args;
}

struct alignas(kCacheLine) CacheLine {
  char bytes[kCacheLine];
};

// Copies an input's tile into `buffer`, and points `input` at the copy.
void stage(const CpuArgs& args, View& input, std::vector<CacheLine>& buffer) {
  int64_t sizes[kDims];
  std::ranges::copy(args.sizes, sizes);
  sizes[args.channel_dim] = input.channels;
  const View source = input;
  const int64_t bytes = pack_strides(kDims, sizes, 0, input.strides) * args.element_bytes;
  buffer.resize(ceil_div(bytes, kCacheLine));
  input.data = reinterpret_cast<char*>(buffer.data());
  copy(make_loops(kDims, sizes, input.strides, source.strides), args.element_bytes, input.data,
       source.data);
}

void run(const CpuArgs& whole) {
  const int64_t bytes = product(kDims, whole.sizes) * whole.element_bytes;
  const bool streams = bytes >= kStreamedBytes;
  const Grid tiles(kDims, whole.sizes, choose_tile(whole, bytes));
  parallel_for(tiles.size(), /*work=*/2 * bytes, [&](int64_t begin, int64_t end) {
    std::vector<CacheLine> buffers[2];
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiles[index];
      CpuArgs args = restricted(whole, tile);
      for (const int part : {0, 1}) {
        if (needs_staging(whole, whole.inputs[part])) stage(args, args.inputs[part], buffers[part]);
      }
      const int64_t first = args.first_channel + tile.origin[args.channel_dim];
      shuffle_channels(args, {{first, first + tile.extents[args.channel_dim]}, streams});
    }
  });
}

}  // namespace
}  // namespace shuffle

template <>
void cpu_kernel<kIsa>(const shuffle::CpuArgs& args) {
  shuffle::run(args);
}

}  // namespace torch_ext
