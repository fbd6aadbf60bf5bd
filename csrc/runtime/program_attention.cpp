// The ops of a Program that attend.
#include "runtime/program.h"

namespace plancha {

// A key and a value are rounded, and then scattered over lines that are not in the cache.
constexpr int kStoreCost = 16;

LayerCache Program::locate(const PagePool& pool, const CacheSpec& spec, int heads, size_t trailer) {
  const auto& [format, head_dim, offset, mean_keys, centroids, layer_group] = spec;
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "heads may have at most 576 dimensions");
  const size_t slab_bytes = size_t(format->token_bytes(head_dim)) * kPageTokens + trailer;
  require(offset % 4 == 0 && offset + heads * slab_bytes <= pool.page_bytes,
          "a layer lies outside its page");
  const size_t width = size_t(heads) * head_dim;
  require((mean_keys.empty() || mean_keys.size() == width) &&
              centroids.size() == (format->has_centroids ? 2 * kCentroids * width : 0),
          "the calibration does not fit the layer");
  const auto or_null = [](std::span<const float> x) { return x.empty() ? nullptr : x.data(); };
  return {format,   pool.data + offset, pool.page_bytes,    slab_bytes, heads,
          head_dim, or_null(mean_keys), or_null(centroids), layer_group};
}

AttentionLayer Program::admit(const AttentionCall& call, const PagePool& pool, size_t trailer) {
  const auto& [queries, keys, values, spec, rule, out] = call;
  require(rule.window > 0, "a window must hold a token");
  require(!is_encoder_, "an encoder has no cache");
  require(spec.head_dim > 0 && keys.width % spec.head_dim == 0 && queries.width % keys.width == 0 &&
              values.width == keys.width && out.width == queries.width &&
              pool.pages == pages_.pages,
          "attention's inputs do not fit together");
  require(spec.layer_group >= 0 && spec.layer_group < kMaxSize, "no such layer group");
  layer_groups_ = std::max(layer_groups_, spec.layer_group + 1);
  has_cache_ = true;
  return {locate(pool, spec, keys.width / spec.head_dim, trailer), rule, queries, out};
}

void Program::store(const LayerCache& cache, Rows keys, Rows values, bool is_memory) {
  const RowPieces pieces = {.width = keys.width,
                            .columns = kHeadPiece,
                            .reach = cache.centroids ? keys.width : cache.head_dim,
                            .inputs = {keys.data, values.data},
                            .cost = kStoreCost};
  unfused_.emplace_back(pieces, [=, this](const Step& step, int row, Range columns) {
    const Token& token = step.batch.tokens[row];
    const std::vector<int>& pages = is_memory
                                        ? step.batch.memories[token.sequence].pages
                                        : step.batch.page_table(token.sequence, cache.layer_group);
    cache.store(kernels_, keys[row], values[row], columns, pages[token.position / kPageTokens],
                token.position % kPageTokens);
  });
}

void Program::attend(const AttentionCall& call, const KeyMasks* unchosen) {
  AttentionLayer layer = admit(call, pages_);
  layer.unchosen = unchosen;
  store(layer.cache, call.keys, call.values);
  add_stage({"attention", [=, this](Step&) { attention_.run(layer); },
             [=, this](const Step&) { return attention_.work(layer); }});
}

void Program::choose_keys(const IndexLayer& layer) {
  indexer_.admit(layer);
  require(layer.layer_group >= 0 && layer.layer_group < kMaxSize, "no such layer group");
  layer_groups_ = std::max(layer_groups_, layer.layer_group + 1);
  has_index_ = reads_every_page_ = true;
  unfused_.push_back(
      [=, this](const Step& step, int row) { indexer_.store(layer, step.batch, row); });
  add_stage({"index", [=, this](Step& step) { indexer_.choose(layer, step.batch); }});
}

void Program::attend_chosen(const AttentionCall& call) {
  require(has_index_ && call.rule.window == INT32_MAX, "no keys have been chosen for this layer");
  attend(call, &indexer_.unchosen());
}

void Program::attend_again(Rows queries, const CacheSpec& cache, int kv_heads, AttentionRule rule,
                           Rows out) {
  require(kv_heads <= queries.width / cache.head_dim, "attention's inputs do not fit together");
  const Rows stored{nullptr, kv_heads * cache.head_dim};
  const AttentionLayer layer = admit({queries, stored, stored, cache, rule, out}, pages_);
  attends_when_selected_ |= is_selected_;
  add_stage({"attention", [=, this](Step&) { attention_.run(layer); },
             [=, this](const Step&) { return attention_.work(layer); }});
}

void Program::attend_bidirectionally(const BidirectionalLayer& layer) {
  require(!has_cache_ && !is_selected_, "an encoder has no cache, and attends to all its rows");
  bidirectional_.admit(layer, max_tokens_);
  if (!layer.biases.empty()) positions_ = std::min(positions_, layer.longest_biased());
  is_encoder_ = true;
  add_stage({"attention", [=, this](Step& step) { bidirectional_.run(layer, step.turn); },
             [=, this](const Step&) { return bidirectional_.work(layer); }});
}

void Program::attend_heavy_hitters(const AttentionCall& call) {
  require(call.rule.window == INT32_MAX, "heavy hitters cannot have a window");
  const AttentionLayer layer = admit(call, pages_, sizeof(HeavyHitters::Ledger));
  const size_t size = layer.cache.token_bytes();
  encoded_.reserve(size_t(max_tokens_) * layer.cache.heads * size);
  evicts_ = reads_every_page_ = true;
  unfused_.push_back([=, this](const Step&, int row) {
    layer.cache.encode(kernels_, call.keys[row], call.values[row],
                       encoded_.data() + row * layer.cache.heads * size, size);
  });
  add_stage({"attention",
             [=, this](Step& step) { heavy_hitters_.run(step.batch, layer, encoded_.data()); },
             [=](const Step& step) { return HeavyHitters::work(step.batch, layer); }});
}

void Program::attend_fetched(const AttentionCall& call, CacheSpec spec,
                             std::span<const float> basis, std::span<const float> mean_values) {
  require(call.rule.window == INT32_MAX, "fetching cannot have a window");
  const AttentionLayer layer = admit(call, slow_pages_);
  reads_every_page_ = true;
  const size_t width = call.keys.width;
  require(spec.head_dim == layer.cache.head_dim && basis.size() == width * spec.head_dim &&
              spec.mean_keys.size() == width && mean_values.size() == width,
          "the sketches do not fit the layer");
  const Sketch sketch{locate(pages_, spec, layer.cache.heads), basis.data(), mean_values.data()};
  unfused_.push_back([=, this](const Step& step, int row) {
    const Token& token = step.batch.tokens[row];
    fetcher_.store(layer.cache, sketch, call.keys[row], call.values[row],
                   step.batch.page_table(token.sequence,
                                         layer.cache.layer_group)[token.position / kPageTokens],
                   token.position % kPageTokens);
  });
  add_stage({"attention", [=, this](Step& step) { fetcher_.run(step.batch, layer, sketch); },
             [this](const Step&) { return fetcher_.work(); }});
}

}  // namespace plancha
