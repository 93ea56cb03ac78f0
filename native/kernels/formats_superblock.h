// Decodes the superblock formats, whose layouts superblock_layout.h describes.
//
// Every format comes down to a code of at most four bits for each weight, and a table of 16 integers that the codes
// select. With a codebook, a code's low three bits come from the codebook's entry, and its top bit is the sign.
#pragma once

#include "kernels/formats.h"
#include "kernels/superblock_layout.h"

namespace headrace::HEADRACE_ISA {

// How a block's decoded weights are multiplied. Formats that agree in this share their kernels for several rows.
struct Arithmetic {
  int parts;       // the number of runs of inputs in a block, each of which has its own factor
  int dot_bits;    // the argument of `ByteDot`, or 16 for int16 weights and activations
  int zero_point;  // with `ByteDot`, the number that is added to the weights to make them unsigned
  bool offsets = false;
};

constexpr Arithmetic arithmetic_of(Format format, int factors) {
  if (format == Format::kQ2K) return {2, 4, 0, true};
  if (format == Format::kQ3K) return {2, 4, 4};
  if (format == Format::kNvfp4) return {2, 16, 0};
  const bool eight_bits = format == Format::kIq4Xs || format == Format::kIq4Nl;
#ifdef HEADRACE_NO_8_BIT_DOTS
  if (eight_bits) return {1, 16, 0};
#endif
  return eight_bits ? Arithmetic{1, 8, 128} : Arithmetic{factors, 7, 64};
}

struct CodeTable {
  std::uint8_t entries[16];
};

// Returns the value of each code plus `zero_point`, as bytes. E2M1's values are doubled, to make them integers.
constexpr CodeTable code_table(Format format, int zero_point) {
  constexpr int kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int kE2m1[] = {0, 1, 2, 3, 4, 6, 8, 12}, kIq2[] = {8, 25, 43, 0, 0, 0, 0, 0};
  constexpr int kIq3Xxs[] = {4, 12, 20, 28, 36, 44, 52, 62}, kIq3S[] = {1, 3, 5, 7, 9, 11, 13, 15};
  const int* magnitudes = format == Format::kIq3S                               ? kIq3S
                          : format == Format::kIq3Xxs                           ? kIq3Xxs
                          : format == Format::kIq2 || format == Format::kIq2Xxs ? kIq2
                                                                                : kE2m1;
  const bool iq4 = format == Format::kIq4Xs || format == Format::kIq4Nl;
  CodeTable table{};
  for (int code = 0; code < 16; ++code) {
    const int value = iq4 ? kIq4[code] : code < 8 ? magnitudes[code] : -magnitudes[code - 8];
    table.entries[code] = static_cast<std::uint8_t>(value + zero_point);
  }
  return table;
}

// Loads a plane, and widens each of its bytes to a lane. `Byte` says whether they are signed.
template <class Byte>
HEADRACE_INLINE Ints load_plane(const std::byte* plane) {
  [[maybe_unused]] constexpr bool kSigned = Byte(-1) < 0;
#if defined(__AVX512F__)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(plane));
  return Ints(kSigned ? _mm512_maskz_cvtepi8_epi32(kAllLanes, bytes) : _mm512_maskz_cvtepu8_epi32(kAllLanes, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(plane));
  return Ints(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return Ints{Byte(plane[0]), Byte(plane[1]), Byte(plane[2]), Byte(plane[3])};
#endif
}

// `gather` returns each lane's row of a codebook, for a plane of indexes. Only the first `Words` words are valid. It
// loads the rows one by one, because the gather instructions of many processors are slower than that.
template <class Vector>
struct WordPair {
  Vector first, second;
};

#if defined(__AVX2__)

using EightWords = std::uint32_t __attribute__((vector_size(32)));

template <int Words>
HEADRACE_INLINE WordPair<EightWords> gather_eight(const CodebookRow* codebook, const std::uint8_t* indexes) {
  const auto row = [&](int lane) __attribute__((always_inline)) {
    if constexpr (Words == 1) return __m256(EightWords{} + codebook[indexes[lane]][0]);
    long long words;
    __builtin_memcpy(&words, codebook[indexes[lane]], sizeof words);
    return __m256(_mm256_set1_epi64x(words));
  };
  // Each of these has two lanes' rows in each half: lanes 0, 1, 4 and 5 in `low`, and the others in `high`.
  constexpr int kOddLanes = Words == 1 ? 0xAA : 0xCC;
  const auto four = [&](int lane) __attribute__((always_inline)) {
    const __m256 lower = _mm256_blend_ps(row(lane), row(lane + 1), kOddLanes);
    return _mm256_blend_ps(lower, _mm256_blend_ps(row(lane + 4), row(lane + 5), kOddLanes), 0xF0);
  };
  const __m256 low = four(0), high = four(2);
  if constexpr (Words == 1) return {EightWords(_mm256_blend_ps(low, high, 0xCC)), EightWords{}};
  return {EightWords(_mm256_shuffle_ps(low, high, 0x88)), EightWords(_mm256_shuffle_ps(low, high, 0xDD))};
}

#endif

template <int Words>
HEADRACE_INLINE WordPair<Bits> gather(const CodebookRow* codebook, const std::byte* plane) {
  const auto* indexes = reinterpret_cast<const std::uint8_t*>(plane);
#if defined(__AVX512F__)
  const auto join = [](EightWords low, EightWords high) __attribute__((always_inline)) {
    return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  };
  const auto low = gather_eight<Words>(codebook, indexes), high = gather_eight<Words>(codebook, indexes + 8);
  return {join(low.first, high.first), join(low.second, high.second)};
#elif defined(__AVX2__)
  return gather_eight<Words>(codebook, indexes);
#else
  const auto word = [&](int i) {
    return Bits{codebook[indexes[0]][i], codebook[indexes[1]][i], codebook[indexes[2]][i], codebook[indexes[3]][i]};
  };
  return {word(0), word(1)};
#endif
}

// A block is read in four lines of eight inputs, and each line in steps of one dot product instruction.
constexpr int kBlockLines = 4;
constexpr int steps_per_line(Arithmetic arithmetic) { return arithmetic.dot_bits == 16 ? 4 : 2; }

// Reads one block of a panel, for all of the panel's outputs.
template <Format kFormat>
class PackedBlock {
 public:
  static constexpr SuperblockLayout kLayout =
      kSuperblockLayouts[static_cast<int>(kFormat) - static_cast<int>(kFirstSuperblockFormat)];
  static constexpr Arithmetic kArithmetic = arithmetic_of(kFormat, kLayout.factors);
  static constexpr Index kHeaderBytes = kLayout.header_lines * kLineBytes;
  static constexpr Index kFactorsAt = kLayout.lines * kLineBytes + (kLayout.indexes + (kLayout.high_bits > 0)) * kLanes;
  static constexpr Index kBytes = kFactorsAt + kLayout.factor_planes * kLanes;

  // Returns the distance from the start of a panel to its block number `index`.
  static HEADRACE_INLINE Index offset_of(Index index, Superblocks superblocks) {
    return ((index >> superblocks.shift) + 1) * kHeaderBytes + index * kBytes;
  }

  HEADRACE_INLINE PackedBlock(const std::byte* panel, Index index, Superblocks superblocks)
      : block_(panel + offset_of(index, superblocks)),
        header_(panel + (index >> superblocks.shift) * (kHeaderBytes + (kBytes << superblocks.shift))),
        codebook_(superblocks.codebook) {}

  // Returns the codes of inputs 8 * i to 8 * i + 7, one in the low bits of each nibble.
  HEADRACE_INLINE Bits line(int i) const {
    if constexpr (kLayout.indexes > 0) {
      const Bits magnitudes = kLayout.indexes == 4 ? entries(i) : entries(2 * i) | entries(2 * i + 1) << 4;
      return magnitudes | (stored(0) << (3 - i) & 0x88888888u);
    }
    if (kLayout.lines == 2) return stored(i / 2) >> (i % 2 * 2);
    if (i < kLayout.lines) return stored(i);
    return (stored(0) >> 3 & 0x11111111u) | (stored(1) >> 2 & 0x22222222u) | (stored(2) >> 1 & 0x44444444u);
  }

  // Returns the weights of a line's step `i`: four unsigned bytes in each lane, or two int16 values.
  static HEADRACE_INLINE Ints step(Bits line, int i) {
    static constexpr CodeTable kTable = code_table(kFormat, kArithmetic.zero_point);
    constexpr bool kInteger = kFormat == Format::kQ2K || kFormat == Format::kQ3K;
    constexpr std::uint32_t kMask = 0x01010101u * ((1 << (kInteger ? kLayout.lines : 4)) - 1);
    const Ints codes = Ints(line >> (2 * i / steps_per_line(kArithmetic) * 4) & kMask);
    if constexpr (kInteger) return codes;
    const Ints bytes = look_up(kTable.entries, codes);
    if constexpr (kArithmetic.dot_bits < 16) return bytes;
    return Ints(int16::Pairs(Bits(bytes) << (i % 2 ? 0 : 8)) >> 8);
  }

  HEADRACE_INLINE Floats scale(int part) const { return factor(part) * load(header_); }

  HEADRACE_INLINE Floats offset(int part) const {
    return to_floats(load_plane<std::uint8_t>(block_ + kFactorsAt + part * kLanes) >> 4) * load(header_ + kLineBytes);
  }

 private:
  HEADRACE_INLINE Bits stored(int line) const { return Bits(load(block_ + line * kLineBytes)); }

  // Returns the codebook's entry for index number `i` of each output.
  HEADRACE_INLINE Bits entries(int i) const {
    const std::byte* planes = block_ + kLineBytes;
    const auto [first, second] = gather<kLayout.high_bits == 2 ? 2 : 1>(codebook_, planes + i * kLanes);
    constexpr std::uint32_t kMask = kLayout.indexes == 4 ? 0x33333333u : 0x07070707u;
    if constexpr (kLayout.high_bits == 0) return first;
    // The ninth bit of the index chooses between the two entries in a word, and the tenth between the words.
    const Bits high = Bits(load_plane<std::uint8_t>(planes + kLayout.indexes * kLanes));
    if constexpr (kLayout.high_bits == 1) return first >> (high << 2 >> i & 4) & kMask;
    return (Ints(high << (30 - 2 * i)) < 0 ? second : first) >> (high << 1 >> 2 * i & 2) & kMask;
  }

  // Returns factor number `i`. Those of E2M1 codes are halved, because `code_table` doubles the codes' values.
  HEADRACE_INLINE Floats factor(int i) const {
    const std::byte* planes = block_ + kFactorsAt;
    if (kLayout.factor == Factor::kFloat16) return load_fp16(reinterpret_cast<const Half*>(planes));
    if (kLayout.factor == Factor::kInt8) return to_floats(load_plane<std::int8_t>(planes + i * kLanes));
    if (kLayout.factor == Factor::kOdd) {
      const Ints nibbles = load_plane<std::uint8_t>(planes);
      return to_floats((i ? nibbles >> 3 : nibbles << 1 & 31) | 1);
    }
    const Ints bytes = load_plane<std::uint8_t>(planes + i * kLanes);
    if (kLayout.factor == Factor::kNibbles) return to_floats(bytes & 15);
    if (kLayout.factor == Factor::kE8m0) return Floats(bytes << 23) * 0.5f;
    // E4M3's bits move to a float32's, with an exponent bias of 127 in place of 7, less one to halve the value. The
    // second term removes the implicit leading one, and is the smaller one exactly if the factor is subnormal.
    const Floats normal = Floats((bytes << 20) + (119 << 23));
    return min(normal, multiply_add(normal, splat(2), splat(-0x1p-7f)));
  }

  const std::byte *block_, *header_;
  const CodebookRow* codebook_;
};

// A decoded block, with the methods of `PackedBlock`.
template <Arithmetic kArithmetic>
struct DecodedBlock {
  static constexpr int kSteps = steps_per_line(kArithmetic);

  Ints steps[kBlockLines][kSteps];
  Floats scales[1 + kArithmetic.offsets][kArithmetic.parts];  // the scales, and then any offsets

  template <class Packed>
  HEADRACE_INLINE void decode(const Packed& packed) {
    HEADRACE_UNROLL
    for (int i = 0; i < kBlockLines; ++i) {
      const Bits codes = packed.line(i);
      HEADRACE_UNROLL
      for (int step = 0; step < kSteps; ++step) steps[i][step] = Packed::step(codes, step);
    }
    HEADRACE_UNROLL
    for (int part = 0; part < kArithmetic.parts; ++part) {
      scales[0][part] = packed.scale(part);
      if constexpr (kArithmetic.offsets) scales[1][part] = packed.offset(part);
    }
  }

  HEADRACE_INLINE const Ints* line(int i) const { return steps[i]; }
  static HEADRACE_INLINE Ints step(const Ints* line, int i) { return line[i]; }
  HEADRACE_INLINE Floats scale(int part) const { return scales[0][part]; }
  HEADRACE_INLINE Floats offset(int part) const { return scales[kArithmetic.offsets][part]; }
};

// Calls `body.operator()<PackedBlock<format>>()`. `format` must be a superblock format.
template <Format kFormat = kFirstSuperblockFormat, class Body>
HEADRACE_INLINE void with_superblock_format(Format format, Body body) {
  if constexpr (kFormat != Format::kIq3S) {
    if (format != kFormat) return with_superblock_format<Format(static_cast<int>(kFormat) + 1)>(format, body);
  }
  body.template operator()<PackedBlock<kFormat>>();
}

}  // namespace headrace::HEADRACE_ISA
