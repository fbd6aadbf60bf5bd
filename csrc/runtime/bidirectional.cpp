#include "runtime/bidirectional.h"

#include <algorithm>

namespace plancha {
namespace {

// Each block packs its head's keys and values afresh, which then costs about 3%.
constexpr int kBlockQueries = 256;
// A long input is done in several jobs of about this many for each thread, so that other models
// can take their turns.
constexpr double kJobProducts = 5e8;

}  // namespace

void BidirectionalAttention::admit(const BidirectionalLayer& layer, int max_tokens) {
  const auto& [queries, keys, values, out, head_dim, scale, window, biases] = layer;
  require(head_dim > 0 && keys.width % head_dim == 0 && queries.width % keys.width == 0 &&
              values.width == keys.width && out.width == queries.width && window > 0,
          "attention's inputs do not fit together");
  require(biases.empty() ||
              (layer.longest_biased() > 0 &&
               biases.size() == size_t(2 * layer.longest_biased() - 1 + kPanel) * layer.heads()),
          "the biases do not fit the heads");
  for (Scratch<float>& scratch : scratches_)
    scratch.reserve(bidirectional_scratch_size(max_tokens, head_dim));
}

void BidirectionalAttention::plan(const Batch& batch) {
  blocks_.clear();
  const std::vector<Token>& tokens = batch.tokens;
  for (int first = 0, end = 0; first < int(tokens.size()); first = end) {
    for (; end < int(tokens.size()) && tokens[end].sequence == tokens[first].sequence; ++end)
      require(tokens[end].position == end - first, "an encoder must be given whole inputs");
    const int count = end - first, blocks = ceil_div(count, kBlockQueries);
    for (int block = 0; block < blocks; ++block)
      blocks_.push_back({first, count, share_of(count, block, blocks)});
  }
}

void BidirectionalAttention::run(const BidirectionalLayer& layer, ThreadPool::Turn& turn) {
  const int heads = layer.heads(), group = layer.queries.width / layer.keys.width;
  const auto attend = [&](const Block& block, int head, int thread) {
    const int row = block.first_row, own = head * layer.head_dim;
    const int shared = head / group * layer.head_dim;
    const float* biases = nullptr;
    if (!layer.biases.empty())
      biases = &layer.biases[layer.biases.size() / heads * head + layer.longest_biased() - 1];
    kernels_.attend_bidirectionally(
        {layer.queries[row] + own, layer.keys[row] + shared, layer.values[row] + shared,
         layer.out[row] + own, size_t(padded(layer.queries.width)),
         size_t(padded(layer.keys.width)), layer.head_dim, layer.scale, layer.window, biases},
        block.tokens, block.queries, scratches_[thread].data());
  };
  for (size_t first = 0, end = 0; first < blocks_.size(); first = end) {
    for (double total = 0; end < blocks_.size() && total < kJobProducts * pool_.size(); ++end)
      total += products(layer, blocks_[end]);
    turn.give_way();
    pool_.run(int(end - first) * heads, [&](int task, int thread) {
      attend(blocks_[first + task / heads], task % heads, thread);
    });
  }
}

Work BidirectionalAttention::work(const BidirectionalLayer& layer) const {
  Work total;
  for (const Block& block : blocks_) total.products += products(layer, block);
  return total;
}

double BidirectionalAttention::products(const BidirectionalLayer& layer, const Block& block) {
  const double keys = std::min<double>(block.tokens, 2. * layer.window - 1);
  return 2 * keys * (block.queries.end - block.queries.begin) * layer.queries.width;
}

}  // namespace plancha
