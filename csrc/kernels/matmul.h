// One tile template multiplies every weight format, for one token or a thousand.
//
// Layout: weights are [panel][block], as in formats.h. Packed activations are
// [tile][group][token of the tile], as in groups.h. Outputs are rows of floats.
#pragma once

#include "kernels/vnni_group.h"

namespace plancha::PLANCHA_ISA {

// Some kinds of group are in units that belong to the whole row.
template <class Format>
concept HasUnit = requires { &Group<Format>::unit; };

template <class Format>
void pack(const float* row, int columns, int token, Tiling tiling, std::byte* packed) {
  const int groups = columns / kGroup, first = token - token % tiling.tile_tokens;
  const int tokens = smaller(tiling.tile_tokens, tiling.tokens - first);
  auto* out = reinterpret_cast<Group<Format>*>(packed) + size_t(first) * groups + (token - first);
  if constexpr (HasUnit<Format>)
    Group<Format>::assign_row(row, columns, out, tokens);
  else
    for (int group = 0; group < groups; ++group) out[group * tokens].assign(row + group * kGroup);
}

// Keeps memory busy while the arithmetic runs. A panel that is passed over once is fetched a
// little ahead of its use. One that takes several passes fetches the next, a slice in each.
template <class Format>
class Lookahead {
 public:
  Lookahead(const void* panel, size_t panel_bytes, int passes, size_t lead_bytes)
      : next_(static_cast<const char*>(panel) + (passes == 1 ? lead_bytes : panel_bytes)),
        stride_(ceil_div(kGroupBytes, passes)) {}

  PLANCHA_INLINE void advance() {
    for (int offset = 0; offset < stride_; offset += 64)
      __builtin_prefetch(next_ + offset, 0, kLocality);
    next_ += stride_;
  }

 private:
  static constexpr int kGroupBytes = sizeof(typename Format::Block) / Format::kGroups;
  // Fetching into L1 gains 5% on quantised weights, and loses as much on longer float blocks.
  static constexpr int kLocality = Format::kQuantised ? 3 : 2;

  const char* next_;
  int stride_;
};

PLANCHA_INLINE F32 activate(F32 x, const Activation& activation) {
  x = min(splat(activation.limit), x);
  const F32 exponent = x * fma(x * x, splat(-activation.cubic), splat(-activation.slope));
  return x / (1.f + exp(min(splat(88.f), exponent)));
}

// Kept out of line, as it is the same for every format and tile shape.
[[gnu::noinline]] inline void finish(const Product& product, const F32* sums, int tokens,
                                     int vectors, int first_token, int first_row) {
  const Activation activation = product.activation;
  for (int token = first_token; token < first_token + tokens; ++token) {
    const float* correction = product.corrections ? product.corrections[token] : nullptr;
    for (int row = first_row; row < first_row + vectors * kLanes; row += kLanes) {
      F32 y = *sums++;
      if (product.bias) y += load<F32>(product.bias + row);
      if (correction) y += load<F32>(correction + row);
      if (product.finish == Finish::kAdd) y += load<F32>(product.operand[token] + row);
      if (product.finish == Finish::kActivate) y = activate(y, activation);
      if (product.finish == Finish::kGate) {
        const F32 limit = splat(activation.limit);
        y = (min(limit, max(-limit, y)) + activation.shift) *
            activate(load<F32>(product.operand[token] + row), activation);
      }
      store(product.out[token] + row, y);
    }
  }
}

template <class Format, int Tokens>
[[gnu::noinline]] void multiply_tile(const Product& product, const Group<Format>* inputs,
                                     int first_token, int panel, Lookahead<Format>& lookahead) {
  constexpr int kVectors = tile_vectors(Group<Format>::kTileSums, Tokens);
  const auto* blocks = panel_blocks<Format>(product.matrix, panel);
  const unsigned groups = product.matrix.columns / kGroup;
  Lookahead<Format> ahead = lookahead;
  for (int row = 0; row < kPanel; row += kVectors * kLanes) {
    F32 sums[Tokens][kVectors] = {};
    for (unsigned group = 0; group < groups; ++group) {
      ahead.advance();
      Group<Format>::accumulate(sums, inputs + size_t(group) * Tokens,
                                blocks[group / Format::kGroups], group % Format::kGroups, row);
    }
    // Passing `sums` itself would pin it to memory throughout the loop above.
    F32 results[Tokens * kVectors];
    PLANCHA_UNROLL
    for (int i = 0; i < Tokens * kVectors; ++i) {
      results[i] = sums[i / kVectors][i % kVectors];
      if constexpr (HasUnit<Format>) results[i] *= inputs[i / kVectors].unit;
    }
    finish(product, results, Tokens, kVectors, first_token, panel * kPanel + row);
  }
  lookahead = ahead;
}

template <class Format>
void multiply(const Product& product, const std::byte* packed, Tiling tiling, Range tiles,
              Range panels, int prefetch_bytes) {
  using Input = Group<Format>;
  const size_t groups = product.matrix.columns / kGroup;
  const size_t panel_bytes =
      blocks_per_panel<Format>(product.matrix) * sizeof(typename Format::Block);
  const int passes = (tiles.end - tiles.begin) * kPanelVectors /
                     tile_vectors(Input::kTileSums, tiling.tile_tokens);
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    Lookahead<Format> lookahead(panel_blocks<Format>(product.matrix, panel), panel_bytes, passes,
                                prefetch_bytes);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int first = tile * tiling.tile_tokens;
      const auto* inputs = reinterpret_cast<const Input*>(packed) + first * groups;
      with_constant<Input::kTileTokens>(
          smaller(tiling.tile_tokens, tiling.tokens - first), [&]<int Tokens>() {
            multiply_tile<Format, Tokens>(product, inputs, first, panel, lookahead);
          });
    }
  }
}

template <class Format>
constexpr WeightFormat describe(const char* name) {
  return {.name = name,
          .block_columns = kGroup * Format::kGroups,
          .block_bytes = sizeof(typename Format::Block) / kPanel,
          .packed_group_bytes = sizeof(Group<Format>),
          .max_tile_tokens = Group<Format>::kTileTokens,
          .is_integer = Format::kQuantised,
          .pack = pack<Format>,
          .multiply = multiply<Format>,
          .read_row = read_row<Format>};
}

}  // namespace plancha::PLANCHA_ISA
