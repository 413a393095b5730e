// The tuning constants of Hopper's main loop.
#pragma once

namespace torch_ext::fc_softmax::fused::sm90 {

// Registers per thread. One producer and two consumer warpgroups share the SM's 64K.
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;

// Stages of 16 KiB in shared memory. At 512 features one tile alone takes eight.
constexpr int kSumStages = 8;
constexpr int kStoreStages = 10;

}  // namespace torch_ext::fc_softmax::fused::sm90
