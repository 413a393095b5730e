// The warp-specialised skeleton of Hopper's kernels. One producer thread loads the streamed vectors
// by TMA, into a circular pipeline of stages in shared memory. Two consumer warpgroups each hold 64
// vectors in registers, and take turns on the tensor cores (ping-pong): while one runs its GEMM,
// the other runs its epilogue.
//
// A warp has 16 rows of a tile, one per held vector. In wgmma's accumulator, a thread has
//   entry 4 j + 2 h + i  at  row lane / 4 + 8 h,  column 8 j + 2 (lane % 4) + i.
// So a thread has two rows, h = 0 and 1, which the code calls halves, and shares them with a quad
// of four lanes. Pairs of entries, in order, make up an A operand.
#pragma once

#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/sm90/kernels.h"
#include "fc_softmax/cuda/sm90/ptx.cuh"

namespace torch_ext::fc_softmax::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kConsumerWarps = 8;
constexpr int kPanelFeatures = 64;  // a panel, which fills a stage, is 128 vectors x 64 features
constexpr int kPanelBytes = kTile * kPanelFeatures * 2;
constexpr int kStoreBufferBytes = 16 * kTile * 2;  // a warp's rows of a tile, on their way out
constexpr int kEntries = 64;                       // of a tile, per thread
constexpr float kLog2E = 1.44269504088896F;

// Each streamed vector comes with auxiliary data: an addend and a 32-bit extra.
//
// The addend, such as a bias, belongs to every dot product in the vector's column of the tile.
// Reading it from shared memory in the epilogue would take as long as the exponentials, so one more
// wgmma adds it: B holds it as a sum of three 16-bit terms, and A is ones.
//
// A block's 128 addends, of 16 bytes each, are followed by its 128 extras. These have rarer uses,
// and lie in the order in which for_each_extra() reads them.
constexpr int kExtrasAt = kTile * 16;
constexpr int kTileAuxBytes = kTile * kAuxBytes;

template <class T>
TE_PTX void write_aux(char* aux, int64_t index, float addend, int extra) {
  // An infinite addend would give NaN where wgmma multiplies it by the zeros of A.
  const float limit = std::is_same_v<T, c10::Half> ? 65504.F : 1e38F;
  float rest = fabsf(addend) > limit ? copysignf(limit, addend) : addend;
  Pack<T> terms{};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms.values[i] = rest;
    rest -= terms.values[i];
  }
  char* tile_aux = aux + index / kTile * kTileAuxBytes;
  const int column = index % kTile;
  reinterpret_cast<Pack<T>*>(tile_aux)[column] = terms;
  reinterpret_cast<int*>(
      tile_aux +
      kExtrasAt)[column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2] = extra;
}

// What a kernel holds, and what it streams.
struct Stream {
  CUtensorMap streamed;
  const char* aux;       // of the streamed vectors
  const uint32_t* held;  // two 16-bit features at a time
  int64_t held_count;
  int features;
  int tile_count;
  int splits;
  const int* block_flags;
};

// A block of held vectors, and the tiles [begin, end) that make up one of its splits.
struct WorkItem {
  int block;
  int split;
  int begin;
  int end;
};

// The kernels are persistent: each thread block loops over work items.
template <class Body>
TE_PTX void for_each_item(const Stream& stream, const Body& body) {
  const int blocks = ceil_div(stream.held_count, kTile);
  for (int index = blockIdx.x; index < blocks * stream.splits; index += gridDim.x) {
    const int block = index % blocks;
    const int split = index / blocks;
    if (stream.block_flags != nullptr && stream.block_flags[block] == 0) continue;
    const int share = stream.tile_count / stream.splits;
    const int longer = stream.tile_count % stream.splits;
    body(WorkItem{block, split, split * share + min(split, longer),
                  (split + 1) * share + min(split + 1, longer)});
  }
}

// The layout of shared memory, and one thread's place in the pipeline. A tile takes kPanels stages.
// Each stage has a `full` mbarrier, for which consumers wait, and an `empty` one for the producer.
template <int kPanelCount, bool kStoresTiles>
struct Pipeline {
  static constexpr int kPanels = kPanelCount;
  static constexpr int kStages = kStoresTiles ? kStoreStages : kSumStages;
  // The auxiliary data has no barriers of its own. By the time that a tile's first panel gets a
  // stage, the consumers have finished with the tile that is this many tiles older.
  static constexpr int kAuxSlots = ceil_div(kStages, kPanels) + 1;
  // wgmma reads the addends twice in place, but compute-sanitizer expects room for two copies.
  static constexpr int kAuxStride = 2 * kExtrasAt;
  static constexpr int kStoreBuffersAt = kStages * kPanelBytes;
  static constexpr int kAuxAt =
      kStoreBuffersAt + (kStoresTiles ? kConsumerWarps * kStoreBufferBytes : 0);
  static constexpr int kBarriersAt = kAuxAt + kAuxSlots * kAuxStride;
  static constexpr int kAlignment = 1024;  // of a swizzled panel
  static constexpr int kBytes = kBarriersAt + 2 * kStages * 8 + kAlignment;

  TE_PTX uint32_t panel(int index) const { return base + index * kPanelBytes; }
  TE_PTX uint32_t full(int index) const { return base + kBarriersAt + 8 * index; }
  TE_PTX uint32_t empty(int index) const { return full(kStages + index); }
  TE_PTX uint32_t aux() const { return base + kAuxAt + aux_slot * kAuxStride; }

  TE_PTX void next_panel() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }

  TE_PTX void next_aux() { aux_slot = aux_slot + 1 < kAuxSlots ? aux_slot + 1 : 0; }

  TE_PTX void release(int index) const {
    if (threadIdx.x % kWarpSize == 0) mbarrier_arrive(empty(index));
  }

  uint32_t base;
  int stage = 0;
  uint32_t phase = 0;
  int aux_slot = 0;
};

template <int kPanels>
using SumPipeline = Pipeline<kPanels, false>;
template <int kPanels>
using StorePipeline = Pipeline<kPanels, true>;

template <class Pipeline>
TE_PTX void produce(Pipeline pipeline, const Stream& stream) {
  for_each_item(stream, [&](const WorkItem& item) {
    const int64_t next = (int64_t{item.block} + gridDim.x) * kTile;
    if (next + kTile <= stream.held_count) {
      tma_prefetch(stream.held + next * (stream.features / 2), kTile * stream.features * 2);
    }
    for (int tile = item.begin; tile < item.end; ++tile) {
#pragma unroll 1
      for (int panel = 0; panel < Pipeline::kPanels; ++panel) {
        const uint32_t full = pipeline.full(pipeline.stage);
        mbarrier_wait(pipeline.empty(pipeline.stage), pipeline.phase ^ 1);
        mbarrier_arrive_expect_tx(full, kPanelBytes + (panel == 0 ? kTileAuxBytes : 0));
        tma_load_2d(pipeline.panel(pipeline.stage), stream.streamed, panel * kPanelFeatures,
                    tile * kTile, full);
        if (panel == 0) {
          tma_load_1d(pipeline.aux(), stream.aux + int64_t{tile} * kTileAuxBytes, kTileAuxBytes,
                      full);
        }
        pipeline.next_panel();
      }
      pipeline.next_aux();
    }
  });
}

template <class T, class Pipeline>
struct Consumer {
  static constexpr int kPanels = Pipeline::kPanels;
  static constexpr int kSums = kPanels * kPanelFeatures / 2;

  TE_PTX static int quad_lane() { return threadIdx.x % 4; }
  TE_PTX static int warp() { return threadIdx.x / kWarpSize - kWarpgroup / kWarpSize; }

  // The held vector behind this thread's entries of half h.
  TE_PTX static int64_t held_index(const WorkItem& item, int half) {
    return int64_t{item.block} * kTile + warp() * 16 + threadIdx.x % kWarpSize / 4 + 8 * half;
  }

  TE_PTX void take_turn() const { sync_named_barrier<2 * kWarpgroup>(1 + group); }
  TE_PTX void pass_turn() const { arrive_at_named_barrier<2 * kWarpgroup>(2 - group); }

  // Loads the item's held vectors as wgmma's A fragments, with zeros past the edges.
  TE_PTX void hold(const Stream& stream, const WorkItem& item) {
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

  // Waits for the next panel, and returns its stage.
  TE_PTX int next_panel() {
    const int stage = pipeline.stage;
    mbarrier_wait(pipeline.full(stage), pipeline.phase);
    pipeline.next_panel();
    return stage;
  }

  TE_PTX void start_dots(int panel, Descriptor where) {
    if (panel == 0) wgmma<T, false>(tile, ones, describe_unswizzled(pipeline.aux()), false);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<T, false>(tile, held[4 * panel + step], where + 32 * step, true);
    }
  }

  // For each of the item's tiles: the GEMM into `tile`, then epilogue(tile index).
  template <class Epilogue>
  TE_PTX void mainloop(const WorkItem& item, const Epilogue& epilogue) {
    for (int index = item.begin; index < item.end; ++index) {
      int previous = 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int stage = next_panel();
        if (panel == 0) take_turn();
        wgmma_fence();
        start_dots(panel, describe_swizzled(pipeline.panel(stage), 16));
        wgmma_commit();
        if (panel == kPanels - 1) pass_turn();
        if (panel > 0) {
          wgmma_wait<1>();
          pipeline.release(previous);
        }
        previous = stage;
      }
      wgmma_wait<0>();
      pipeline.release(previous);
      fence_accumulator(tile);
      epilogue(index);
      pipeline.next_aux();
    }
  }

  // As mainloop(), with a second GEMM, as in attention: epilogue(index) leaves weights in `tile`,
  // and `sums` += weights x streamed vectors. That GEMM overlaps the next tile's epilogue.
  // rescale() is called when it has ended, before the next weights are added.
  template <class Epilogue, class Rescale>
  TE_PTX void mainloop_and_sum(const WorkItem& item, float (&sums)[kSums], const Epilogue& epilogue,
                               const Rescale& rescale) {
    static_assert(Pipeline::kStages % kPanels == 0, "a tile's panels must lie side by side");
    uint32_t weights[kEntries / 8][4];
    const auto start_tile = [&] {
      const int first = pipeline.stage;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) next_panel();
      const Descriptor where = describe_swizzled(pipeline.panel(first), 16);
      take_turn();
      wgmma_fence();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) start_dots(panel, where + panel * kPanelBytes);
      wgmma_commit();
      return first;
    };
    const auto start_sums = [&](int stage) {
      fence_accumulator(sums);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kEntries / 8; ++step) {
        wgmma<T, true>(sums, weights[step],
                       describe_swizzled(pipeline.panel(stage), kPanelBytes) + 2048 * step, true);
      }
      wgmma_commit();
    };
    const auto finish_sums = [&](int stage) {
      wgmma_wait<0>();
      fence_accumulator(sums);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) pipeline.release(stage + panel);
    };
    const auto run_epilogue = [&](int index) {
      fence_accumulator(tile);
      epilogue(index);
      fence_accumulator(tile);
      pipeline.next_aux();
    };
    const auto pack_weights = [&] {
#pragma unroll
      for (int step = 0; step < kEntries / 8; ++step) pack(step, weights[step]);
    };

#pragma unroll
    for (float& sum : sums) sum = 0;
    int previous = start_tile();
    pass_turn();
    wgmma_wait<0>();
    run_epilogue(item.begin);
    pack_weights();
    for (int index = item.begin + 1; index < item.end; ++index) {
      const int stage = start_tile();
      start_sums(previous);
      pass_turn();
      wgmma_wait<1>();
      run_epilogue(index);
      finish_sums(previous);
      rescale();
      pack_weights();
      previous = stage;
    }
    start_sums(previous);
    finish_sums(previous);
  }

  // Calls body(entry, half, the extra of the entry's column).
  template <class Body>
  TE_PTX void for_each_extra(const Body& body) {
#pragma unroll
    for (int step = 0; step < kEntries / 8; ++step) {
      const int4 four = load_shared(pipeline.aux() + kExtrasAt + 64 * step + 16 * quad_lane());
      const int extras[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) body(tile[8 * step + i], i / 2 % 2, extras[i / 4 * 2 + i % 2]);
    }
  }

  // Sixteen columns of `tile`, as an A fragment.
  TE_PTX void pack(int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = pack_pair<T>(tile[8 * step + 2 * i], tile[8 * step + 2 * i + 1]);
    }
  }

  Pipeline pipeline;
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
template <class T, class Pipeline, class Work>
TE_PTX void run_pipeline(const Stream& stream, const Work& work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Pipeline pipeline{
      static_cast<uint32_t>(round_up(dynamic_shared_address(), Pipeline::kAlignment))};
  if (threadIdx.x < Pipeline::kStages) {
    mbarrier_init(pipeline.full(threadIdx.x), 1);
    mbarrier_init(pipeline.empty(threadIdx.x), kConsumerWarps);
    fence_proxy_async();
  }
  __syncthreads();
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) - 1;
  if (group < 0) {
    shrink_registers<kProducerRegisters>();
    if (threadIdx.x == 0) produce(pipeline, stream);
  } else {
    grow_registers<kConsumerRegisters>();
    const uint32_t ones = pack_pair<T>(1, 1);
    Consumer<T, Pipeline> consumer{pipeline, group, {ones, ones, 0, 0}};
    if (group == 1) consumer.pass_turn();
    for_each_item(stream, [&](const WorkItem& item) {
      consumer.hold(stream, item);
      work(consumer, item);
    });
    if (group == 0) consumer.take_turn();  // matches the other warpgroup's last pass_turn()
    tma_store_wait_read();
  }
#endif
}

}  // namespace torch_ext::fc_softmax::sm90
