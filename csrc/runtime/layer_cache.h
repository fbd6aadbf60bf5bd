// One layer's part of the KV cache, and what the ways of attending to it have in common.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/api.h"

namespace plancha {

struct PagePool {
  std::byte* data;
  int pages;
  size_t page_bytes;
};

struct LayerCache {
  const KvFormat* format;
  std::byte* first_slab;
  size_t page_bytes, slab_bytes;
  int heads, head_dim;
  const float* mean_keys = nullptr;  // to subtract: [head][dim]
  const float* centroids = nullptr;  // [head][key, value][kCentroids][dim]
  int layer_group = 0;               // whose page table it uses

  int token_bytes() const { return format->token_bytes(head_dim); }
  std::byte* slab(int page, int head) const {
    return first_slab + page * page_bytes + head * slab_bytes;
  }
  // Its slabs are still to be filled in.
  Segment segment(int head, float scale) const;
  // Encodes one token's heads, `stride` bytes apart.
  void encode(const Kernels& kernels, const float* keys, const float* values, std::byte* out,
              size_t stride) const;
  // Writes to a page as large a share of each head's bytes as `columns` has of its dimensions.
  void store(const Kernels& kernels, const float* keys, const float* values, Range columns,
             int page, int slot) const;
};

struct AttentionRule {
  float scale;
  int window;                // how many keys a token sees, its own included
  const float* sinks;        // if not null, each query head's score for a key whose value is zero
  bool sees_spans = false;   // whether a token sees the rest of its two-way span
  bool skips_first = false;  // whether the first key is hidden from all but its own token
};

// For each row, a word for each page, with a bit for each key.
using KeyMasks = std::vector<std::vector<uint32_t>>;
static_assert(kPageTokens == 32);

struct AttentionLayer {
  LayerCache cache;
  AttentionRule rule;
  Rows queries, out;
  const KeyMasks* unchosen = nullptr;  // if the attention is sparse

  // Query heads to a KV head.
  int group() const { return queries.width / cache.head_dim / cache.heads; }
  const float* query(int row, int query_head) const {
    return queries[row] + query_head * cache.head_dim;
  }
  // Writes the summary of no keys.
  void begin(int row, int query_head, float* summary) const;
};

}  // namespace plancha
