// The innermost loops, on lines along which every operand is dense or constant.
#pragma once

#include "minmax/cpu/plan.h"
#include "minmax/cpu/register.h"
#include "minmax/math.h"

namespace torch_ext::minmax::inline CPU_CAPABILITY {

// `count` lines of `length` elements.
struct Lines {
  int64_t count, length;
  bool streams;  // dense outputs bypass the cache
  Access access[kOperands];
  char* data[kOperands];
  int64_t strides[kOperands];  // from line to line, in bytes
};

// A `Length` is an int64_t for the end of a line, and else this type, which compiles to no masks.
template <class T>
using Whole = std::integral_constant<int64_t, Register<T>::kCount>;

// Calls step(at, length) for each register's worth of [at, end).
template <class T, class Step>
TE_INLINE inline void for_each_register(int64_t at, int64_t end, const Step& step) {
  for (; at + Whole<T>{} <= end; at += Whole<T>{}) step(at, Whole<T>{});
  if (at < end) step(at, end - at);
}

template <class T, class Length>
TE_INLINE inline void write(void* line, int64_t at, typename Register<T>::Stored values,
                            Length length, bool streams = false) {
  if constexpr (std::is_class_v<Length>) {
    streams ? stream(static_cast<T*>(line) + at, values)
            : store(static_cast<T*>(line) + at, values);
  } else {
    store_part(static_cast<T*>(line) + at, values, length * sizeof(T));
  }
}

// Whether to align the stores, which streaming needs.
template <class T>
TE_INLINE inline bool is_long(const Lines& lines) {
  return lines.length * sizeof(T) >= kShortestStreamedLine;
}

// An input along a line. Lanes past the line's end are zero.
template <class T>
class Reader {
 public:
  TE_INLINE Reader(const Lines& lines, int input, int64_t line)
      : data_(reinterpret_cast<const T*>(lines.data[input] + line * lines.strides[input])),
        constant_(lines.access[input] == Access::kConstant),
        // Subtraction, because adding to zero would lose the sign of -0.
        first_(cpu::load<std::remove_reference_t<decltype(first_[0])>>(data_) - Stored{}) {}

  template <class Length>
  TE_INLINE typename Register<T>::Wide get(int64_t at, Length length) const {
    if constexpr (std::is_class_v<Length>) {
      return Register<T>::widen(constant_ ? first_ : cpu::load<Stored>(data_ + at));
    } else {
      const int64_t bytes = length * sizeof(T);
      return Register<T>::widen(constant_ ? keep_part(first_, bytes)
                                          : load_part<Stored>(data_ + at, bytes));
    }
  }

 private:
  using Stored = typename Register<T>::Stored;

  const T* data_;
  bool constant_;
  Stored first_;
};

template <class T, bool kMaximum>
void forward_lines(const Lines& shared) {
  const Lines lines = shared;  // a copy, which the stores cannot alias
  const bool streams = lines.streams && is_long<T>(lines);
  // Without AVX-512's masks, part of a register costs more than doing some elements twice.
  const bool overlaps = kIsa != Isa::AVX512 && !streams && lines.length >= Whole<T>{};
  for (int64_t line = 0; line < lines.count; ++line) {
    const Reader<T> xs(lines, kX, line);
    const Reader<T> ys(lines, kY, line);
    char* result = lines.data[kFirstOutput] + line * lines.strides[kFirstOutput];
    const auto step = [&](int64_t at, auto length) TE_INLINE {
      auto x = xs.get(at, length);
      const auto y = ys.get(at, length);
      for (int part = 0; part < Register<T>::kParts; ++part) {
        x.parts[part] = extremum(x.parts[part], y.parts[part], kMaximum);
      }
      write<T>(result, at, Register<T>::template narrow<false>(x), length, streams);
    };
    const int64_t head = is_long<T>(lines) ? until_aligned(reinterpret_cast<T*>(result)) : 0;
    const auto part_step = [&](int64_t at, int64_t length) TE_INLINE {
      overlaps ? step(std::min(at, lines.length - Whole<T>{}), Whole<T>{}) : step(at, length);
    };
    if (head > 0) part_step(0, head);
    int64_t at = head;
    for (; at + Whole<T>{} <= lines.length; at += Whole<T>{}) step(at, Whole<T>{});
    if (at < lines.length) part_step(at, lines.length - at);
  }
}

// Stores one gradient along a line, or adds it to running sums or to one total. Lanes past the
// line's end are zero, and a buffer of sums has room for them.
template <class T, bool kRounds>
class GradientWriter {
 public:
  TE_INLINE GradientWriter(const Lines& lines, int side, int64_t line)
      : access_(lines.access[kFirstOutput + side]),
        data_(lines.data[kFirstOutput + side] + line * lines.strides[kFirstOutput + side]),
        streams_(lines.streams && is_long<T>(lines)) {}

  // The number of elements before the first aligned one. Two dense gradients have the same.
  int64_t head() const {
    return access_ == Access::kDense ? until_aligned(reinterpret_cast<T*>(data_)) : 0;
  }

  template <class Length>
  TE_INLINE void put(int64_t at, typename Register<T>::Wide terms, Length length) {
    if (access_ == Access::kDense) {
      write<T>(data_, at, Register<T>::template narrow<kRounds>(terms), length, streams_);
    } else if (access_ == Access::kBuffered) {
      char* sums = data_ + at * sizeof(Accumulator<T>);
      for (const Part part : terms.parts) {
        store(sums, load<Part>(sums) + part);
        sums += sizeof(Part);
      }
    } else {
      total_ += Register<T>::kParts == 1 ? terms.parts[0]
                                         : terms.parts[0] + terms.parts[Register<T>::kParts - 1];
    }
  }

  TE_INLINE void flush() {
    if (access_ == Access::kConstant) *reinterpret_cast<Total<T>*>(data_) += sum_lanes(total_);
    total_ = Part{};
  }

 private:
  using Part = typename Register<T>::Part;

  Access access_;
  char* data_;
  bool streams_;
  Part total_{};
};

template <class T, bool kSplitTies>
void backward_lines(const Lines& shared) {
  constexpr int64_t kStretch = kTermsPerFloatSum * Register<T>::kCount;
  const Lines lines = shared;  // a copy, which the stores cannot alias
  for (int64_t line = 0; line < lines.count; ++line) {
    const Reader<T> xs(lines, kX, line);
    const Reader<T> ys(lines, kY, line);
    const Reader<T> grads(lines, kGrad, line);
    GradientWriter<T, kSplitTies> dx(lines, kX, line);
    GradientWriter<T, kSplitTies> dy(lines, kY, line);
    const int64_t head = is_long<T>(lines) ? std::max(dx.head(), dy.head()) : 0;
    for (int64_t begin = 0, end = 0; begin < lines.length; begin = end) {
      end = begin < head ? head : std::min(begin + kStretch, lines.length);
      for_each_register<T>(begin, end, [&](int64_t at, auto length) TE_INLINE {
        auto x = xs.get(at, length);
        auto y = ys.get(at, length);
        const auto grad = grads.get(at, length);
        for (int part = 0; part < Register<T>::kParts; ++part) {
          const auto terms = gradients(x.parts[part], y.parts[part], grad.parts[part], kSplitTies);
          x.parts[part] = terms.of[kX];
          y.parts[part] = terms.of[kY];
        }
        dx.put(at, x, length);
        dy.put(at, y, length);
      });
      dx.flush();
      dy.flush();
    }
  }
}

}  // namespace torch_ext::minmax::inline CPU_CAPABILITY
