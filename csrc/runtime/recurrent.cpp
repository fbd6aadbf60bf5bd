#include "runtime/recurrent.h"

#include <algorithm>

namespace plancha {

int RecurrentRunner::admit(RecurrentLayer layer) {
  require(layer.x.data != layer.out.data, "a recurrent layer cannot work in place");
  for (const auto& [page, offset] : layer.tiles) {
    require(page >= 0 && offset >= 0 && offset % 4 == 0 &&
                offset + layer.tile_floats * sizeof(float) <= pages_.page_bytes,
            "a tile of state lies outside its page");
    state_pages_ = std::max(state_pages_, size_t(page) + 1);
  }
  tile_floats_ = std::max<size_t>(tile_floats_, layer.tile_floats);
  copies_.reserve(pool_.size() * tile_floats_);
  layers_.push_back(std::move(layer));
  logs_.emplace_back();
  return int(layers_.size()) - 1;
}

void RecurrentRunner::check(const Batch& batch) const {
  const auto check_pages = [&](const std::vector<int>& pages) {
    require(pages.size() == state_pages_, "a state has the wrong number of pages");
    for (int page : pages) require(page >= 0 && page < pages_.pages, "no such page");
  };
  require(batch.states.size() * batch.groups == batch.page_tables.size(),
          "a sequence has no state");
  for (const StateChunk& chunk : batch.states) {
    const int count = chunk.rows.end - chunk.rows.begin;
    require(chunk.drafts >= 0 && chunk.drafts <= count, "there are more drafts than tokens");
    if (count) check_pages(chunk.pages);
    int done = 0;
    for (const auto& [tokens, pages] : chunk.checkpoints) {
      require(tokens > done && tokens <= count - chunk.drafts, "a checkpoint is out of place");
      check_pages(pages);
      done = tokens;
    }
  }
}

void RecurrentRunner::plan(const Batch& batch) {
  if (layers_.empty()) return;
  check(batch);
  batch_ = &batch;
  draft_rows_.clear();
  int drafts = 0;
  for (const StateChunk& chunk : batch.states) {
    draft_rows_.push_back({drafts, drafts + chunk.drafts});
    drafts += chunk.drafts;
  }
  for (size_t i = 0; i < layers_.size(); ++i)
    logs_[i].reserve(size_t(drafts) * padded(layers_[i].x.width));
}

void RecurrentRunner::run(int index) {
  const RecurrentLayer& layer = layers_[index];
  const int tiles = int(layer.tiles.size()), width = padded(layer.x.width);
  pool_.run(tiles * int(batch_->states.size()), [&](int task, int thread) {
    const int sequence = task / tiles, tile = task % tiles;
    const StateChunk& chunk = batch_->states[sequence];
    const Rows x{layer.x[chunk.rows.begin], layer.x.width};
    advance(layer, tile, chunk, x, {layer.out[chunk.rows.begin], layer.out.width}, thread);
    // The tasks share the logging too.
    const Range own = share_of(chunk.drafts * width, tile, tiles);
    std::copy(layer.x[chunk.rows.end - chunk.drafts] + own.begin,
              layer.x[chunk.rows.end - chunk.drafts] + own.end,
              logs_[index].data() + size_t(draft_rows_[sequence].begin) * width + own.begin);
  });
}

void RecurrentRunner::accept_drafts(const Batch& batch) {
  check(batch);
  require(batch.states.size() == draft_rows_.size(), "these are not the last step's sequences");
  std::vector<int> sequences;
  for (size_t i = 0; i < draft_rows_.size(); ++i) {
    const int count = batch.states[i].rows.end - batch.states[i].rows.begin;
    require(count <= draft_rows_[i].end - draft_rows_[i].begin, "there were fewer drafts");
    if (count) sequences.push_back(int(i));
  }
  const int count = int(layers_.size()), cuts = ceil_div(8 * pool_.size(), std::max(1, count));
  pool_.run(int(sequences.size()) * count * cuts, [&](int task, int thread) {
    const int sequence = sequences[task / cuts / count], index = task / cuts % count;
    const RecurrentLayer& layer = layers_[index];
    const Rows log{logs_[index].data(), layer.x.width};
    const Range tiles = share_of(int(layer.tiles.size()), task % cuts, cuts);
    for (int tile = tiles.begin; tile < tiles.end; ++tile)
      advance(layer, tile, batch.states[sequence], {log[draft_rows_[sequence].begin], log.width},
              {}, thread);
  });
  draft_rows_.clear();
}

Work RecurrentRunner::work(int index) const {
  const double floats = double(layers_[index].tiles.size()) * layers_[index].tile_floats;
  // A state is read and written, and each of its numbers takes up to four multiplies a token.
  return {2 * sizeof(float) * floats * batch_->states.size(), 4 * floats * batch_->tokens.size()};
}

float* RecurrentRunner::locate(const RecurrentLayer& layer, int tile,
                               const std::vector<int>& pages) const {
  const auto [page, offset] = layer.tiles[tile];
  return reinterpret_cast<float*>(pages_.data + pages[page] * pages_.page_bytes + offset);
}

void RecurrentRunner::advance(const RecurrentLayer& layer, int tile, const StateChunk& chunk,
                              Rows x, Rows out, int thread) {
  const int count = chunk.rows.end - chunk.rows.begin;
  if (count == 0) return;
  float* state = locate(layer, tile, chunk.pages);
  const float* upcoming =
      locate(layer, std::min<int>(tile + 1, layer.tiles.size() - 1), chunk.pages);
  int done = 0;
  const auto scan_until = [&](int end, float* to) {
    const Rows own_out = out.data ? Rows{out[done], out.width} : out;
    if (end > done)
      layer.scan(tile, {state, to, {x[done], x.width}, own_out, end - done, upcoming});
    done = end;
  };
  if (chunk.is_first) std::fill_n(state, layer.tile_floats, 0.f);
  for (const auto& [tokens, pages] : chunk.checkpoints) {
    scan_until(tokens, state);
    std::copy_n(state, layer.tile_floats, locate(layer, tile, pages));
  }
  scan_until(count - chunk.drafts, state);
  scan_until(count, copies_.data() + thread * tile_floats_);
}

}  // namespace plancha
