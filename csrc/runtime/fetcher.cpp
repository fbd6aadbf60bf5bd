#include "runtime/fetcher.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace plancha {
namespace {

// Chosen tokens are scattered, so the CPU cannot guess them.
constexpr int kFetchAhead = 8, kLineBytes = 64;

}  // namespace

Fetcher::Fetcher(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {
  for (int thread = 0; thread < pool.size(); ++thread) workspaces_.push_back({Sweep(kernels)});
}

void Fetcher::store(const LayerCache& cache, const Sketch& sketch, const float* keys,
                    const float* values, int page, int slot) const {
  cache.encode(kernels_, keys, values, cache.slab(page, 0) + slot * cache.token_bytes(),
               cache.slab_bytes);
  const int dims = cache.head_dim, columns = sketch.cache.head_dim;
  for (int head = 0; head < cache.heads; ++head) {
    float turned[kMaxHeadDim];
    std::byte token[kMaxTokenBytes];
    kernels_.rebase(keys + head * dims, sketch.basis + head * dims * columns, dims, columns,
                    turned);
    for (int i = 0; i < columns; ++i) turned[i] -= sketch.cache.mean_keys[head * columns + i];
    sketch.cache.format->encode(turned, turned, columns, token);
    sketch.cache.format->put(token, columns, slot, kWholeToken, sketch.cache.slab(page, head));
  }
}

void Fetcher::run(const Batch& batch, const AttentionLayer& layer, const Sketch& sketch) {
  reserve(batch, layer, sketch);
  bytes_ = products_ = 0;
  const std::vector<Range> runs = sequence_rows(batch);
  const int count = int(runs.size());
  pool_.run(layer.cache.heads * count, [&](int index, int thread) {
    const Range run = runs[index % count];
    const Token& first = batch.tokens[run.begin];
    const Retention& retention = batch.retention(first.sequence);
    Workspace& work = workspaces_[thread];
    const Task task{layer, sketch, batch.page_table(first.sequence, layer.cache.layer_group),
                    index / count, work};

    const int tokens = run.end - run.begin;
    const int exact = std::clamp(retention.prompt - first.position, 0, tokens);
    if (exact) {
      work.chosen.resize(first.position + exact);
      std::iota(work.chosen.begin(), work.chosen.end(), 0);
      attend(task, {run.begin, run.begin + exact});
      work.sweep.write();
    }
    for (int row = run.begin + exact; row < run.end; ++row) {
      const int keys = batch.tokens[row].position + 1;
      estimate(task, row, keys);
      choose(work, retention, keys);
      attend(task, {row, row + 1});
      include_rest(task, keys);
      work.sweep.write();
    }
  });
}

void Fetcher::reserve(const Batch& batch, const AttentionLayer& layer, const Sketch& sketch) {
  size_t keys = 0;
  for (const Token& token : batch.tokens) keys = std::max<size_t>(keys, token.position + 1);
  keys = std::bit_ceil(keys + kSegmentTokens);
  const size_t group = layer.group();
  for (Workspace& work : workspaces_) {
    work.sweep.reserve(layer, int(batch.tokens.size()));
    work.slabs.reserve(kSegmentPages * layer.cache.slab_bytes);
    work.vectors.reserve(group * sketch.cache.head_dim);
    work.summaries.reserve(group * summary_size(sketch.cache.head_dim));
    work.weights.reserve(group * keys);
    work.tops.reserve(group * keys / kSegmentTokens);
    work.promise.reserve(keys);
    work.queries.resize(group);
    work.ranks.reserve(keys);
    work.chosen.reserve(keys);
  }
}

// A key's promise is its estimated weight beside the best key's, for the query that likes it most.
void Fetcher::estimate(const Task& task, int row, int keys) {
  const auto& [layer, sketch, pages, head, work] = task;
  const int group = layer.group(), dims = layer.cache.head_dim, columns = sketch.cache.head_dim;
  const int segments = ceil_div(keys, kSegmentTokens), last_page = (keys - 1) / kPageTokens;
  const size_t stride = size_t(segments) * kSegmentTokens;
  for (int i = 0; i < group; ++i)
    kernels_.rebase(layer.query(row, head * group + i), sketch.basis + head * dims * columns, dims,
                    columns, work.vectors.data() + i * columns);

  Segment segment = sketch.cache.segment(head, layer.rule.scale);
  for (int index = 0; index < segments; ++index) {
    for (int i = 0; i < kSegmentPages; ++i) {
      const int page = index * kSegmentPages + i;
      segment.slabs[i] = sketch.cache.slab(pages[std::min(page, last_page)], head);
      segment.upcoming[i] =
          sketch.cache.slab(pages[std::min(page + kSegmentPages, last_page)], head);
    }
    for (int i = 0; i < group; ++i)
      work.queries[i] = {.vector = work.vectors.data() + i * columns,
                         .keys = {0, std::min(keys - index * kSegmentTokens, kSegmentTokens)},
                         .summary = work.summaries.data() + i * summary_size(columns),
                         .weights = work.weights.data() + i * stride + index * kSegmentTokens};
    sketch.cache.format->attend(segment, work.queries.data(), group);
    for (int i = 0; i < group; ++i)
      work.tops.data()[i * segments + index] = work.queries[i].summary[padded(columns)];
  }

  float* __restrict promise = work.promise.data();
  std::fill_n(promise, keys, 0.f);
  for (int i = 0; i < group; ++i) {
    const float *tops = work.tops.data() + i * segments,
                *weights = work.weights.data() + i * stride;
    const float top = *std::max_element(tops, tops + segments);
    for (int first = 0; first < keys; first += kSegmentTokens) {
      const float share = std::exp(tops[first / kSegmentTokens] - top);
      for (int key = first; key < std::min(first + kSegmentTokens, keys); ++key)
        promise[key] = std::max(promise[key], share * weights[key]);
    }
  }
  bytes_ += int64_t(keys) * sketch.cache.token_bytes();
  products_ += int64_t(keys) * columns * group;
}

// The recent keys, and as many of those within the margin as the budget allows, in order.
void Fetcher::choose(Workspace& work, const Retention& retention, int keys) {
  const int older = std::max(0, keys - std::max(1, retention.recent));
  const size_t most = std::max(retention.chosen, int(retention.share * keys) - (keys - older));
  const float least = std::exp(-retention.margin), *promise = work.promise.data();
  const auto rank = [&](int key) {
    return uint64_t(std::bit_cast<uint32_t>(promise[key])) << 32 | uint32_t(key);
  };
  std::vector<int>& chosen = work.chosen;
  chosen.resize(older + 1);
  size_t count = 0;
  for (int key = 0; key < older; ++key) chosen[count] = key, count += promise[key] >= least;
  chosen.resize(count);
  if (count > most) {
    work.ranks.resize(count);
    std::ranges::transform(chosen, work.ranks.begin(), rank);
    const auto best_dropped = work.ranks.end() - most - 1;
    std::nth_element(work.ranks.begin(), best_dropped, work.ranks.end());
    std::erase_if(chosen, [&](int key) { return rank(key) <= *best_dropped; });
  }
  for (int key = older; key < keys; ++key) chosen.push_back(key);
}

// It goes by what `estimate` has left in the workspace.
void Fetcher::include_rest(const Task& task, int keys) {
  const auto& [layer, sketch, pages, head, work] = task;
  const int dims = layer.cache.head_dim, segments = ceil_div(keys, kSegmentTokens);
  if (int(work.chosen.size()) == keys) return;
  for (int i = 0; i < layer.group(); ++i) {
    const float* tops = work.tops.data() + i * segments;
    float* weights = work.weights.data() + size_t(i) * segments * kSegmentTokens;
    for (int key : work.chosen) weights[key] = 0;
    float top = *std::max_element(tops, tops + segments), total = 0;
    for (int first = 0; first < keys; first += kSegmentTokens)
      total += std::exp(tops[first / kSegmentTokens] - top) *
               std::reduce(weights + first, weights + std::min(first + kSegmentTokens, keys));
    // The sketches' scores lack the mean key's, which a format that takes it off also lacks.
    const float* mean = sketch.cache.mean_keys + head * dims;
    if (!layer.cache.mean_keys)
      top += layer.rule.scale *
             std::inner_product(mean, mean + dims, work.vectors.data() + i * dims, 0.f);
    float* summary = work.summaries.data();
    std::fill_n(summary, summary_size(dims), 0.f);
    for (int dim = 0; dim < dims; ++dim)
      summary[dim] = total * sketch.mean_values[head * dims + dim];
    summary[padded(dims)] = top;
    summary[padded(dims) + 1] = total;
    work.sweep.include(i, summary);
  }
}

// The last row sees all the chosen keys.
void Fetcher::attend(const Task& task, Range rows) {
  const LayerCache& cache = task.layer.cache;
  Workspace& work = task.work;
  const int keys = int(work.chosen.size()), tokens = rows.end - rows.begin;
  const int token_bytes = cache.token_bytes();
  const auto stored = [&](int index) {
    const unsigned key = work.chosen[std::min(index, keys - 1)];
    return cache.slab(task.pages[key / kPageTokens], task.head) + key % kPageTokens * token_bytes;
  };
  const auto slab = [&](int page) { return work.slabs.data() + page * cache.slab_bytes; };
  Segment segment = cache.segment(task.head, task.layer.rule.scale);
  for (int i = 0; i < kSegmentPages; ++i) segment.slabs[i] = segment.upcoming[i] = slab(i);

  work.sweep.begin(task.layer, task.head, rows, keys - tokens + 1);
  for (int first = 0; first < keys; first += kSegmentTokens) {
    for (int i = 0; i < std::min(kSegmentTokens, keys - first); ++i) {
      const std::byte* ahead = stored(first + i + kFetchAhead);
      for (int at = 0; at < token_bytes; at += kLineBytes) __builtin_prefetch(ahead + at);
      cache.format->put(stored(first + i), cache.head_dim, i % kPageTokens, kWholeToken,
                        slab(i / kPageTokens));
    }
    work.sweep.attend(segment, first / kSegmentTokens);
  }
  bytes_ += int64_t(keys) * token_bytes;
  products_ += int64_t(2 * keys - tokens + 1) * tokens * task.layer.group() * cache.head_dim;
}

}  // namespace plancha
