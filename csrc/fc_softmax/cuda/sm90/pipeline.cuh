// The warp-specialised main loops for Hopper. One producer thread loads the streamed vectors
// by TMA, into a circular pipeline of stages in shared memory. Two consumer warpgroups each hold 64
// vectors in registers, and take turns on the tensor cores (ping-pong): while one runs its GEMM,
// the other runs its epilogue.
#pragma once

#include "fc_softmax/cuda/sm90/tensor_map.cuh"
#include "fc_softmax/cuda/sm90/tuning.h"

namespace torch_ext::fc_softmax::fused::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kStoreBufferBytes = 16 * kTile * 2;  // a warp's rows of a tile, on their way out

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

template <class Pipeline>
TE_PTX void produce(Pipeline pipeline, const MappedStream& stream) {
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
        tma_load_2d(pipeline.panel(pipeline.stage), stream.streamed_map, panel * kPanelFeatures,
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

// A consumer thread. See Tile for what the public methods do.
template <class T, int kPanels, bool kStoresTiles>
class Worker : public Tile<T, kPanels> {
 public:
  using Base = Tile<T, kPanels>;
  using Base::held, Base::kSums, Base::tile;
  using Stages = Pipeline<kPanels, kStoresTiles>;
  using Params = MappedStream;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kSharedBytes = Stages::kBytes;

  template <class Work>
  TE_PTX static void run(const MappedStream& stream, const Work& work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const Stages pipeline{
        static_cast<uint32_t>(round_up(dynamic_shared_address(), Stages::kAlignment))};
    if (threadIdx.x < Stages::kStages) {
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
      Worker worker(pipeline, group);
      if (group == 1) worker.pass_turn();
      for_each_item(stream, [&](const WorkItem& item) {
        worker.hold(stream, item);
        work(worker, item);
      });
      if (group == 0) worker.take_turn();  // matches the other warpgroup's last pass_turn()
      tma_store_wait_read();
    }
#else
    __trap();  // a driver that is forced to compile the PTX for 9.0 gets here
#endif
  }

  TE_PTX uint32_t aux() const { return pipeline.aux(); }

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

  // The second GEMM overlaps the next tile's epilogue, so rescale() has to come last.
  template <class Inspect, class Rescale, class Weigh>
  TE_PTX void mainloop_and_sum(const WorkItem& item, float (&sums)[kSums], const Inspect& inspect,
                               const Rescale& rescale, const Weigh& weigh) {
    static_assert(Stages::kStages % kPanels == 0, "a tile's panels must lie side by side");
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
      inspect(index);
      weigh();
      fence_accumulator(tile);
      pipeline.next_aux();
    };
    const auto pack_weights = [&] {
#pragma unroll
      for (int step = 0; step < kEntries / 8; ++step) this->pack(step, weights[step]);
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

  // By two TMA stores of 64 swizzled columns for each warp.
  TE_PTX void store_tile(const MappedStream& stream, const WorkItem& item, int index) const {
    const int lane = threadIdx.x % kWarpSize;
    const int warp = __shfl_sync(kAllLanes, Base::warp(), 0);  // now known to be uniform
    const uint32_t buffer = pipeline.base + Stages::kStoreBuffersAt + warp * kStoreBufferBytes;
    tma_store_wait_read();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kEntries / 8; ++step) {
      uint32_t fragment[4];
      this->pack(step, fragment);
      const int chunk = (2 * (step % 4) + lane / 16) ^ (lane % 8);
      stmatrix(buffer + step / 4 * (kStoreBufferBytes / 2) + lane % 16 * 128 + chunk * 16,
               fragment);
    }
    fence_proxy_async();
    __syncwarp();
    if (!elect_one()) return;
    const int row = item.block * kTile + warp * 16;
    tma_store_2d(stream.out_map, index * kTile, row, buffer);
    tma_store_2d(stream.out_map, index * kTile + kPanelFeatures, row,
                 buffer + kStoreBufferBytes / 2);
  }

 private:
  TE_PTX Worker(const Stages& pipeline, int group)
      : pipeline(pipeline), group(group), ones{pack_pair<T>(1, 1), pack_pair<T>(1, 1), 0, 0} {}

  TE_PTX void take_turn() const { sync_named_barrier<2 * kWarpgroup>(1 + group); }
  TE_PTX void pass_turn() const { arrive_at_named_barrier<2 * kWarpgroup>(2 - group); }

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

  Stages pipeline;
  int group;
  uint32_t ones[4];
};

}  // namespace torch_ext::fc_softmax::fused::sm90
