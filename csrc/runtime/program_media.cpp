// The ops of a Program that take in images and sound.
#include <algorithm>

#include "runtime/program.h"

namespace plancha {

void Program::given(int first_column, Rows otherwise, Rows out) {
  require(first_column >= 0 && first_column <= kMaxSize - out.width && !is_selected_ &&
              (!otherwise.data || otherwise.width == out.width),
          "the given columns do not fit");
  given_width_ = std::max(given_width_, first_column + out.width);
  unfused_.push_back([=](const Step& step, int row) {
    if (const float* own = step.batch.tokens[row].given.data)
      std::copy_n(own + first_column, out.width, out[row]);
    else if (otherwise.data)
      std::copy_n(otherwise[row], out.width, out[row]);
    else
      std::fill_n(out[row], out.width, 0.f);
  });
}

void Program::memorise(Rows keys, Rows values, const CacheSpec& spec) {
  require(spec.head_dim > 0 && keys.width % spec.head_dim == 0 && values.width == keys.width &&
              !is_selected_,
          "the keys and values do not fit together");
  store(locate(pages_, spec, keys.width / spec.head_dim), keys, values, /*is_memory=*/true);
  writes_memory_ = true;
}

void Program::attend_memory(Rows queries, const CacheSpec& spec, int kv_heads, float scale,
                            Rows out) {
  require(spec.head_dim > 0 && kv_heads > 0 && kv_heads <= queries.width / spec.head_dim &&
              queries.width % (kv_heads * spec.head_dim) == 0 && out.width == queries.width &&
              spec.layer_group == 0 && !is_selected_,
          "attention's inputs do not fit together");
  const AttentionLayer layer{
      locate(pages_, spec, kv_heads), {scale, INT32_MAX, nullptr}, queries, out};
  reads_memory_ = true;
  add_stage({"cross attention", [=, this](Step&) { cross_attention_.run(layer); },
             [=, this](const Step&) { return cross_attention_.work(layer); }});
}

void Program::check_media(const Batch& batch) const {
  for (const Token& token : batch.tokens) {
    require(!token.given.data || token.given.size == given_width_,
            "a given row has the wrong width");
    if (!writes_memory_ && !reads_memory_) continue;
    require(batch.memories.size() * batch.groups == batch.page_tables.size(),
            "a sequence has no memory");
    require(!writes_memory_ ||
                (token.position >= 0 && token.position < batch.memories[token.sequence].tokens),
            "a token has no place in its memory");
  }
  for (const auto& [pages, tokens] : batch.memories) {
    require(tokens > 0 && size_t(tokens) <= pages.size() * kPageTokens, "a memory lacks pages");
    for (int page : pages) require(page >= 0 && page < pages_.pages, "no such page");
  }
}

void Program::plan_memories(const Batch& batch) {
  recalling_.tokens.clear();
  recalling_.page_tables.clear();
  for (const Memory& memory : batch.memories) recalling_.page_tables.push_back(memory.pages);
  for (const Token& token : batch.tokens)
    recalling_.tokens.push_back({0, batch.memories[token.sequence].tokens - 1, token.sequence});
  cross_attention_.plan(recalling_);
}

}  // namespace plancha
