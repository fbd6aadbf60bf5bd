#include "runtime/heavy_hitters.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace plancha {
namespace {

// A prompt's tokens attend this many at a time. Their weights are kept until all are known.
constexpr int kTogether = 16;

int budget_of(const Retention& retention) { return retention.recent + retention.chosen; }
int uncut_of(const Retention& retention) {
  return std::max(retention.prompt, budget_of(retention));
}

}  // namespace

// One KV head of one sequence.
class HeavyHitters::Head {
 public:
  Head(const AttentionLayer& layer, const std::vector<int>& pages, int head, Workspace& workspace)
      : layer_(layer),
        cache_(layer.cache),
        pages_(pages),
        head_(head),
        ledger_at_(cache_.token_bytes() * kPageTokens),
        work_(workspace) {}

  void put(const std::byte* token, int slot, int position, float attention) {
    cache_.format->put(token, cache_.head_dim, slot % kPageTokens, kWholeToken, slab(slot));
    ledger(slot).positions[slot % kPageTokens] = position;
    ledger(slot).attention[slot % kPageTokens] = attention;
  }

  void attend(Range rows, int first_keys) {
    Sweep& sweep = work_.sweep;
    sweep.begin(layer_, head_, rows, first_keys);
    const int held = sweep.keys_of(sweep.queries() - 1), segments = ceil_div(held, kSegmentTokens);
    const size_t stride = size_t(segments) * kSegmentTokens;
    Segment segment = cache_.segment(head_, layer_.rule.scale);
    for (int index = 0; index < segments; ++index) {
      for (int i = 0; i < kSegmentPages; ++i) {
        const int slot = index * kSegmentTokens + i * kPageTokens;
        segment.slabs[i] = slab(std::min(slot, held - 1));
        segment.upcoming[i] = slab(std::min(slot + kSegmentTokens, held - 1));
      }
      sweep.attend(segment, index, work_.weights.data() + index * kSegmentTokens, stride);
      for (int query = 0; query < sweep.queries(); ++query)
        work_.tops.data()[query * segments + index] = sweep.last_totals(query)[0];
    }
    sweep.write();
    for (int query = 0; query < sweep.queries(); ++query)
      credit(query, work_.weights.data() + query * stride, work_.tops.data() + query * segments);
  }

  // Of those with equal attention, the older goes. Survivors past the budget fill the holes.
  void cut(int held, int budget, int first_recent) {
    auto& ranks = work_.ranks;
    ranks.clear();
    for (int slot = 0; slot < held; ++slot) {
      const int position = ledger(slot).positions[slot % kPageTokens];
      // As integers, floats that are not negative keep their order, and a NaN has one too.
      const uint64_t bits = std::bit_cast<uint32_t>(ledger(slot).attention[slot % kPageTokens]);
      ranks.emplace_back(position < first_recent ? bits << 32 | uint32_t(position) : UINT64_MAX,
                         slot);
    }
    const auto kept = ranks.begin() + (held - budget);
    std::nth_element(ranks.begin(), kept, ranks.end());
    const auto moving =
        std::partition(kept, ranks.end(), [=](const auto& rank) { return rank.second < budget; });
    const auto slot_of = &std::pair<uint64_t, int>::second;
    std::ranges::sort(ranks.begin(), kept, {}, slot_of);
    std::ranges::sort(moving, ranks.end(), {}, slot_of);
    auto hole = ranks.begin();
    for (auto mover = moving; mover != ranks.end(); ++mover, ++hole) {
      const int slot = mover->second, within = slot % kPageTokens;
      cache_.format->take(slab(slot), cache_.head_dim, within, work_.token.data());
      put(work_.token.data(), hole->second, ledger(slot).positions[within],
          ledger(slot).attention[within]);
    }
  }

 private:
  std::byte* slab(int slot) const { return cache_.slab(pages_[slot / kPageTokens], head_); }
  Ledger& ledger(int slot) const { return *reinterpret_cast<Ledger*>(slab(slot) + ledger_at_); }

  void credit(int query, const float* weights, const float* tops) {
    const float* totals = work_.sweep.totals(query);
    const int keys = work_.sweep.keys_of(query);
    float share = 0;
    for (int slot = 0; slot < keys; slot += kPageTokens) {
      if (slot % kSegmentTokens == 0)
        share = std::exp(tops[slot / kSegmentTokens] - totals[0]) / totals[1];
      float* __restrict attention = ledger(slot).attention;
      for (int i = 0; i < std::min(kPageTokens, keys - slot); ++i)
        attention[i] += share * weights[slot + i];
    }
  }

  const AttentionLayer& layer_;
  const LayerCache& cache_;
  const std::vector<int>& pages_;
  const int head_, ledger_at_;
  Workspace& work_;
};

int HeavyHitters::slot_of(const Retention& retention, int position) {
  return position < uncut_of(retention) ? position : budget_of(retention);
}

HeavyHitters::HeavyHitters(const Kernels& kernels, ThreadPool& pool) : pool_(pool) {
  for (int thread = 0; thread < pool.size(); ++thread) workspaces_.push_back({Sweep(kernels)});
}

void HeavyHitters::run(const Batch& batch, const AttentionLayer& layer, const std::byte* encoded) {
  size_t slots = 0;
  for (const std::vector<int>& pages : batch.page_tables)
    slots = std::max(slots, pages.size() * kPageTokens + kSegmentTokens);
  const size_t token_bytes = layer.cache.token_bytes();
  for (Workspace& workspace : workspaces_) {
    workspace.sweep.reserve(layer, kTogether);
    workspace.weights.reserve(kTogether * layer.group() * slots);
    workspace.tops.reserve(kTogether * layer.group() * slots / kSegmentTokens);
    workspace.ranks.reserve(slots);
    workspace.token.reserve(token_bytes);
  }

  const std::vector<Range> runs = sequence_rows(batch);
  const int heads = layer.cache.heads, count = int(runs.size());
  pool_.run(heads * count, [&](int task, int thread) {
    const Range run = runs[task % count];
    const int index = task / count, sequence = batch.tokens[run.begin].sequence;
    const Retention& retention = batch.retention(sequence);
    Head head(layer, batch.page_table(sequence, layer.cache.layer_group), index,
              workspaces_[thread]);
    for (int row = run.begin, tokens = 0; row < run.end; row += tokens) {
      const int position = batch.tokens[row].position, slot = slot_of(retention, position);
      tokens = std::clamp(uncut_of(retention) - position, 1, std::min(kTogether, run.end - row));
      for (int i = 0; i < tokens; ++i)
        head.put(encoded + ((row + i) * heads + index) * token_bytes, slot + i, position + i, 0);
      head.attend({row, row + tokens}, slot + 1);
      if (position + tokens >= retention.prompt && slot + tokens > budget_of(retention))
        head.cut(slot + tokens, budget_of(retention), position + tokens - retention.recent);
    }
  });
}

Work HeavyHitters::work(const Batch& batch, const AttentionLayer& layer) {
  const auto keys = [&](const Token& token) {
    return slot_of(batch.retention(token.sequence), token.position) + 1.0;
  };
  Work work;
  for (const Token& token : batch.tokens) work.products += 2 * keys(token) * layer.queries.width;
  for (Range run : sequence_rows(batch))
    work.bytes +=
        keys(batch.tokens[run.end - 1]) * layer.cache.heads * layer.cache.slab_bytes / kPageTokens;
  return work;
}

}  // namespace plancha
