// Quantizes rows of weights, and unpacks them to float32.
#include "kernels/entry_points.h"
#include "kernels/formats_a16.h"
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr float kMaxHalf = 65504;

// Stores the nearest float16, and returns its value.
float round_to_half(float value, Half* to) {
  Half halves[kLanes];
  store_fp16(halves, min(splat(kMaxHalf), max(splat(-kMaxHalf), splat(value))));
  *to = halves[0];
  return load_fp16(halves)[0];
}

float inverse_of(float scale) { return scale == 0 ? 0 : 1 / scale; }

// Returns the scale that gives a block the smallest squared error.
//
// `zero` is the zero point, and `extreme` is the weight furthest from zero. That weight should map to about the lowest
// integer, since the negative range is one longer than the positive. Each lane tries mapping it to a slightly different
// point, rounds all the weights, and computes the least-squares scale for those integers. The lane with the smallest
// error wins.
float search_scale(const float* weights, Index count, float extreme, float zero) {
  constexpr float kShifts[kMaxLanes] = {0,    -1,  -.8f, -.65f, -.5f, -.4f, -.3f, -.2f,
                                        -.1f, .1f, .2f,  .3f,   .4f,  .5f,  .7f,  .9f};
  float best_fit = 0, best_scale = extreme / -zero;
  for (Index first = 0; first < kMaxLanes; first += kLanes) {
    const Floats inverse = (load(kShifts + first) + zero) / -extreme;
    Floats products{}, squares{};
    for (Index i = 0; i < count; ++i) {
      const Floats code = to_floats(round_to_int(min(splat(zero - 1), max(splat(-zero), inverse * weights[i]))));
      products = multiply_add(code, splat(weights[i]), products);
      squares = multiply_add(code, code, squares);
    }
    const Floats scales = products / squares, fits = products * scales;
    for (Index lane = 0; lane < kLanes; ++lane) {
      if (fits[lane] > best_fit) best_fit = fits[lane], best_scale = scales[lane];
    }
  }
  return best_scale;
}

}  // namespace

void widen(Format format, const std::byte* values, Index count, float* output) {
  using Halves = Half __attribute__((vector_size(kLanes * sizeof(Half))));
  if (format == Format::kFloat32) return void(__builtin_memcpy(output, values, count * sizeof(float)));
  for (Index i = 0; i < count; i += kLanes) {
    Half halves[kLanes];
    __builtin_memcpy(halves, values + i * sizeof(Half), sizeof halves);
    const Bits bits = __builtin_convertvector(__builtin_bit_cast(Halves, halves), Bits);
    store(output + i, format == Format::kFloat16 ? load_fp16(halves) : Floats(bits << 16));
  }
}

void quantize(const QuantizeTask& task) {
  const Layout layout = kLayouts[static_cast<int>(task.format)];
  const Index size = layout.depth / layout.scales;
  const float max_code = static_cast<float>((1 << layout.bits) - 1), zero = layout.offsets ? 0 : (max_code + 1) / 2;
  for (Index block = 0; block * size < task.count; ++block) {
    const float* weights = task.weights + block * size;
    Floats lows = load(weights), highs = lows, invalid{};
    for (Index i = 0; i < size; i += kLanes) {
      const Floats values = load(weights + i);
      lows = min(lows, values), highs = max(highs, values), invalid += values * 0;
    }
    const float low = -max_of(-lows), high = max_of(highs), extreme = -low > high ? low : high;
    float scale = extreme / (zero - 1), offset = 0;
    if (layout.offsets) {
      offset = round_to_half(low, task.offsets + block);
      scale = (high - offset) / max_code;
    } else if (layout.bits < 8 && extreme != 0) {
      scale = search_scale(weights, size, extreme, zero);
    }
    const float inverse = inverse_of(round_to_half(scale + sum_of(invalid), task.scales + block));
    for (Index i = 0; i < size; i += kLanes) {
      const Floats code = (load(weights + i) - offset) * inverse + zero;
      store_low_bytes(task.codes + block * size + i, round_to_int(min(splat(max_code), max(code, Floats{}))));
    }
  }
}

void unpack_row(Format format, Superblocks superblocks, const std::byte* panel, Index lane, Index count,
                float* output) {
  if (format >= kFirstSuperblockFormat) return unpack_superblock_row(format, superblocks, panel, lane, count, output);
  with_a16_format(format, [&]<class Weights>(Weights) {
    for (const float* end = output + count; output < end; panel += Weights::kBytes) {
      const float scale = Weights::scale(panel)[lane], offset = Weights::kOffsets ? Weights::offset(panel)[lane] : 0;
      for (int i = 0; i < kBlockDepth; ++i) *output++ = Weights::step(panel, i / 2)[2 * lane + i % 2] * scale + offset;
    }
  });
  with_float_format(format, [&]<class Weights>(Weights) {
    if constexpr (__is_same(Weights, Fp8)) {
      const Index depth = kLayouts[static_cast<int>(format)].depth, code_bytes = depth * Fp8::kStepBytes;
      for (const float* end = output + count; output < end; panel += code_bytes + kLineBytes) {
        alignas(Floats) std::byte halves[Fp8::kMaxDepth * Float16::kStepBytes];
        Fp8::widen(panel, depth, halves);
        const float scale = Fp8::scale(panel + code_bytes)[lane];
        for (Index i = 0; i < depth; ++i) *output++ = Fp8::step(halves, i)[lane] * scale;
      }
    } else {
      for (Index i = 0; i < count; ++i) output[i] = Weights::step(panel, i)[lane];
    }
  });
  with_integer_format(format, [&]<class Weights>(Weights) {
    for (const float* end = output + count; output < end; panel += Weights::kBytes) {
      const float offset = Weights::kOffsets ? Weights::offset(panel)[lane] : 0;
      for (int step = 0; step < kIntegerSteps; ++step) {
        const float scale = Weights::scale(panel, step * Weights::kScales / kIntegerSteps)[lane];
        const std::int32_t codes = Weights::codes(panel, step)[lane];
        for (int i = 0; i < 4; ++i)
          *output++ = static_cast<float>((codes >> 8 * i & 0xFF) - Weights::kZeroPoint) * scale + offset;
      }
    }
  });
}

}  // namespace headrace::HEADRACE_ISA
