// What the runtime may ask of the kernels. A kernel computes any slice of an output, with no
// threads, allocation or state, and gives the same bits however the output is sliced.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plancha {

// Matrices are interleaved in panels of this many rows, so that a vector's lanes are outputs
// and no sum ever crosses lanes. Every row of activations is padded with zeros to a multiple.
constexpr int kPanel = 32;
// A KV page holds one panel of keys.
constexpr int kPageTokens = kPanel;
// Attention starts afresh at every multiple of this position. Changing it changes the bits.
constexpr int kSegmentPages = 8;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
// That of latent attention: a latent of 512, and 64 dimensions that RoPE turns.
constexpr int kMaxHeadDim = 576;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int padded(int width) { return ceil_div(width, kPanel) * kPanel; }

// Activations, one row a token.
struct Rows {
  float* data = nullptr;
  int width = 0;

  float* operator[](int row) const { return data + size_t(row) * padded(width); }
};

struct Matrix {
  const std::byte* data;
  int columns;  // padded
};

// What becomes of a product y, after its bias is added.
enum class Finish {
  kStore,     // out = y
  kAdd,       // out = y + operand
  kActivate,  // out = activation(y)
  kGate,      // out = (y, kept within the limit, + shift) * activation(operand)
};

// x * sigmoid(slope * x + cubic * x^3), with x capped at the limit: SiLU, GELU and their kin.
struct Activation {
  float slope, cubic, limit, shift;
  bool squares = false;  // whether the result is multiplied by x once more
  bool is_erf = false;   // if so, the normal distribution's CDF stands in place of the sigmoid
};

struct FloatSpan {
  const float* data = nullptr;
  int size = 0;
};

struct Range {
  int begin, end;
};

// The smallest part of a head that is worth a task: a cache line of floats.
constexpr int kHeadPiece = 16;

// The arguments of a row-wise op. Each op says what it makes of them, in rowwise.h.
struct RowCall {
  Rows inputs[2];
  FloatSpan weights[2];
  float number;
  int size;
  Rows out;
  Range columns = {0, out.width};  // to write
};

// An op in which each row of the output depends only on the same row of the inputs.
struct RowOp {
  const char* name;
  bool (*fits)(const RowCall&);  // whether `run` would stay within its arguments
  void (*run)(const RowCall&, int row);
  // If not null, the op can write any pieces of a row that have this many columns each. It reads no
  // others, but for the rest of the runs of the call's size that they lie in.
  int (*piece_columns)(const RowCall&) = nullptr;
};

struct Product {
  Matrix matrix;
  const float* bias;  // or null
  Finish finish;
  Activation activation;
  Rows operand;  // may be `out`
  Rows out;
  // If not null, then for each token a row to add beside the bias, or null.
  const float* const* corrections = nullptr;
};

// An adapter's change to one matrix. A rank of 0 changes nothing.
struct LowRank {
  const float* down = nullptr;  // [rank][inputs]
  const float* up = nullptr;    // [rank][outputs]
  int rank = 0;
  int inputs = 0, outputs = 0;  // padded
};

// How a step's tokens are grouped into matmul tiles. The first few have one token more.
struct Tiling {
  int tiles;
  int tile_tokens;
  int longer_tiles;
  bool unpacks;  // whether there are enough tokens to pay for unpacking the weights

  // Whether the weights are only passed over once, as they arrive from memory.
  constexpr bool streams() const { return tiles == 1 && !unpacks; }
  constexpr int first_of(int tile) const {
    return tile * tile_tokens + (tile < longer_tiles ? tile : longer_tiles);
  }
  constexpr int tile_of(int token) const {
    return token < first_of(longer_tiles) ? token / (tile_tokens + 1)
                                          : (token - longer_tiles) / tile_tokens;
  }
};

// The most tiles that one call of `multiply` may be given.
constexpr int kMaxBlockTiles = 64;

constexpr int kMaxStreams = 8;

// A run of panels. If the tiling streams, then also those that are a multiple of `distance` further
// on, up to `end`.
struct Panels {
  Range first;
  int distance, end;
};

// The grids of GGUF's IQ2 and IQ3 types, as weights/grid_formats.py lays them out. They are written
// once, before any matrix needs them.
constexpr int kGridWords = 256 + 256 + 256 + 2048;
[[gnu::visibility("hidden")]] inline uint32_t grid_words[kGridWords];

struct WeightFormat {
  const char* name;
  int block_columns;
  int block_bytes;         // of one row
  int packed_group_bytes;  // that `pack` makes of 32 activations
  int max_tile_tokens;
  int max_unpacked_tile_tokens;  // 0 if it is never unpacked
  bool is_integer;
  // Writes some groups of one token's activations where `multiply` wants them. It may read all.
  void (*pack)(const float* row, int columns, Range groups, int token, Tiling, std::byte* packed);
  void (*multiply)(const Product&, const std::byte* packed, Tiling, Range tiles, const Panels&,
                   int prefetch_bytes);
  void (*read_row)(const Matrix&, int row, Range columns, float* out);
};

// An unnormalised attention result: padded(head_dim) weighted values, the top score, the total.
constexpr int summary_size(int head_dim) { return padded(head_dim) + 16; }

struct Query {
  const float* vector;
  Range keys;  // those of the segment that it may see, at least one
  float* summary;
  Range gap = {};            // except for these
  float* weights = nullptr;  // if not null, receives exp(score - top) for each page that it sees
  const uint32_t* unchosen = nullptr;  // if not null, a bit for each further key to leave out
};

// A slab is one KV head's share of a page.
struct Segment {
  const std::byte* slabs[kSegmentPages];
  const std::byte* upcoming[kSegmentPages];  // those that will probably be read next, to prefetch
  int head_dim;
  float scale;
  const float* centroids;  // for a format that has them: [key, value][kCentroids][head_dim]
  Range dims = {0, padded(head_dim)};  // of the values, to sum; whole panels
};

constexpr int kCentroids = 16;
// No format takes more than floats would.
constexpr int kMaxTokenBytes = 2 * kMaxHeadDim * sizeof(float);
constexpr Range kWholeToken = {0, kMaxTokenBytes};

// A token's key and value are encoded as one run of bytes, which a slab holds scattered, so that
// a vector's lanes are outputs. A slab is thus kPageTokens times as large.
struct KvFormat {
  const char* name;
  // If so, the caller subtracts two, and names them in the token's last two bytes.
  bool has_centroids;
  int (*token_bytes)(int head_dim);
  void (*encode)(const float* key, const float* value, int head_dim, std::byte* token);
  // Writes the pieces that start among these bytes of the token.
  void (*put)(const std::byte* token, int head_dim, int slot, Range bytes, std::byte* slab);
  void (*take)(const std::byte* slab, int head_dim, int slot, std::byte* token);
  void (*attend)(const Segment&, const Query* queries, int count);
};

// One head of an input whose tokens see each other both ways, and of which nothing is cached.
struct BidirectionalHead {
  const float *queries, *keys, *values;  // the first token's
  float* out;
  size_t query_stride, kv_stride;  // `out` has the first
  int head_dim;
  float scale;
  int window;           // a token sees those that are nearer than this
  const float* biases;  // or null; biases[key - query] is added to a score
};

// For an input of this many tokens: its keys and values in panels, and a tile's scores.
constexpr int kMaxFloatTileTokens = 16;
constexpr size_t bidirectional_scratch_size(int tokens, int head_dim) {
  return size_t(padded(tokens) + kPanel) * (2 * padded(head_dim) + kMaxFloatTileTokens);
}

// Some tokens' way through one tile of a recurrent layer's state. `from` may be `to`.
struct Scan {
  const float* from;
  float* to;
  Rows x, out;  // there may be no `out`
  int tokens;
  const float* upcoming;  // the tile that will probably be next, to prefetch
};

// A causal convolution of each channel. A tile is the last inputs of this many channels.
constexpr int kTileChannels = 256;
constexpr int kMaxTaps = 16;

struct Convolution {
  const float* weights;  // [tap][padded channel], the oldest input's first, and then the biases
  int taps;
  bool has_silu;
};

// The gated delta rule or, without `corrects`, Mamba-2. A tile is kPanel columns of one head's
// state. These are the places of its inputs in a row.
struct RecurrenceTile {
  int query, key, value;
  int gates;  // the decay, and then the strength of the update
  int out;
  int key_dim, columns;
  bool corrects;  // whether what the state already holds for the key is taken from the value
  float skip;     // the share of the value that goes straight to the output
};

struct Kernels {
  const char* name;
  const WeightFormat* formats;
  int format_count;
  const KvFormat* kv_formats;
  int kv_format_count;
  const RowOp* row_ops;
  int row_op_count;

  void (*low_rank)(const LowRank&, const float* x, float* out);
  // out = x @ basis, which is [inputs][outputs].
  void (*rebase)(const float* x, const float* basis, int inputs, int outputs, float* out);
  float (*squared_distance)(const float* x, const float* y, int count);

  // The sum over heads of max(0, query @ key).
  float (*index_score)(const float* queries, int heads, const float* key, int dims);

  void (*attend_bidirectionally)(const BidirectionalHead&, int tokens, Range queries,
                                 float* scratch);

  void (*convolve)(const Convolution&, int tile, const Scan&);
  void (*recur)(const RecurrenceTile&, const Scan&);

  // Folds the next segment's summary into that of all before it. `dims` are whole panels.
  void (*merge)(float* summary, const float* next, int head_dim, Range dims);
  void (*normalise)(const float* summary, int head_dim, Range dims, float* out);

  // The first of the largest, or -1 if there is a NaN.
  int (*argmax)(const float* logits, int count);
  // Writes exp((logit - top) * scale) and returns the sum.
  float (*exponentiate)(const float* logits, int count, float top, float scale, float* out);

  int64_t (*read)(const std::byte* memory, size_t size, int streams);
  int64_t (*spin_integers)(int rounds);
  int64_t (*spin_floats)(int rounds);
};

}  // namespace plancha
