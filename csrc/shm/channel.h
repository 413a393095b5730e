// The protocol on a segment. Ranks advance in rounds: each fills its outbox, waits until all have
// done so, then reads the others'. Rounds alternate between two sets of boxes, and nobody starts
// round k + 2 before all have arrived at k + 1, so one wait a round is enough.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "shm/segment.h"

namespace torch_ext::shm {

// What all ranks must agree on. Empty labels and negative numbers do not apply.
struct Call {
  struct Label {
    Label(std::string_view text = "") { text.copy(letters.data(), letters.size() - 1); }
    bool operator==(const Label&) const = default;
    std::array<char, 32> letters{};
  };

  bool operator==(const Call&) const = default;
  std::string describe() const;

  Label name;
  Label dtype;
  Label op;
  int64_t elements = -1;
  int64_t root = -1;
  int64_t tensors = 1;  // how many the call has
};

// For one thread at a time, except for abort(). Errors are std::runtime_error.
class Channel {
 public:
  static constexpr size_t kBoxBytes = size_t{512} << 10;

  static size_t segment_bytes(int size);

  // No rank may start a call before every rank has made its Channel.
  Channel(std::shared_ptr<Segment> segment, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // The next exchange() throws, on every rank, if their calls differ. The channel survives that.
  void begin(const Call& call, std::chrono::milliseconds timeout);
  std::byte* outbox() const { return box(rank_, round_); }
  // Throws if a rank has gone or the timeout passes, after which every call fails on every rank.
  void exchange();
  const std::byte* inbox(int sender) const { return box(sender, round_ - 1); }

  void abort();

 private:
  struct Header;
  struct Member;
  enum class Fault : uint8_t { None, Gone, Late, Aborted };

  std::byte* box(int owner, uint64_t round) const;
  bool all_arrived() const;
  int first_missing() const;
  bool missing_rank_shares_core() const;
  void spin() const;
  void sleep();
  void record(Fault fault, int rank);
  void throw_if_failed() const;
  void compare_calls() const;

  std::shared_ptr<Segment> segment_;
  int rank_;
  int size_;
  Header* header_;
  Member* members_;
  std::byte* boxes_;

  uint64_t round_ = 0;
  Call call_;
  bool is_first_round_ = false;
  std::chrono::milliseconds timeout_{};
};

}  // namespace torch_ext::shm
