// One tile template multiplies every weight format, for one token or a thousand. A few tokens read
// the weights as they are stored. For more, a chunk of a panel is first unpacked into L1, and all
// the tiles pass over that. Both ways do the same arithmetic, so they give the same bits.
//
// Layout: weights are [panel][block], as in formats.h. Packed activations are
// [tile][group][token of the tile], as in groups.h. Outputs are rows of floats.
#pragma once

#include "kernels/finish.h"
#include "kernels/lookahead.h"

#ifdef PLANCHA_DOT_PAIRS
#include "kernels/pair_groups.h"
#elif defined(PLANCHA_I8MM)
#include "kernels/i8mm.h"
#else
#include "kernels/quad_groups.h"
#endif

namespace plancha::PLANCHA_ISA {

template <class Format>
constexpr auto group_for() {
  if constexpr (Format::kQuantised)
    return std::type_identity<GroupFor<UnpackedOf<Format>>>();
  else
    return std::type_identity<FloatGroup>();
}

template <class Format>
using Group = typename decltype(group_for<Format>())::type;

template <class Format>
constexpr int kGroupBytes = sizeof(typename Format::Block) / Format::kGroups;

template <class Format>
#ifdef PLANCHA_I8MM
constexpr bool kUnpacks = Format::kQuantised;
#else
// Codes that are bytes already have nothing to gain, unless they have to be widened.
constexpr bool kUnpacks =
    Format::kQuantised && (kGroupBytes<Format> < kGroup * kPanel || kWidensSigned);
#endif

// Some kinds of group are in units that belong to the whole row.
template <class Input>
concept HasUnit = requires { &Input::unit; };

template <class Input>
void pack(const float* row, int columns, Range own, int token, Tiling tiling, std::byte* packed) {
  const int groups = columns / kGroup, tile = tiling.tile_of(token);
  const int first = tiling.first_of(tile), tokens = tiling.first_of(tile + 1) - first;
  Input* out = reinterpret_cast<Input*>(packed) + size_t(first) * groups + (token - first);
  if constexpr (HasUnit<Input>) {
    // A lane works out each scale, and a group has two.
    constexpr int kBatch = kLanes / 2;
    const float unit = unit_of(row, columns);
    alignas(64) float last[kBatch * kGroup];
    for (int group = own.begin; group < own.end; group += kBatch) {
      const int count = smaller(kBatch, own.end - group);
      const float* x = row + group * kGroup;
      if (count < kBatch) {
        for (int i = 0; i < kBatch * kGroup; i += kLanes)
          store(last + i, i < count * kGroup ? load<F32>(x + i) : F32{});
        x = last;
      }
      Input::assign_batch(x, unit, count, out + group * tokens, tokens);
    }
  } else {
    for (int group = own.begin; group < own.end; ++group)
      out[group * tokens].assign(row + group * kGroup);
  }
}

template <class Input>
PLANCHA_INLINE void finish_tile(const Product& product, const PanelSums* sums, const Input* inputs,
                                Range tokens, int panel) {
  for (int t = 0; t < tokens.end - tokens.begin; ++t) {
    float unit = 1;
    if constexpr (HasUnit<Input>) unit = inputs[t].unit;
    finish(product, sums[t], unit, tokens.begin + t, panel);
  }
}

// Adds the products of a tile's tokens and some of a panel's groups to their sums.
template <class Format, class Input, int TileSums, int Tokens, bool IsStream = false>
[[gnu::noinline]] void add_groups(PanelSums* out, const Input* inputs,
                                  const typename Format::Block* blocks, unsigned groups,
                                  Lookahead& lookahead) {
  constexpr int kVectors = tile_vectors(TileSums, Tokens);
  // Fetching into L1 gains 5% on quantised weights, and loses as much on longer float blocks.
  constexpr int kLocality = Format::kQuantised ? 3 : 2, kLines = Tokens <= 2 ? 3 : 1;
  // For a token or two, finding a group's bits in its block would be a fifth of the work. With
  // more tokens, the unrolled code outgrows the CPU's cache of decoded instructions.
  constexpr unsigned kUnrolled = Tokens <= 2 && Format::kGroups == 8 && !Format::kIsGrid ? 8 : 1;
  Lookahead ahead = lookahead;
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    F32 sums[Tokens][kVectors];
    PLANCHA_UNROLL
    for (int i = 0; i < Tokens * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = out[i / kVectors][first + i % kVectors];
    for (unsigned begin = 0; begin < groups; begin += kUnrolled) {
      PLANCHA_UNROLL
      for (unsigned i = 0; i < kUnrolled; ++i) {
        if (begin + i == groups) break;
        // A group of floats is so large that fetching one in a burst would stall the arithmetic.
        if constexpr (IsStream && !Format::kQuantised) {
          constexpr int kBytes = kGroupBytes<Format> * kVectors / kPanelVectors;
          Input::template accumulate<Format, kBytes>(
              sums, inputs + size_t(begin) * Tokens, blocks[begin / Format::kGroups],
              begin % Format::kGroups, first * kLanes, ahead.next);
          ahead.next += kBytes;
          continue;
        }
        ahead.advance<kLines, kLocality>();
        Input::template accumulate<Format>(
            sums, inputs + size_t(begin + i) * Tokens, blocks[begin / Format::kGroups],
            kUnrolled > 1 ? i : begin % Format::kGroups, first * kLanes);
        // Or the compiler keeps the words that groups share, in registers that it does not have.
        if constexpr (kUnrolled > 1) asm volatile("" ::: "memory");
      }
    }
    PLANCHA_UNROLL
    for (int i = 0; i < Tokens * kVectors; ++i)
      out[i / kVectors][first + i % kVectors] = sums[i / kVectors][i % kVectors];
  }
  lookahead = ahead;
}

PLANCHA_INLINE const std::byte* bytes_of(const void* blocks) {
  return static_cast<const std::byte*>(blocks);
}

// One tile is bound by memory, and some cores read more from a few distant streams than from one,
// as each has a hardware prefetcher of its own. So their panels take turns, a chunk at a time.
template <class Format, int Tokens>
void multiply_streams(const Product& product, const Group<Format>* inputs, const Panels& panels,
                      int prefetch_bytes) {
  using Input = Group<Format>;
  constexpr int kChunk = larger(1, 5120 / sizeof(typename Format::Block)) * Format::kGroups;
  constexpr int kPasses = kPanelVectors / tile_vectors(Input::kTileSums, Tokens);
  const int groups = product.matrix.columns / kGroup;
  const auto blocks_of = [&](int panel) { return panel_blocks<Format>(product.matrix, panel); };
  const size_t distance =
      blocks_per_panel<Format>(product.matrix) * sizeof(typename Format::Block) * panels.distance;
  for (int panel = panels.first.begin; panel < panels.first.end; ++panel) {
    const int streams = ceil_div(panels.end - panel, panels.distance);
    const int lead = prefetch_bytes + kChunk * kGroupBytes<Format> * (streams - 1) / streams;
    Lookahead ahead = {bytes_of(blocks_of(panel)) + lead, kGroupBytes<Format> / kPasses, distance,
                       distance * (streams - 1)};
    PanelSums sums[kMaxStreams][Tokens];
    std::memset(sums, 0, streams * sizeof *sums);
    const int chunk = streams == 1 && kPasses == 1 ? groups : kChunk;
    for (int first = 0; first < groups; first += chunk)
      for (int stream = 0; stream < streams; ++stream)
        add_groups<Format, Input, Input::kTileSums, Tokens, true>(
            sums[stream], inputs + first * Tokens,
            blocks_of(panel + stream * panels.distance) + first / Format::kGroups,
            smaller(chunk, groups - first), ahead);
    for (int stream = 0; stream < streams; ++stream)
      finish_tile(product, sums[stream], inputs, {0, Tokens}, panel + stream * panels.distance);
  }
}

// Each chunk of a panel fetches the next, a slice in each pass. A panel of floats would crowd even
// L2, so they go in chunks that stay in L1 while the tiles pass over them.
template <class Format>
void multiply_stored(const Product& product, const Group<Format>* packed, Tiling tiling,
                     Range tiles, Range panels) {
  using Input = Group<Format>;
  constexpr int kChunk =
      Format::kQuantised ? 1 << 30
                         : larger(1, (16 << 10) / sizeof(typename Format::Block)) * Format::kGroups;
  const int groups = product.matrix.columns / kGroup, first_token = tiling.first_of(tiles.begin);
  const int passes = (tiles.end - tiles.begin) * kPanelVectors /
                     tile_vectors(Input::kTileSums, tiling.first_of(1));
  PanelSums sums[(Format::kQuantised ? 1 : kMaxBlockTiles) * Input::kTileTokens];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    for (int first = 0; first < groups; first += kChunk) {
      const int count = smaller(kChunk, groups - first);
      const auto* blocks = panel_blocks<Format>(product.matrix, panel) + first / Format::kGroups;
      Lookahead ahead = {bytes_of(blocks) + count * kGroupBytes<Format>,
                         ceil_div(smaller(kChunk, groups) * kGroupBytes<Format>, count * passes)};
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range tokens = {tiling.first_of(tile), tiling.first_of(tile + 1)};
        const Input* inputs = packed + size_t(tokens.begin) * groups;
        PanelSums* own = sums + (groups > kChunk ? tokens.begin - first_token : 0);
        with_constant<Input::kTileTokens>(tokens.end - tokens.begin, [&]<int Tokens>() {
          if (first == 0) std::memset(own, 0, Tokens * sizeof *own);
          add_groups<Format, Input, Input::kTileSums, Tokens>(own, inputs + first * Tokens, blocks,
                                                              count, ahead);
        });
        if (first + count == groups) finish_tile(product, own, inputs, tokens, panel);
      }
    }
  }
}

// Each chunk fetches the stored form of the next, a slice in each pass.
template <class Format>
void multiply_unpacked(const Product& product, const Group<Format>* packed, Tiling tiling,
                       Range tiles, Range panels) {
  using Input = Group<Format>;
  using Plain = UnpackedOf<Format>;
  // Unpacked, these take 20 KB, which leaves room in L1 for a tile's activations.
  constexpr int kChunkGroups = Plain::kIsWide ? 8 : 16;
  static_assert(kChunkGroups % Format::kGroups == 0);
  const int groups = product.matrix.columns / kGroup, first_token = tiling.first_of(tiles.begin);
  const int passes = (tiles.end - tiles.begin) * kPanelVectors /
                     tile_vectors(kUnpackedTileSums, tiling.first_of(1));
  typename Plain::Block chunk[kChunkGroups];
  PanelSums sums[kMaxBlockTiles * kUnpackedTileTokens];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::memset(sums, 0, (tiling.first_of(tiles.end) - first_token) * sizeof *sums);
    for (int first = 0; first < groups; first += kChunkGroups) {
      const int count = smaller(kChunkGroups, groups - first);
      const auto* blocks = panel_blocks<Format>(product.matrix, panel) + first / Format::kGroups;
      for (unsigned group = 0; group < unsigned(count); ++group)
        unpack<Format>(blocks[group / Format::kGroups], group % Format::kGroups, chunk[group]);
#ifdef PLANCHA_I8MM
      for (int group = 0; group < count; ++group) zip_codes(chunk[group].codes);
#endif
      Lookahead ahead = {bytes_of(blocks) + count * kGroupBytes<Format>,
                         ceil_div(kChunkGroups * kGroupBytes<Format>, count * passes)};
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range tokens = {tiling.first_of(tile), tiling.first_of(tile + 1)};
        const Input* inputs = packed + size_t(tokens.begin) * groups;
        PanelSums* own = sums + (tokens.begin - first_token);
        with_constant<kUnpackedTileTokens>(tokens.end - tokens.begin, [&]<int Tokens>() {
#ifdef PLANCHA_I8MM
          add_zipped_groups<Plain, Tokens>(own, inputs + first * Tokens, chunk, count, ahead);
#else
          add_groups<Plain, Input, kUnpackedTileSums, Tokens>(own, inputs + first * Tokens, chunk,
                                                              count, ahead);
#endif
        });
        if (first + count == groups) finish_tile(product, own, inputs, tokens, panel);
      }
    }
  }
}

template <class Format>
void multiply(const Product& product, const std::byte* packed, Tiling tiling, Range tiles,
              const Panels& panels, int prefetch_bytes) {
  const auto* inputs = reinterpret_cast<const Group<Format>*>(packed);
  if constexpr (kUnpacks<Format>)
    if (tiling.unpacks)
      return multiply_unpacked<Format>(product, inputs, tiling, tiles, panels.first);
  if (!tiling.streams())
    return multiply_stored<Format>(product, inputs, tiling, tiles, panels.first);
  with_constant<Group<Format>::kTileTokens>(tiling.tile_tokens, [&]<int Tokens>() {
    multiply_streams<Format, Tokens>(product, inputs, panels, prefetch_bytes);
  });
}

template <class Format>
constexpr WeightFormat describe(const char* name) {
  return {.name = name,
          .block_columns = kGroup * Format::kGroups,
          .block_bytes = sizeof(typename Format::Block) / kPanel,
          .packed_group_bytes = sizeof(Group<Format>),
          .max_tile_tokens = Group<Format>::kTileTokens,
          .max_unpacked_tile_tokens = kUnpacks<Format> ? kUnpackedTileTokens : 0,
          .is_integer = Format::kQuantised,
          .pack = pack<Group<Format>>,
          .multiply = multiply<Format>,
          .read_row = read_row<Format>};
}

}  // namespace plancha::PLANCHA_ISA
