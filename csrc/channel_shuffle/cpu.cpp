// Wide planes are copied whole. One-word planes (channels_last) are permuted in registers, by a
// plan that is made once and replayed on every row.
#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "channel_shuffle/math.h"

namespace torch_ext {
namespace shuffle {
namespace {

constexpr int64_t kBytesPerThread = 64 << 10;
constexpr int64_t kRowsWorthAPlan = 8;
constexpr int64_t kPrefetchBytes = 4 << 10;

int64_t output_channels(const Args& args) {
  return args.outputs[0].channels + args.outputs[1].channels;
}

int64_t source_of(const Args& args, int64_t channel) {
  return shuffle::source_of(args, channel / args.groups, channel % args.groups);
}

// For short planes, two overlapping moves cost less than a call.
template <size_t kBytes = 128>
inline __attribute__((always_inline)) void copy_bytes(char* to, const char* from, size_t bytes) {
  if constexpr (kBytes > 0) {
    if (bytes < kBytes) return copy_bytes<kBytes / 2>(to, from, bytes);
    std::memcpy(to, from, kBytes);
    std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
  }
}

template <class Word>
inline __attribute__((always_inline)) void copy_plane(Word* to, const char* from, int64_t stride,
                                                      int64_t words) {
  const size_t bytes = words * sizeof(Word);
  if (stride == sizeof(Word) && bytes <= 256) {
    copy_bytes(reinterpret_cast<char*>(to), from, bytes);
  } else if (stride == sizeof(Word)) {
    std::memcpy(to, from, bytes);
  } else if (stride == 0) {
    Word value;
    std::memcpy(&value, from, sizeof(Word));
    std::fill_n(to, words, value);
  } else {
    for (int64_t word = 0; word < words; ++word) {
      std::memcpy(to + word, from + word * stride, sizeof(Word));
    }
  }
}

// Words [begin, end) of the two outputs taken as one [rows, channels, plane] array.
template <class Word>
void copy_planes(const Args args, int64_t begin, int64_t end) {
  const int64_t channels = output_channels(args);
  int64_t row = begin / args.plane / channels;
  int64_t channel = begin / args.plane % channels + args.outputs[0].first_channel;
  int64_t word = begin % args.plane;
  for (; begin < end; ++row, channel = args.outputs[0].first_channel) {
    int64_t source = source_of(args, channel);
    for (const Output& output : args.outputs) {
      const int64_t stop = output.first_channel + output.channels;
      if (channel >= stop) continue;
      const int64_t plane = row * output.channels + channel - output.first_channel;
      Word* to = reinterpret_cast<Word*>(output.data) + plane * args.plane + word;
      for (; channel < stop && begin < end; ++channel, word = 0) {
        const InputChannel at = locate(args, source);
        const Input& input = args.inputs[at.input];
        const int64_t words = std::min(args.plane - word, end - begin);
        copy_plane(to,
                   input.data + row * input.row_stride + at.channel * input.channel_stride +
                       word * input.plane_stride,
                   input.plane_stride, words);
        to += words;
        begin += words;
        source = next_source(args, source);
      }
    }
  }
}

// A Picker builds a register of output from windows of input, each as wide as the register. It is
// told, word by word, which bytes of its window to `take` and where to put them.

template <class Word>
struct WordPicker {
  using Register = Word;
  static constexpr bool kMasked = true;  // touches nothing but the bytes that it takes

  void take(int /*from*/, int /*to*/, int /*bytes*/) {}
  void pick(Register& result, const char* window) const {
    std::memcpy(&result, window, sizeof(Word));
  }
  static void store(char* to, Register value, int /*bytes*/) {
    std::memcpy(to, &value, sizeof(Word));
  }
};

#ifdef __AVX2__
struct BytePicker {
  using Register = __m128i;
  static constexpr bool kMasked = false;

  void take(int from, int to, int bytes) {
    for (int byte = 0; byte < bytes; ++byte) sources[to + byte] = static_cast<char>(from + byte);
  }
  void pick(Register& result, const char* window) const {
    const Register bytes = _mm_loadu_si128(reinterpret_cast<const Register*>(window));
    result |= _mm_shuffle_epi8(bytes, reinterpret_cast<Register>(sources));
  }
  static void store(char* to, Register value, int /*bytes*/) {
    _mm_storeu_si128(reinterpret_cast<Register*>(to), value);
  }

  using Bytes = char __attribute__((vector_size(16)));
  Bytes sources = Bytes{} - 1;  // a negative index gives zero
};
#endif

#ifdef __AVX512BW__
struct BytePairPicker {
  using Register = __m512i;
  static constexpr bool kMasked = true;

  void take(int from, int to, int bytes) {
    for (int lane = 0; lane < bytes / 2; ++lane) sources[to / 2 + lane] = from / 2 + lane;
    const __mmask32 lanes = (1U << bytes / 2) - 1;
    read |= lanes << from / 2;
    written |= lanes << to / 2;
  }
  void pick(Register& result, const char* window) const {
    result = _mm512_mask_permutexvar_epi16(result, written, _mm512_loadu_si512(sources),
                                           _mm512_maskz_loadu_epi16(read, window));
  }
  static void store(char* to, Register value, int bytes) {
    _mm512_mask_storeu_epi16(to, ~0U >> (32 - bytes / 2), value);
  }

  uint16_t sources[32] = {};
  __mmask32 read = 0, written = 0;
};
#endif

// The bytes from a row's first word to the end of its last.
int64_t row_extent(const Input& input, int word_bytes) {
  return (input.channels - 1) * input.channel_stride + word_bytes;
}

template <class Picker>
class RowPlan {
 public:
  explicit RowPlan(const Args& args)
      : rows_ahead_(
            std::max<int64_t>(8, kPrefetchBytes / (output_channels(args) * args.word_bytes))) {
    const int64_t lanes = kWidth / args.word_bytes;
    pieces_.reserve(output_channels(args) / lanes + 2);
    windows_.reserve(2 * pieces_.capacity());
    for (const Output& output : args.outputs) {
      for (int64_t channel = 0; channel < output.channels; channel += lanes) {
        // Without masks, the last piece overlaps the one before it.
        const int64_t first =
            Picker::kMasked ? channel : std::min(channel, output.channels - lanes);
        add_piece(args, output, first, std::min(lanes, output.channels - first));
      }
    }
  }

  template <int kRows>
  void replay(int64_t row) const {
    const Window* window = windows_.data();
    for (const Piece& piece : pieces_) {
      typename Picker::Register results[kRows] = {};
      for (const Window* stop = window + piece.windows; window != stop; ++window) {
        const char* from = window->data + row * window->row_stride;
        for (int k = 0; k < kRows; ++k, from += window->row_stride) {
          __builtin_prefetch(from + rows_ahead_ * window->row_stride);
          window->picker.pick(results[k], from);
        }
      }
      const Piece place = piece;  // a copy, which the stores cannot alias
      for (int k = 0; k < kRows; ++k) {
        char* to = place.data + (row + k) * place.row_stride;
        __builtin_prefetch(to + rows_ahead_ * place.row_stride, /*for writing*/ 1);
        Picker::store(to, results[k], place.bytes);
      }
    }
  }

 private:
  static constexpr int kWidth = sizeof(typename Picker::Register);

  struct Window {
    const char* data;
    int64_t row_stride;
    Picker picker;
  };

  // One register's worth of an output row.
  struct Piece {
    char* data;
    int64_t row_stride;
    int bytes, windows;
  };

  void add_piece(const Args& args, const Output& output, int64_t first, int lanes) {
    const int bytes = args.word_bytes;
    const auto earlier = static_cast<int64_t>(windows_.size());
    int64_t source = source_of(args, output.first_channel + first);
    for (int lane = 0; lane < lanes; ++lane, source = next_source(args, source)) {
      const InputChannel at = locate(args, source);
      const Input& input = args.inputs[at.input];
      const char* word = input.data + at.channel * input.channel_stride;
      auto window = windows_.begin() + earlier;
      while (window != windows_.end() &&
             (window->row_stride != input.row_stride || word < window->data ||
              word + bytes > window->data + kWidth)) {
        ++window;
      }
      if (window == windows_.end()) {
        const char* start =
            Picker::kMasked ? word : std::min(word, input.data + row_extent(input, bytes) - kWidth);
        window = windows_.insert(window, {start, input.row_stride, {}});
      }
      window->picker.take(word - window->data, lane * bytes, bytes);
    }
    pieces_.push_back({output.data + first * bytes, output.channels * bytes, lanes * bytes,
                       static_cast<int>(windows_.size() - earlier)});
  }

  int64_t rows_ahead_;  // the hardware does not foresee the hops between rows
  std::vector<Window> windows_;
  std::vector<Piece> pieces_;
};

template <class Picker>
void permute_rows(const Args& args) {
  constexpr int kRows = 4;  // share each look at the plan
  const RowPlan<Picker> plan(args);
  const int64_t grain = ceil_div(kBytesPerThread, output_channels(args) * args.word_bytes);
  at::parallel_for(0, args.rows, grain, [&](int64_t row, int64_t end) {
    for (; row + kRows <= end; row += kRows) plan.template replay<kRows>(row);
    for (; row < end; ++row) plan.template replay<1>(row);
  });
}

[[maybe_unused]] bool rows_hold(const Args& args, int64_t bytes) {
  return std::ranges::all_of(args.inputs,
                             [&](const Input& input) {
                               return input.channels == 0 ||
                                      row_extent(input, args.word_bytes) >= bytes;
                             }) &&
         std::ranges::all_of(args.outputs, [&](const Output& output) {
           return output.channels == 0 || output.channels * args.word_bytes >= bytes;
         });
}

void run(const Args& args) {
  const bool planned = args.plane == 1 && args.rows >= kRowsWorthAPlan;
#ifdef __AVX512BW__
  if (planned && args.word_bytes > 1) return permute_rows<BytePairPicker>(args);
#endif
#ifdef __AVX2__
  if (planned && rows_hold(args, sizeof(BytePicker::Register))) {
    return permute_rows<BytePicker>(args);
  }
#endif
  dispatch_word(args.word_bytes, [&]<class Word>(Word) {
    if (planned) return permute_rows<WordPicker<Word>>(args);
    at::parallel_for(0, args.rows * output_channels(args) * args.plane,
                     kBytesPerThread / sizeof(Word),
                     [&](int64_t begin, int64_t end) { copy_planes<Word>(args, begin, end); });
  });
}

}  // namespace
}  // namespace shuffle

template <>
void cpu_kernel<kIsa>(const shuffle::Args& args) {
  shuffle::run(args);
}

}  // namespace torch_ext
