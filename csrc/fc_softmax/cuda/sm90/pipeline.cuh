// The skeleton of Hopper's kernels. One thread streams tiles through a ring in shared memory. Two
// warpgroups each hold 64 vectors in registers, and take turns on the tensor cores: while one
// multiplies, the other takes exponentials.
//
// In an accumulator, a thread has entry 4 j + 2 h + i at row lane / 4 + 8 h of its warp's 16, and
// column 8 j + 2 (lane % 4) + i. Pairs of entries, in order, make up a left operand.
#pragma once

#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/sm90/kernels.h"
#include "fc_softmax/cuda/sm90/ptx.cuh"

namespace torch_ext::fc_softmax::hopper {

constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kConsumerWarps = 8;
constexpr int kPanelFeatures = 64;  // a tile arrives in panels of this width
constexpr int kPanelBytes = kTile * kPanelFeatures * 2;
constexpr int kStagingBytes = 16 * kTile * 2;  // a warp's rows of a tile, on their way out
constexpr int kEntries = 64;                   // of a tile, per thread
constexpr float kLog2E = 1.44269504088896F;

// Reading a value per column from shared memory would take as long as the exponentials. So each
// streamed vector has an addend, which one more step of the product adds to its dot products: a
// strip holds it as three 16-bit terms, and the left operand is ones. A 32-bit extra follows, for
// rarer uses, in the order in which the lanes read it.
constexpr int kExtrasAt = kTile * 16;
constexpr int kTileSideBytes = kTile * kSideBytes;

template <class T>
TE_PTX void write_side(char* sides, int64_t index, float addend, int extra) {
  // Finite, since the strip also meets zeros.
  const float limit = std::is_same_v<T, c10::Half> ? 65504.F : 1e38F;
  float rest = fabsf(addend) > limit ? copysignf(limit, addend) : addend;
  Pack<T> terms{};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms.values[i] = rest;
    rest -= terms.values[i];
  }
  char* side = sides + index / kTile * kTileSideBytes;
  const int column = index % kTile;
  reinterpret_cast<Pack<T>*>(side)[column] = terms;
  reinterpret_cast<int*>(
      side + kExtrasAt)[column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2] =
      extra;
}

struct Stream {
  CUtensorMap tiles;
  const char* sides;     // of the streamed vectors
  const uint32_t* held;  // as pairs
  int64_t held_count;
  int features;
  int tile_count;
  int splits;
  const int* block_flags;
};

// A block of held vectors, and its share of the tiles.
struct Item {
  int block;
  int split;
  int begin;
  int end;
};

template <class Body>
TE_PTX void for_each_item(const Stream& stream, const Body& body) {
  const int blocks = ceil_div(stream.held_count, kTile);
  for (int index = blockIdx.x; index < blocks * stream.splits; index += gridDim.x) {
    const int block = index % blocks;
    const int split = index / blocks;
    if (stream.block_flags != nullptr && stream.block_flags[block] == 0) continue;
    const int share = stream.tile_count / stream.splits;
    const int longer = stream.tile_count % stream.splits;
    body(Item{block, split, split * share + min(split, longer),
              (split + 1) * share + min(split + 1, longer)});
  }
}

// A place in the ring, for kPanels panels per tile.
template <int kPanelCount, bool kStages>
struct Ring {
  static constexpr int kPanels = kPanelCount;
  static constexpr int kSlots = kStages ? 10 : 8;
  // By the time that a tile's first panel has a slot, nobody reads a side this many tiles old.
  static constexpr int kSideSlots = ceil_div(kSlots, kPanels) + 1;
  // A strip's depth halves coincide, but compute-sanitizer counts on both being there.
  static constexpr int kSideStride = 2 * kExtrasAt;
  static constexpr int kStagingAt = kSlots * kPanelBytes;
  static constexpr int kSidesAt = kStagingAt + (kStages ? kConsumerWarps * kStagingBytes : 0);
  static constexpr int kBarriersAt = kSidesAt + kSideSlots * kSideStride;
  static constexpr int kAlignment = 1024;  // of a swizzled panel
  static constexpr int kBytes = kBarriersAt + 2 * kSlots * 8 + kAlignment;

  TE_PTX uint32_t panel(int index) const { return base + index * kPanelBytes; }
  TE_PTX uint32_t filled(int index) const { return base + kBarriersAt + 8 * index; }
  TE_PTX uint32_t freed(int index) const { return filled(kSlots + index); }
  TE_PTX uint32_t side() const { return base + kSidesAt + side_slot * kSideStride; }

  TE_PTX void next_panel() {
    if (++slot < kSlots) return;
    slot = 0;
    phase ^= 1;
  }

  TE_PTX void next_side() { side_slot = side_slot + 1 < kSideSlots ? side_slot + 1 : 0; }

  TE_PTX void release(int index) const {
    if (threadIdx.x % kWarpSize == 0) arrive(freed(index));
  }

  uint32_t base;
  int slot = 0;
  uint32_t phase = 0;
  int side_slot = 0;
};

template <int kPanels>
using SumRing = Ring<kPanels, false>;
template <int kPanels>
using StoreRing = Ring<kPanels, true>;

template <class Ring>
TE_PTX void produce(Ring ring, const Stream& stream) {
  for_each_item(stream, [&](const Item& item) {
    const int64_t next = (int64_t{item.block} + gridDim.x) * kTile;
    if (next + kTile <= stream.held_count) {
      prefetch_bytes(stream.held + next * (stream.features / 2), kTile * stream.features * 2);
    }
    for (int tile = item.begin; tile < item.end; ++tile) {
#pragma unroll 1
      for (int panel = 0; panel < Ring::kPanels; ++panel) {
        const uint32_t filled = ring.filled(ring.slot);
        wait_for_phase(ring.freed(ring.slot), ring.phase ^ 1);
        arrive_expecting(filled, kPanelBytes + (panel == 0 ? kTileSideBytes : 0));
        load_box(ring.panel(ring.slot), stream.tiles, panel * kPanelFeatures, tile * kTile, filled);
        if (panel == 0) {
          load_bytes(ring.side(), stream.sides + int64_t{tile} * kTileSideBytes, kTileSideBytes,
                     filled);
        }
        ring.next_panel();
      }
      ring.next_side();
    }
  });
}

template <class T, class Ring>
struct Consumer {
  static constexpr int kPanels = Ring::kPanels;
  static constexpr int kSums = kPanels * kPanelFeatures / 2;

  TE_PTX static int quad_lane() { return threadIdx.x % 4; }
  TE_PTX static int warp() { return threadIdx.x / kWarpSize - kWarpgroup / kWarpSize; }

  // The held vector behind this thread's entries of half h.
  TE_PTX static int64_t held_index(const Item& item, int half) {
    return int64_t{item.block} * kTile + warp() * 16 + threadIdx.x % kWarpSize / 4 + 8 * half;
  }

  TE_PTX void take_turn() const { sync_named_barrier<2 * kWarpgroup>(1 + group); }
  TE_PTX void pass_turn() const { arrive_at_named_barrier<2 * kWarpgroup>(2 - group); }

  TE_PTX void hold(const Stream& stream, const Item& item) {
    const int pairs = stream.features / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = held_index(item, half);
      const uint32_t* vector = stream.held + index * pairs + quad_lane();
      const int present = index < stream.held_count ? pairs : 0;
#pragma unroll
      for (int j = 0; j < 8 * kPanels; ++j) {
        held[j / 2][2 * (j % 2) + half] = 4 * j < present ? __ldg(vector + 4 * j) : 0;
      }
    }
  }

  // Waits for the next panel, and returns its slot.
  TE_PTX int next_panel() {
    const int slot = ring.slot;
    wait_for_phase(ring.filled(slot), ring.phase);
    ring.next_panel();
    return slot;
  }

  TE_PTX void start_dots(int panel, Descriptor where) {
    if (panel == 0) multiply<T, false>(tile, ones, describe_strip(ring.side()), false);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply<T, false>(tile, held[4 * panel + step], where + 32 * step, true);
    }
  }

  // For each tile: the dot products into `tile`, then use(tile index).
  template <class Use>
  TE_PTX void sweep(const Item& item, const Use& use) {
    for (int index = item.begin; index < item.end; ++index) {
      int previous = 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int slot = next_panel();
        if (panel == 0) take_turn();
        begin_products();
        start_dots(panel, describe_panels(ring.panel(slot), 16));
        commit_products();
        if (panel == kPanels - 1) pass_turn();
        if (panel > 0) {
          wait_for_products<1>();
          ring.release(previous);
        }
        previous = slot;
      }
      wait_for_products<0>();
      ring.release(previous);
      pin(tile);
      use(index);
      ring.next_side();
    }
  }

  // As sweep(), but weigh(index) leaves weights in `tile`, by which the streamed vectors are added
  // to `sums`. That product runs beside the next tile's weigh(); rescale() comes between two.
  template <class Weigh, class Rescale>
  TE_PTX void sweep_and_sum(const Item& item, float (&sums)[kSums], const Weigh& weigh,
                            const Rescale& rescale) {
    static_assert(Ring::kSlots % kPanels == 0, "a tile's panels must lie side by side");
    uint32_t weights[kEntries / 8][4];
    const auto start_tile = [&] {
      const int first = ring.slot;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) next_panel();
      const Descriptor where = describe_panels(ring.panel(first), 16);
      take_turn();
      begin_products();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) start_dots(panel, where + panel * kPanelBytes);
      commit_products();
      return first;
    };
    const auto start_sums = [&](int slot) {
      pin(sums);
      begin_products();
#pragma unroll
      for (int step = 0; step < kEntries / 8; ++step) {
        multiply<T, true>(sums, weights[step],
                          describe_panels(ring.panel(slot), kPanelBytes) + 2048 * step, true);
      }
      commit_products();
    };
    const auto finish_sums = [&](int slot) {
      wait_for_products<0>();
      pin(sums);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) ring.release(slot + panel);
    };
    const auto weigh_tile = [&](int index) {
      pin(tile);
      weigh(index);
      pin(tile);
      ring.next_side();
    };
    const auto pack_weights = [&] {
#pragma unroll
      for (int step = 0; step < kEntries / 8; ++step) pack(step, weights[step]);
    };

#pragma unroll
    for (float& sum : sums) sum = 0;
    int previous = start_tile();
    pass_turn();
    wait_for_products<0>();
    weigh_tile(item.begin);
    pack_weights();
    for (int index = item.begin + 1; index < item.end; ++index) {
      const int slot = start_tile();
      start_sums(previous);
      pass_turn();
      wait_for_products<1>();
      weigh_tile(index);
      finish_sums(previous);
      rescale();
      pack_weights();
      previous = slot;
    }
    start_sums(previous);
    finish_sums(previous);
  }

  // Calls body(entry, half, the extra of the entry's column).
  template <class Body>
  TE_PTX void with_extras(const Body& body) {
#pragma unroll
    for (int step = 0; step < kEntries / 8; ++step) {
      const int4 four = load_shared(ring.side() + kExtrasAt + 64 * step + 16 * quad_lane());
      const int extras[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) body(tile[8 * step + i], i / 2 % 2, extras[i / 4 * 2 + i % 2]);
    }
  }

  // Sixteen columns of `tile`, as a left operand.
  TE_PTX void pack(int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = pack_pair<T>(tile[8 * step + 2 * i], tile[8 * step + 2 * i + 1]);
    }
  }

  Ring ring;
  int group;
  uint32_t ones[4];
  uint32_t held[4 * kPanels][4];
  float tile[kEntries];
};

TE_PTX float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

TE_PTX float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// A kernel's whole body. Consumers call work(consumer, item) with the item's vectors held.
template <class T, class Ring, class Work>
TE_PTX void run_pipeline(const Stream& stream, const Work& work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Ring ring{static_cast<uint32_t>(round_up(dynamic_shared_address(), Ring::kAlignment))};
  if (threadIdx.x < Ring::kSlots) {
    init_barrier(ring.filled(threadIdx.x), 1);
    init_barrier(ring.freed(threadIdx.x), kConsumerWarps);
    fence_for_copies();
  }
  __syncthreads();
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) - 1;
  if (group < 0) {
    shrink_registers<24>();
    if (threadIdx.x == 0) produce(ring, stream);
  } else {
    grow_registers<240>();
    const uint32_t ones = pack_pair<T>(1, 1);
    Consumer<T, Ring> consumer{ring, group, {ones, ones, 0, 0}};
    if (group == 1) consumer.pass_turn();
    for_each_item(stream, [&](const Item& item) {
      consumer.hold(stream, item);
      work(consumer, item);
    });
    if (group == 0) consumer.take_turn();  // the last one passed
    wait_until_stores_are_read();
  }
#endif
}

}  // namespace torch_ext::fc_softmax::hopper
