// Runs a CUDA grid on the calling host thread. Each CUDA thread is a coroutine that runs until it
// ends or has to wait, and blocks and threads start in a shuffled order.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace torch_ext::emulation {

constexpr int kLanes = 32;

struct WarpValues {
  unsigned lanes;  // those that took part
  std::array<uint64_t, kLanes> values;
};

// For a kernel's mistake, which no caller could go on from.
[[noreturn]] void abort_with(const char* message);

// Rethrows what a thread threw, once its block has ended.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

// The rest is called by a running CUDA thread. Nobody waits for a thread that has returned.

int lane();
int thread_in_block();

// Waits for the block, and counts its threads that passed true.
int count_in_block(bool vote);

// Waits for the lanes in `mask`, and gives what each of them passed.
const WarpValues& exchange_in_warp(unsigned mask, uint64_t value);

// What other barriers are built from. Woken threads run ahead of all others, so that one which was
// woken too early does its damage.
using Sleepers = std::vector<size_t>;
void sleep_among(Sleepers& sleepers);
void wake(Sleepers& sleepers);

}  // namespace torch_ext::emulation
