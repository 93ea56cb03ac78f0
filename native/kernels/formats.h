// Decodes each weight format. `Layout` in matmul.h describes how the formats are stored, and defines the terms.
//
// Each format is a struct that the matmul kernels take as a template argument. In this file a step is one iteration of
// a matmul's inner loop, not a forward pass. `step(block, i)`, or `codes(block, i)` for integers, returns the weights
// that iteration i multiplies, for all outputs of a panel.
#pragma once

#include "kernels/int16.h"

namespace headrace::HEADRACE_ISA {

constexpr Index kLineBytes = sizeof(Floats);

// With floating-point weights, each step reads four bytes of activations from every row of a tile. The activations are
// stored as this many steps of the first row, then as many of the second row, and so on.
constexpr int kFloatSteps = 16;

// The base of the formats whose weights are converted to float32 before they are multiplied.
struct Widened {
  static HEADRACE_INLINE Floats multiply(Floats a, Floats b, Floats sums) { return multiply_add(a, b, sums); }
};

struct Float32 : Widened {
  static constexpr Index kStepBytes = kLineBytes;
  static HEADRACE_INLINE Floats step(const std::byte* block, Index i) { return load(block + i * kLineBytes); }
};

struct Float16 : Widened {
  static constexpr Index kStepBytes = kLineBytes / 2;
  static HEADRACE_INLINE Floats step(const std::byte* block, Index i) {
    return load_fp16(reinterpret_cast<const Half*>(block) + i * kLanes);
  }
};

struct Bfloat16 : Widened {
  static constexpr Index kStepBytes = kLineBytes / 2;
  static HEADRACE_INLINE Floats step(const std::byte* block, Index i) {
    static constexpr Bits kHigh = Bits{} + 0xFFFF0000u;
    Bits pairs = Bits(load(block + i / 2 * kLineBytes));
    if (i % 2 == 0) return Floats(pairs << 16);
#ifdef HEADRACE_FEW_REGISTERS
    asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHigh));  // a tile has no register to spare for the mask
#else
    pairs &= kHigh;
#endif
    return Floats(pairs);
  }
};

// FP8 (E4M3) weights are read through float16. Their exponent and mantissa bits are placed below a float16's sign and
// top exponent bit. That float16 is exactly 1/256 of the weight, even if the weight is subnormal, and `scale`
// multiplies the 256 back in.
struct Fp8 : Float16 {
  static constexpr Index kStepBytes = kLineBytes / 4, kMaxDepth = 128;

  // Converts an even number of steps to the float16 values that `step` reads.
  static HEADRACE_INLINE void widen(const std::byte* codes, Index steps, std::byte* halves) {
    HEADRACE_UNROLL
    for (Index i = 0; i < steps * kLanes; i += int16::kCount) {
      const int16::Pairs bits = int16::read(reinterpret_cast<const std::int8_t*>(codes) + i) << 7 & ~0x4000;
      int16::write(reinterpret_cast<std::int16_t*>(halves) + i, bits);
    }
  }

  static HEADRACE_INLINE Floats scale(const std::byte* line) { return load(line) * 256; }
};

#ifdef HEADRACE_BFLOAT16_DOTS
struct Bfloat16Pairs : Float32 {
  static HEADRACE_INLINE Floats multiply(Floats a, Floats b, Floats sums) { return dot_pairs(a, b, sums); }
};
#endif

// An integer format reads a block in 8 steps of four inputs.
constexpr int kIntegerSteps = 8;

template <Format kFormat>
struct Integers {
  static constexpr Layout kLayout = kLayouts[static_cast<int>(kFormat)];
  static constexpr int kBits = kLayout.bits, kScales = kLayout.scales;
  static constexpr bool kOffsets = kLayout.offsets > 0;
  static constexpr int kZeroPoint = kOffsets ? 0 : 1 << (kBits - 1);
  static constexpr Index kBytes = kBits * kLineBytes + (kScales + kOffsets) * kLanes * sizeof(Half);

  // Returns the codes of inputs 4 * step to 4 * step + 3, unsigned and one in each byte of a lane.
  //
  // Below 8 bits, the low four bits of those codes are in line step / 2: in each byte's lower nibble for an even step,
  // and in its upper nibble for an odd step. The one or two remaining bits of 5-bit and 6-bit codes come from the lines
  // that follow, where each byte holds them for successive steps, lowest bits first.
  static HEADRACE_INLINE Ints codes(const std::byte* block, int step) {
    if constexpr (kBits == 8) return load_ints(block + step * kLineBytes);
    constexpr int kHigh = kBits - 4;
    Bits bytes = Bits(load(block + step / 2 * kLineBytes)) >> (step % 2 * 4) & 0x0F0F0F0Fu;
    if constexpr (kHigh == 1 || kHigh == 2) {
      const Bits high = Bits(load(block + (4 + step * kHigh / 8) * kLineBytes));
      const int bit = step * kHigh % 8;
      bytes |= (bit < 4 ? high << (4 - bit) : high >> (bit - 4)) & 0x10101010u * (2 * kHigh - 1);
    }
    return Ints(bytes);
  }

  static HEADRACE_INLINE Floats scale(const std::byte* block, int index) {
    return load_fp16(reinterpret_cast<const Half*>(block + kBits * kLineBytes) + index * kLanes);
  }

  static HEADRACE_INLINE Floats offset(const std::byte* block) { return scale(block, kScales); }
};

// Calls `body` with the decoder of `format`. Does nothing if the format is not a floating-point one.
template <class Body>
HEADRACE_INLINE void with_float_format(Format format, Body body) {
  if (format == Format::kBfloat16) return body(Bfloat16{});
  if (format == Format::kFloat16) return body(Float16{});
  if (format == Format::kFloat32) return body(Float32{});
  if (format == Format::kFp8 || format == Format::kFp8By32) return body(Fp8{});
}

// Calls `body` with the decoder of `format`. Does nothing if the format is not an integer one with int8 activations.
template <class Body>
HEADRACE_INLINE void with_integer_format(Format format, Body body) {
#ifndef HEADRACE_NO_8_BIT_DOTS
  if (format == Format::kInt8) return body(Integers<Format::kInt8>{});
#endif
  if (format == Format::kInt6) return body(Integers<Format::kInt6>{});
  if (format == Format::kInt5) return body(Integers<Format::kInt5>{});
  if (format == Format::kInt4) return body(Integers<Format::kInt4>{});
  if (format == Format::kInt5Offset) return body(Integers<Format::kInt5Offset>{});
  if (format == Format::kInt4Offset) return body(Integers<Format::kInt4Offset>{});
}

}  // namespace headrace::HEADRACE_ISA
