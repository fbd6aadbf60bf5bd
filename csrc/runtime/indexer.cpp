#include "runtime/indexer.h"

#include <algorithm>

namespace plancha {

void Indexer::admit(const IndexLayer& layer) const {
  require(layer.group_tokens > 0 && kPageTokens % layer.group_tokens == 0 &&
              layer.chosen_groups > 0 && layer.queries.width % layer.keys.width == 0,
          "an index does not fit its inputs");
  const size_t size = sizeof(float) * layer.keys.width * (kPageTokens / layer.group_tokens);
  require(layer.offset % 4 == 0 && layer.offset <= pages_.page_bytes &&
              size <= pages_.page_bytes - layer.offset,
          "an index lies outside its page");
}

float* Indexer::key_of(const IndexLayer& layer, const std::vector<int>& pages, int group) const {
  const int per_page = kPageTokens / layer.group_tokens;
  std::byte* keys = pages_.data + pages[group / per_page] * pages_.page_bytes + layer.offset;
  return reinterpret_cast<float*>(keys) + group % per_page * layer.keys.width;
}

void Indexer::store(const IndexLayer& layer, const Batch& batch, int row) const {
  const Token& token = batch.tokens[row];
  if ((token.position + 1) % layer.group_tokens) return;
  const std::vector<int>& pages = batch.page_table(token.sequence, layer.layer_group);
  std::copy_n(layer.keys[row], layer.keys.width,
              key_of(layer, pages, token.position / layer.group_tokens));
}

void Indexer::choose(const IndexLayer& layer, const Batch& batch) {
  unchosen_.resize(batch.tokens.size());
  pool_.run(int(batch.tokens.size()), [&](int row, int thread) {
    const Token& token = batch.tokens[row];
    const int size = layer.group_tokens, groups = (token.position + 1) / size;
    std::vector<uint32_t>& mask = unchosen_[row];
    mask.assign((token.position / kSegmentTokens + 1) * kSegmentPages, 0);
    if (groups <= layer.chosen_groups) return;

    const std::vector<int>& pages = batch.page_table(token.sequence, layer.layer_group);
    const int dims = layer.keys.width, heads = layer.queries.width / dims;
    std::vector<std::pair<float, int>>& ranking = rankings_[thread];
    ranking.clear();
    for (int group = 0; group < groups; ++group)
      ranking.emplace_back(
          -kernels_.index_score(layer.queries[row], heads, key_of(layer, pages, group), dims),
          group);
    const auto rest = ranking.begin() + layer.chosen_groups;
    std::nth_element(ranking.begin(), rest, ranking.end());
    for (const auto& [score, group] : std::span(rest, ranking.end()))
      mask[group * size / 32] |= ~0u >> (32 - size) << group * size % 32;
  });
}

}  // namespace plancha
