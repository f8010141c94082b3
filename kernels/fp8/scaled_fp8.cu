// Kernels named measure_DTYPE, divide, and scaled_FROM_to_TO; see scaled_fp8_step.h.
#include "kernels/cuda/convert.cuh"
#include "kernels/fp8/scaled_fp8_step.h"

namespace ferry::cuda {

// Goes through consecutive elements, and gives the index of each one's scale. Only Seek() divides.
struct ScaleCursor {
  FERRY_DEVICE void Seek(int64_t element) {
    const int64_t line = element / grid.columns;
    const int64_t matrix = line / grid.rows;
    column = element - line * grid.columns;
    row = line - matrix * grid.rows;
    const int64_t blocks_above = row / grid.block_rows;
    const int64_t blocks_before = column / grid.block_columns;
    rows_left = (blocks_above + 1) * grid.block_rows - row;
    columns_left = (blocks_before + 1) * grid.block_columns - column;
    row_start = matrix * grid.matrix_stride + blocks_above * grid.row_stride;
    scale = row_start + blocks_before;
  }

  FERRY_DEVICE int64_t Next() {
    const int64_t current = scale;
    if (++column == grid.columns) {
      if (++row == grid.rows || --rows_left == 0) {
        row = row == grid.rows ? 0 : row;
        rows_left = grid.block_rows;
        row_start += grid.row_stride;
      }
      column = 0;
      columns_left = grid.block_columns;
      scale = row_start;
    } else if (--columns_left == 0) {
      columns_left = grid.block_columns;
      ++scale;
    }
    return current;
  }

  const ScaleGrid& grid;
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows_left = 0;  // In this block.
  int64_t columns_left = 0;
  int64_t row_start = 0;  // The scale of this row's first element.
  int64_t scale = 0;
};

template <Minifloat kFormat>
struct ScaledCodec {
  using Bits = uint8_t;

  FERRY_DEVICE void Seek(int64_t element) { cursor.Seek(element); }
  FERRY_DEVICE float Widen(Bits code) { return Next().Widen(code); }
  FERRY_DEVICE Bits Pack(float value) { return Next().Pack(value); }

  FERRY_DEVICE Fp8Codec<kFormat> Next() {
    if (const int64_t next = cursor.Next(); next != index) {
      index = next;
      scale = Load<float>(scales + index * sizeof(float));
    }
    return {scale, /*saturate=*/true};
  }

  const std::byte* scales;
  ScaleCursor cursor;
  int64_t index = -1;
  float scale = 1;
};

// Each step is an aligned word of memory. The first and the last may reach past the elements.
template <typename Wide>
FERRY_DEVICE void Measure(const ScaledFp8Step& step, Wide wide) {
  using Bits = typename Wide::Bits;
  constexpr int kWidth = sizeof(Bits);
  constexpr int kGroup = kWordBytes / kWidth;
  constexpr int kSteps = ConvertArguments::kStepsPerThread;

  int64_t index = -1;
  uint32_t largest = 0;  // Magnitudes order as their bits do.
  const auto flush = [&] {
    if (largest == 0) return;
    // A stale read costs only a needless atomic.
    std::byte* const scale = step.scales + index * sizeof(float);
    if (largest > Load<uint32_t>(scale)) AtomicMax(scale, largest);
    largest = 0;
  };
  ScaleCursor cursor = {step.grid};
  const auto take = [&](Bits bits) {
    if (const int64_t next = cursor.Next(); next != index) {
      flush();
      index = next;
    }
    const uint32_t magnitude = BitsOf(wide.Widen(bits)) & ~kFloatSign;
    if (magnitude < kFloatExponent && magnitude > largest) largest = magnitude;
  };

  for (int i = 0; i < kSteps; ++i) {
    const int64_t first = StepIndex(i, kSteps) * kGroup - Skew(step.wide, kWordBytes) / kWidth;
    int64_t next = first < 0 ? 0 : first;
    cursor.Seek(next);
    if (first >= 0 && first + kGroup <= step.count) {
      const auto word = Load<Word<kWordBytes>>(step.wide + first * kWidth);
      FERRY_UNROLL
      for (int j = 0; j < kGroup; ++j) take(word.parts[j * kWidth / 4] >> j * kWidth % 4 * 8);
    } else {
      for (; next < Min(first + kGroup, step.count); ++next) {
        take(Load<Bits>(step.wide + next * kWidth));
      }
    }
  }
  flush();
}

FERRY_KERNEL(divide, ScaledFp8Step) {
  if (const int64_t index = StepIndex(0, 1); index < arguments.count) {
    std::byte* const scale = arguments.scales + index * sizeof(float);
    Store(scale, ScaleFor(Load<float>(scale)));
  }
}

#define FERRY_SCALED_PAIR(dtype, Codec, fp8, kFormat)                           \
  FERRY_KERNEL(scaled_##dtype##_to_##fp8, ScaledFp8Step) {                      \
    Convert({arguments.wide, arguments.codes, arguments.count}, Codec(),        \
            ScaledCodec<kFormat>{arguments.scales, {arguments.grid}});          \
  }                                                                             \
  FERRY_KERNEL(scaled_##fp8##_to_##dtype, ScaledFp8Step) {                      \
    Convert({arguments.codes, arguments.wide, arguments.count},                 \
            ScaledCodec<kFormat>{arguments.scales, {arguments.grid}}, Codec()); \
  }

#define FERRY_SCALED_KERNELS(dtype, Codec)                                      \
  FERRY_KERNEL(measure_##dtype, ScaledFp8Step) { Measure(arguments, Codec()); } \
  FERRY_SCALED_PAIR(dtype, Codec, float8_e4m3fn, kE4M3FNFormat)                 \
  FERRY_SCALED_PAIR(dtype, Codec, float8_e5m2, kE5M2Format)                     \
  FERRY_SCALED_PAIR(dtype, Codec, float8_e4m3fnuz, kE4M3FNUZFormat)             \
  FERRY_SCALED_PAIR(dtype, Codec, float8_e5m2fnuz, kE5M2FNUZFormat)

FERRY_SCALED_KERNELS(float32, Float32Codec)
FERRY_SCALED_KERNELS(float16, Float16Codec)
FERRY_SCALED_KERNELS(bfloat16, BFloat16Codec)

}  // namespace ferry::cuda
