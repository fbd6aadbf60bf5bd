// The packed weight formats. A Block is the block of the same name in weights/formats.py with
// each field interleaved over a panel's rows, so packing changes no value and adds no bytes.
//
// Layout: a matrix is [panel of kPanel rows][block of columns], and a Block is [field][...][row].
// Accessors take the block, a group of 32 columns within it, and the first of kLanes rows.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

constexpr int kGroup = 32;

struct FloatFormat {
  static constexpr bool kQuantised = false, kIsGrid = false;
  static constexpr int kGroups = 1;
};

struct Float32 : FloatFormat {
  struct Block {
    float values[kGroup][kPanel];
  };
  PLANCHA_INLINE static F32 weights(const Block& block, int, int column, int row) {
    return load<F32>(&block.values[column][row]);
  }
};

struct Float16 : FloatFormat {
  struct Block {
    uint16_t values[kGroup][kPanel];
  };
  PLANCHA_INLINE static F32 weights(const Block& block, int, int column, int row) {
    return load_f16(&block.values[column][row]);
  }
};

// Columns stay in pairs, so that widening either takes one instruction and crosses no lanes.
struct BFloat16 : FloatFormat {
  struct Block {
    uint32_t pairs[kGroup / 2][kPanel];
  };
  PLANCHA_INLINE static F32 weights(const Block& block, int, int column, int row) {
    const U32 pairs = load<U32>(&block.pairs[column / 2][row]);
    return F32(column % 2 ? pairs & 0xffff0000 : pairs << 16);
  }
};

struct Fp8 : FloatFormat {
  static constexpr int kGroups = 4;
  struct Block {
    float scale[kPanel];
    int8_t values[kGroups][kGroup][kPanel];
  };
  PLANCHA_INLINE static F32 weights(const Block& block, int group, int column, int row) {
    return load_e4m3(&block.values[group][column][row]) * (load<F32>(&block.scale[row]) * 256);
  }
};

// A weight is scale * (code - kZero), plus a minimum if the format has one. Both cover a span
// of columns, and a step is four. Codes are unsigned and at most kMaxCode, or else signed bytes.
constexpr int kSigned = 0;

template <int MaxCode, int Zero, int Span = kGroup, int Groups = 1>
struct QuantisedFormat {
  static constexpr bool kQuantised = true, kIsGrid = false;
  static constexpr int kMaxCode = MaxCode, kZero = Zero, kSpan = Span, kGroups = Groups;
};

template <class Format>
concept HasMinimum = requires(typename Format::Block block) { Format::minimum(block, 0, 0, 0); };

// Where bytes are multiplied only in pairs, signed codes are multiplied as int16s.
#ifdef PLANCHA_DOT_PAIRS
constexpr bool kWidensSigned = true;
#else
constexpr bool kWidensSigned = false;
#endif

// A step's even columns or its odd ones, as int16s.
template <class Format>
PLANCHA_INLINE I16 wide_codes(const typename Format::Block& block, int group, int step, int odd,
                              int row) {
  if constexpr (requires { Format::kIsWide; })
    return I16(Format::codes(block, group, 2 * step + odd, row));
  else
    return I16(Format::codes(block, group, step, row) << (odd ? 0 : 8)) >> 8;
}

// One group of a panel with nothing left to work out: a byte for each code, or an int16. Formats
// that agree on these four facts unpack to the same type, so they share the code that multiplies
// it.
template <int MaxCode, int Zero, int Span, bool Minimum>
struct Unpacked : QuantisedFormat<MaxCode, Zero, Span> {
  static constexpr bool kIsWide = kWidensSigned && MaxCode == kSigned;
  struct alignas(64) Block {
    uint32_t codes[kGroup / 4 * (1 + kIsWide)][kPanel];
    float scales[kGroup / Span * (1 + Minimum)][kPanel];  // and then the minimums
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return load<U32>(block.codes[step] + size_t(row));
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int, int span, int row) {
    return load<F32>(block.scales[span] + size_t(row));
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int, int span, int row)
    requires Minimum
  {
    return load<F32>(block.scales[kGroup / Span + span] + size_t(row));
  }
};

template <class Format>
using UnpackedOf = Unpacked<Format::kMaxCode, Format::kZero, Format::kSpan, HasMinimum<Format>>;

template <class Format>
PLANCHA_INLINE void unpack(const typename Format::Block& block, int group,
                           typename UnpackedOf<Format>::Block& out) {
  for (int row = 0; row < kPanel; row += kLanes) {
    PLANCHA_UNROLL
    for (int step = 0; step < kGroup / 4; ++step) {
      if constexpr (UnpackedOf<Format>::kIsWide)
        for (int odd : {0, 1})
          store(&out.codes[2 * step + odd][row], wide_codes<Format>(block, group, step, odd, row));
      else
        store(&out.codes[step][row], Format::codes(block, group, step, row));
    }
    PLANCHA_UNROLL
    for (int span = 0; span < kGroup / Format::kSpan; ++span) {
      store(&out.scales[span][row], Format::scale(block, group, span, row));
      if constexpr (HasMinimum<Format>)
        store(&out.scales[kGroup / Format::kSpan + span][row],
              Format::minimum(block, group, span, row));
    }
  }
}

// A row's last block may be only partly used.
template <class Format>
size_t blocks_per_panel(const Matrix& matrix) {
  return ceil_div(matrix.columns, kGroup * Format::kGroups);
}

template <class Format>
const typename Format::Block* panel_blocks(const Matrix& matrix, int panel) {
  return reinterpret_cast<const typename Format::Block*>(matrix.data) +
         panel * blocks_per_panel<Format>(matrix);
}

template <class Format>
void read_row(const Matrix& matrix, int row, Range columns, float* out) {
  const auto* blocks = panel_blocks<Format>(matrix, row / kPanel);
  const int lane = row % kLanes, first = row % kPanel - lane;
  for (int column = columns.begin; column < columns.end; ++column) {
    const auto& block = blocks[column / kGroup / Format::kGroups];
    const int group = column / kGroup % Format::kGroups, within = column % kGroup;
    if constexpr (Format::kQuantised) {
      const auto code =
          int8_t(Format::codes(block, group, within / 4, first)[lane] >> within % 4 * 8);
      const float scale = Format::scale(block, group, within / Format::kSpan, first)[lane];
      if constexpr (requires { &Format::zero; })
        out[column] = scale * float(code - Format::zero(block, first)[lane]);
      else if constexpr (HasMinimum<Format>)
        out[column] = scale * float(code - Format::kZero) +
                      Format::minimum(block, group, within / Format::kSpan, first)[lane];
      else
        out[column] = scale * float(code - Format::kZero);
    } else {
      out[column] = Format::weights(block, group, within, first)[lane];
    }
  }
}

}  // namespace plancha::PLANCHA_ISA
