#include "shm/channel.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <stdexcept>
#include <utility>

namespace torch_ext::shm {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr size_t kPageBytes = 4096;
constexpr size_t kLineBytes = 128;  // cores fetch cache lines in pairs

// About the cost of sleeping and being woken.
constexpr std::chrono::microseconds kSpinTime{60};
// How often a sleeping rank looks for ranks that have gone.
constexpr milliseconds kPollTime{100};

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// A new segment's zeros are the initial state of these two.
struct Channel::Header {
  alignas(kLineBytes) std::atomic<uint32_t> arrivals;  // of all ranks in all rounds; it wraps
  std::atomic<uint32_t> sleepers;
  alignas(kLineBytes) std::atomic<uint64_t> failure;  // a Fault, and above it the rank to blame
};

struct Channel::Member {
  alignas(kLineBytes) std::atomic<uint64_t> rounds;
  std::atomic<int> core;
  alignas(kLineBytes) std::array<Call, 2> calls;
};

std::string Call::describe() const {
  std::string details;
  const auto add = [&](const std::string& detail) {
    details += (details.empty() ? "" : ", ") + detail;
  };
  if (tensors != 1) add(std::to_string(tensors) + " tensors");
  if (dtype != Label())
    add((elements < 0 ? "" : std::to_string(elements) + " x ") + dtype.letters.data());
  if (op != Label()) add(op.letters.data());
  if (root >= 0) add("from rank " + std::to_string(root));
  return name.letters.data() + ("(" + details + ")");
}

size_t Channel::segment_bytes(int size) {
  const size_t pages = (sizeof(Header) + size * sizeof(Member) + kPageBytes - 1) / kPageBytes;
  return 2 * kBoxBytes * size + pages * kPageBytes;
}

Channel::Channel(std::shared_ptr<Segment> segment, int rank, int size)
    : segment_(std::move(segment)), rank_(rank), size_(size) {
  boxes_ = static_cast<std::byte*>(segment_->memory());
  header_ = reinterpret_cast<Header*>(boxes_ + 2 * kBoxBytes * size);
  members_ = reinterpret_cast<Member*>(header_ + 1);
  segment_->join(rank);
}

// Boxes change hands, so that a rank writes to lines that it has just read into its own cache.
// Between distant cores that doubles the rate.
std::byte* Channel::box(int owner, uint64_t round) const {
  return boxes_ + ((owner + round / 2) % size_ * 2 + round % 2) * kBoxBytes;
}

void Channel::begin(const Call& call, milliseconds timeout) {
  call_ = call;
  timeout_ = timeout;
  throw_if_failed();
  // An unchanged call stays in the other ranks' caches.
  Call& published = members_[rank_].calls[round_ % 2];
  if (published != call) published = call;
  is_first_round_ = true;
}

void Channel::exchange() {
  ++round_;
  members_[rank_].core.store(sched_getcpu(), std::memory_order_relaxed);
  members_[rank_].rounds.store(round_, std::memory_order_relaxed);
  if (++header_->arrivals == static_cast<uint32_t>(round_ * size_)) {
    if (header_->sleepers > 0) futex(header_->arrivals, FUTEX_WAKE, INT_MAX, nullptr);
  } else {
    spin();
    if (!all_arrived()) sleep();
  }
  if (std::exchange(is_first_round_, false)) compare_calls();
}

void Channel::abort() {
  record(Fault::Aborted, rank_);
}

bool Channel::all_arrived() const {
  return static_cast<int32_t>(header_->arrivals - static_cast<uint32_t>(round_ * size_)) >= 0;
}

int Channel::first_missing() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (members_[rank].rounds < round_) return rank;
  }
  return rank_;
}

bool Channel::missing_rank_shares_core() const {
  const int core = sched_getcpu();
  return std::any_of(members_, members_ + size_, [&](const Member& member) {
    return member.core == core && member.rounds < round_;
  });
}

void Channel::spin() const {
  const Clock::time_point end = Clock::now() + kSpinTime;
  do {
    for (int attempt = 0; attempt < 32; ++attempt) {
      if (all_arrived()) return;
      relax();
    }
    if (missing_rank_shares_core()) return;  // spinning would only keep it waiting
  } while (Clock::now() < end);
}

void Channel::sleep() {
  const Clock::time_point start = Clock::now();
  const timespec poll{0, std::chrono::nanoseconds(std::min(kPollTime, timeout_)).count()};
  while (true) {
    // The last rank to arrive either sees this sleeper, or is seen by the check that follows.
    ++header_->sleepers;
    const uint32_t seen = header_->arrivals;
    if (!all_arrived()) futex(header_->arrivals, FUTEX_WAIT, seen, &poll);
    --header_->sleepers;
    if (all_arrived()) return;

    for (int rank = 0; rank < size_; ++rank) {
      // A rank may finish its last round and leave at any moment, so the count is read afterwards.
      if (!segment_->is_present(rank) && !all_arrived()) record(Fault::Gone, rank);
    }
    if (all_arrived()) return;
    if (std::chrono::duration_cast<milliseconds>(Clock::now() - start) >= timeout_) {
      record(Fault::Late, first_missing());
    }
    throw_if_failed();
  }
}

void Channel::record(Fault fault, int rank) {
  uint64_t none = 0;
  const uint64_t failure = static_cast<uint64_t>(rank) << 8 | static_cast<uint8_t>(fault);
  header_->failure.compare_exchange_strong(none, failure);
  futex(header_->arrivals, FUTEX_WAKE, INT_MAX, nullptr);
}

void Channel::throw_if_failed() const {
  const uint64_t failure = header_->failure;
  if (failure == 0) return;
  const auto fault = static_cast<Fault>(failure & 0xff);
  const std::string rank = "rank " + std::to_string(failure >> 8) + " of the group";
  std::string reason = rank + " aborted it";
  if (fault == Fault::Gone) reason = rank + " has died or left";
  if (fault == Fault::Late) {
    reason = "timed out waiting for " + rank + " (the timeout is " +
             std::to_string(timeout_.count()) + " ms)";
  }
  throw std::runtime_error("shm: " + call_.describe() + " failed: " + reason);
}

void Channel::compare_calls() const {
  const auto call_of = [&](int rank) -> const Call& {
    return members_[rank].calls[(round_ - 1) % 2];
  };
  for (int rank = 1; rank < size_; ++rank) {
    if (call_of(rank) == call_of(0)) continue;
    throw std::runtime_error("shm: expected every rank to make the same call, but rank 0 called " +
                             call_of(0).describe() + " and rank " + std::to_string(rank) +
                             " called " + call_of(rank).describe());
  }
}

}  // namespace torch_ext::shm
