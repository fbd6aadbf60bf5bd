#include "runtime/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

namespace plancha {
namespace {

// That a segment serves, once it is fetched. From 4 to 64 it makes no difference.
constexpr int kTileTokens = 16;
// With fewer tasks than this, segments become tasks of their own if their summaries fit.
constexpr size_t kEnoughTasksPerThread = 8;
constexpr size_t kMaxSummaryFloats = 4 << 20;

int size_of(Range range) { return range.end - range.begin; }

}  // namespace

void Attention::plan(const Batch& batch) {
  batch_ = &batch;
  first_pages_.clear();
  for (size_t table = 0; table < batch.page_tables.size(); table += batch.groups) {
    const std::vector<int>& pages = batch.page_tables[table];
    const auto first = std::ranges::find_if(pages, [](int page) { return page >= 0; });
    first_pages_.push_back(first == pages.end() ? -1 : *first);
  }
  const auto first_page = [&](int token) { return first_pages_[batch.tokens[token].sequence]; };
  order_.resize(batch.tokens.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int a, int b) { return first_page(a) < first_page(b); });

  tiles_.clear();
  segment_tiles_.clear();
  slots_ = 0;
  for (int begin = 0, end = 0; begin < int(order_.size()); begin = end) {
    int segments = 0;
    for (; end < std::min(begin + kTileTokens, int(order_.size())) &&
           first_page(order_[end]) == first_page(order_[begin]);
         ++end)
      segments =
          std::max(segments, (member(end).position + member(end).ahead) / kSegmentTokens + 1);
    tiles_.push_back({{begin, end}, segments, int(segment_tiles_.size()), slots_});
    segment_tiles_.insert(segment_tiles_.end(), segments, int(tiles_.size()) - 1);
    slots_ += size_t(segments) * (end - begin);
  }
}

void Attention::run(const AttentionLayer& given) {
  const LayerCache& cache = given.cache;
  const size_t threads = pool_.size();
  int splits = 1;
  while (given.group() % splits ||
         (splits < given.group() && segment_tiles_.size() * cache.heads * splits < threads))
    ++splits;
  const int heads = cache.heads * splits, group = given.group() / splits;
  const Layer layer{given, splits, heads, group, size_t(group) * summary_size(cache.head_dim)};
  if (blank_slab_.size() < cache.slab_bytes) blank_slab_.resize(cache.slab_bytes);
  for (Workspace& workspace : workspaces_) {
    workspace.queries.reserve(kTileTokens * group);
    workspace.summaries.reserve(2 * kTileTokens * layer.token_floats);
  }
  const bool few_tasks = tiles_.size() * heads < kEnoughTasksPerThread * threads;
  const bool fits = slots_ * heads * layer.token_floats <= kMaxSummaryFloats;
  if (few_tasks && fits && segment_tiles_.size() > tiles_.size())
    run_by_segment(layer);
  else
    run_by_tile(layer);
}

Work Attention::work(const AttentionLayer& layer) const {
  std::set<int> pages;
  double keys = 0;
  for (int index = 0; index < int(order_.size()); ++index)
    for (int segment = 0; segment <= member(index).position / kSegmentTokens; ++segment) {
      const Query query = sight(layer, index, segment);
      if (size_of(query.keys) <= 0) continue;
      const int* table = pages_of(layer, member(index)).data() + segment * kSegmentPages;
      pages.insert(table + query.keys.begin / kPageTokens,
                   table + ceil_div(query.keys.end, kPageTokens));
      keys += size_of(query.keys) - size_of(query.gap);
    }
  pages.erase(-1);
  return {double(pages.size() * layer.cache.heads * layer.cache.slab_bytes),
          2 * keys * layer.queries.width};
}

// The keys of a segment that a member sees, which may be none, and the gap within them.
Query Attention::sight(const AttentionLayer& layer, int index, int segment) const {
  const Token& token = member(index);
  const int window = layer.rule.window;
  const int first = segment * kSegmentTokens, end = token.position + 1 - first;
  const int skipped = layer.rule.skips_first && segment == 0 && end > 1;
  const Range keys = {end > window ? end - window : skipped,
                      std::min(end + token.ahead * layer.rule.sees_spans, kSegmentTokens)};
  if (layer.unchosen && end > 0) {
    const uint32_t* words = (*layer.unchosen)[order_[index]].data() + segment * kSegmentPages;
    int left_out = 0;
    for (int page = 0; page < kSegmentPages; ++page) left_out += std::popcount(words[page]);
    return {nullptr, left_out < keys.end ? keys : Range{}, nullptr, {}, nullptr, words};
  }
  const Retention& retention = batch_->retention(token.sequence);
  const Range gap = {std::max(retention.prompt - first, keys.begin),
                     std::min(end - std::max(1, retention.recent), keys.end)};
  if (gap.begin >= gap.end) return {nullptr, keys, nullptr};
  if (gap.begin == keys.begin) return {nullptr, {gap.end, keys.end}, nullptr};
  if (gap.end == keys.end) return {nullptr, {keys.begin, gap.begin}, nullptr};
  return {nullptr, keys, nullptr, gap};
}

int Attention::runs_of_values(const Layer& layer, int tasks) const {
  return std::clamp(pool_.size() / tasks, 1, padded(layer.cache.head_dim) / kPanel);
}

// Tasks that share a head each score all its keys.
void Attention::run_by_tile(const Layer& layer) {
  const int tiles = int(tiles_.size()), runs = runs_of_values(layer, layer.heads * tiles);
  pool_.run(layer.heads * tiles * runs, [&](int task, int thread) {
    const QueryTile& tile = tiles_[task / runs % tiles];
    const int head = task / runs / tiles;
    const Range dims = share_in_pieces(padded(layer.cache.head_dim), kPanel, task % runs, runs);
    float* merged = workspaces_[thread].summaries.data();
    float* next = merged + kTileTokens * layer.token_floats;
    begin(layer, tile, head, merged);
    for (int segment = 0; segment < tile.segments; ++segment) {
      summarise(layer, tile, head, segment, dims, next, thread);
      merge(layer, tile, segment, dims, merged, next);
    }
    write(layer, tile, head, dims, merged);
  });
}

void Attention::run_by_segment(const Layer& layer) {
  segment_summaries_.reserve(kMaxSummaryFloats);
  const auto summaries = [&](const QueryTile& tile, int head, int segment) {
    const size_t slot = head * slots_ + tile.first_slot + size_t(segment) * size_of(tile.members);
    return segment_summaries_.data() + slot * layer.token_floats;
  };
  const int segments = int(segment_tiles_.size()), tiles = int(tiles_.size());
  const int head_dim = layer.cache.head_dim;
  pool_.run(layer.heads * segments, [&](int task, int thread) {
    const QueryTile& tile = tiles_[segment_tiles_[task % segments]];
    const int head = task / segments, segment = task % segments - tile.first_segment;
    summarise(layer, tile, head, segment, {0, padded(head_dim)}, summaries(tile, head, segment),
              thread);
  });
  // A task merges for one query head, or a part of one.
  const int merges = layer.heads * layer.group * tiles, runs = runs_of_values(layer, merges);
  pool_.run(merges * runs, [&](int task, int thread) {
    const QueryTile& tile = tiles_[task / runs % tiles];
    const int query_head = task / runs / tiles, head = query_head / layer.group;
    const Range dims = share_in_pieces(padded(head_dim), kPanel, task % runs, runs);
    float* merged = workspaces_[thread].summaries.data();
    for (int index = tile.members.begin; index < tile.members.end; ++index) {
      const size_t at = (index - tile.members.begin) * layer.token_floats +
                        query_head % layer.group * summary_size(head_dim);
      layer.begin(order_[index], query_head, merged);
      for (int segment = 0; segment < tile.segments; ++segment)
        if (size_of(sight(layer, index, segment).keys) > 0)
          kernels_.merge(merged, summaries(tile, head, segment) + at, head_dim, dims);
      kernels_.normalise(merged, head_dim, dims, layer.out[order_[index]] + query_head * head_dim);
    }
  });
}

bool Attention::share_pages(const Layer& layer, const Token& a, const Token& b, int segment) const {
  if (a.sequence == b.sequence) return true;
  if (std::min(a.position, b.position) + 1 < (segment + 1) * kSegmentTokens) return false;
  const int* ours = pages_of(layer, a).data() + segment * kSegmentPages;
  const int* theirs = pages_of(layer, b).data() + segment * kSegmentPages;
  return std::equal(ours, ours + kSegmentPages, theirs);
}

// Tasks go by head, then tile, then segment, and a thread takes them in order.
Attention::Cursor Attention::cursor_after(const Layer& layer, const QueryTile& tile,
                                          Cursor last) const {
  if (last.member + 1 < tile.members.end) return {last.member + 1, last.head, last.segment};
  if (last.segment + 1 < tile.segments) return {tile.members.begin, last.head, last.segment + 1};
  const int next = tile.members.end % int(order_.size());
  const int first_key = std::max(0, member(next).position - (layer.rule.window - 1));
  return {next, (last.head + (next == 0)) % layer.heads, first_key / kSegmentTokens};
}

// Past the sequence's last page, that one is repeated.
void Attention::find_slabs(const Layer& layer, Cursor cursor,
                           const std::byte* (&slabs)[kSegmentPages]) const {
  const std::vector<int>& pages = pages_of(layer, member(cursor.member));
  for (int i = 0; i < kSegmentPages; ++i) {
    const size_t index = std::min<size_t>(cursor.segment * kSegmentPages + i, pages.size() - 1);
    slabs[i] = pages[index] < 0 ? blank_slab_.data()
                                : layer.cache.slab(pages[index], cursor.head / layer.splits);
  }
}

void Attention::begin(const Layer& layer, const QueryTile& tile, int head, float* summaries) {
  for (int index = tile.members.begin; index < tile.members.end; ++index)
    for (int i = 0; i < layer.group; ++i, summaries += summary_size(layer.cache.head_dim))
      layer.begin(order_[index], head * layer.group + i, summaries);
}

void Attention::summarise(const Layer& layer, const QueryTile& tile, int head, int segment,
                          Range dims, float* summaries, int thread) {
  const int head_dim = layer.cache.head_dim;
  std::vector<Query>& queries = workspaces_[thread].queries;
  for (int begin = tile.members.begin, end = begin; begin < tile.members.end; begin = end) {
    queries.clear();
    for (; end < tile.members.end && share_pages(layer, member(begin), member(end), segment);
         ++end) {
      const Query seen = sight(layer, end, segment);
      float* summary = summaries + (end - tile.members.begin) * layer.token_floats;
      for (int i = 0; i < layer.group && size_of(seen.keys) > 0; ++i) {
        Query& query = queries.emplace_back(seen);
        query.vector = layer.query(order_[end], head * layer.group + i);
        query.summary = summary + i * summary_size(head_dim);
      }
    }
    if (queries.empty()) continue;

    Segment view = layer.cache.segment(head / layer.splits, layer.rule.scale);
    view.dims = dims;
    find_slabs(layer, {begin, head, segment}, view.slabs);
    find_slabs(layer, cursor_after(layer, tile, {end - 1, head, segment}), view.upcoming);
    layer.cache.format->attend(view, queries.data(), int(queries.size()));
  }
}

void Attention::merge(const Layer& layer, const QueryTile& tile, int segment, Range dims,
                      float* into, const float* next) {
  const int head_dim = layer.cache.head_dim;
  for (int row = 0; row < size_of(tile.members) * layer.group; ++row) {
    const int at = row * summary_size(head_dim);
    if (size_of(sight(layer, tile.members.begin + row / layer.group, segment).keys) > 0)
      kernels_.merge(into + at, next + at, head_dim, dims);
  }
}

void Attention::write(const Layer& layer, const QueryTile& tile, int head, Range dims,
                      const float* summaries) {
  const int head_dim = layer.cache.head_dim;
  for (int index = tile.members.begin; index < tile.members.end; ++index) {
    float* out = layer.out[order_[index]] + head * layer.group * head_dim;
    for (int i = 0; i < layer.group; ++i, summaries += summary_size(head_dim))
      kernels_.normalise(summaries, head_dim, dims, out + i * head_dim);
  }
}

}  // namespace plancha
