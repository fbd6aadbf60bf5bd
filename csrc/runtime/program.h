#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/adapters.h"
#include "runtime/attention.h"
#include "runtime/bidirectional.h"
#include "runtime/experts.h"
#include "runtime/fetcher.h"
#include "runtime/head_projections.h"
#include "runtime/heavy_hitters.h"
#include "runtime/indexer.h"
#include "runtime/matmul.h"
#include "runtime/profile.h"
#include "runtime/recurrent.h"
#include "runtime/row_jobs.h"
#include "runtime/sampler.h"

namespace plancha {

// Sizes and positions stay within this, so that padding or subtracting them cannot overflow.
constexpr int kMaxSize = 1 << 30;

// Where a layer's keys and values go, and in what form.
struct CacheSpec {
  const KvFormat* format;
  int head_dim;
  size_t offset;                          // within a page
  std::span<const float> mean_keys = {};  // as in LayerCache
  std::span<const float> centroids = {};
  int layer_group = 0;
};

// Where in a page each of its tokens keeps a row, as a scale and then int16s.
struct RowPlace {
  int layer_group;
  size_t offset;
};

constexpr size_t kept_row_bytes(int width) { return 4 + 2 * size_t(padded(width)); }

struct AttentionCall {
  Rows queries, keys, values;
  CacheSpec cache;
  AttentionRule rule;
  Rows out;
};

struct Projection {
  Linear layer;
  Finish finish;
  Activation activation;
  Rows operand, out;
};

// graph/layers.py defines these.
struct Recurrence {
  struct Head {
    float step_bias, rate, skip;
  };

  int key_heads, key_dim;
  bool keys_alternate;
  std::span<const Head> heads;
};

struct RopeAngles {
  std::span<const float> frequencies;
  float magnitude;
  float growth = 0;
  int period = 1;
  int lag = 0;
  std::span<const int32_t> axes = {};
};

struct NgramHash {
  struct Head {
    int length, size, offset;
  };

  std::span<const uint64_t> multipliers;
  std::span<const Head> heads;
  int separator;
};

// A model's forward pass, recorded once as a list of ops over fixed buffers and run once a step.
// It borrows all the memory that it is given.
//
// Ops that touch only their own token's row are fused: a run of them is one job, in which each
// row goes through them all while it is in the cache. Buffers that are reused must therefore
// keep their width. With fewer rows than threads, the rows are cut up too, as row_jobs.h says.
class Program {
 public:
  Program(const Kernels& kernels, ThreadPool& threads, const Schedule& schedule, int max_tokens,
          PagePool pool, PagePool slow_tier = {});

  const Kernels& kernels() const { return kernels_; }
  int max_tokens() const { return max_tokens_; }

  void embed(PackedMatrix table, float scale, Rows out);
  void embed_positions(PackedMatrix table, Rows out);
  void embed_segments(PackedMatrix table, Rows out);
  // Some columns of the row that a token brings. For any other token: `otherwise`, or zeros.
  void given(int first_column, Rows otherwise, Rows out);
  void token_numbers(Rows out);
  void embed_ngrams(Rows history, PackedMatrix table, int columns, const NgramHash& hashing,
                    Rows out);
  // Runs one of the kernels' row-wise ops.
  void map_rows(std::string_view name, const RowCall& call);
  void gather(Rows x, std::span<const int32_t> order, Rows out);
  void project(Rows x, const std::vector<Projection>& projections);
  void project_heads(Rows x, HeadProjections layer, Rows out);
  void mix_experts(Rows x, Rows scores, Experts experts, Rows add_to, Rows out);
  // The cosines and sines of each token's position times the frequencies.
  void rope_angles(const RopeAngles& rope, Rows out);
  // Each stores the keys and values, and attends under one family of retention policies.
  void attend(const AttentionCall& call, const KeyMasks* unchosen = nullptr);
  void attend_heavy_hitters(const AttentionCall& call);
  // The call's cache is in the slow tier.
  void attend_fetched(const AttentionCall& call, CacheSpec sketch, std::span<const float> basis,
                      std::span<const float> mean_values);
  // The two halves of sparse attention.
  void choose_keys(const IndexLayer& layer);
  void attend_chosen(const AttentionCall& call);
  // Attends to what an earlier layer has stored.
  void attend_again(Rows queries, const CacheSpec& cache, int kv_heads, AttentionRule rule,
                    Rows out);
  void attend_bidirectionally(const BidirectionalLayer& layer);
  // The two halves of cross attention, which are usually in two programs that share a pool.
  void memorise(Rows keys, Rows values, const CacheSpec& cache);
  void attend_memory(Rows queries, const CacheSpec& cache, int kv_heads, float scale, Rows out);
  // graph/nodes.py defines these four, which are for drafters.
  void store_only(Rows keys, Rows values, const CacheSpec& cache);
  void keep_row(Rows x, RowPlace place);
  void previous_row(RowPlace place, Rows out);
  void convolve_chunk(Rows x, Rows changes, std::span<const float> weights, Rows out);
  // The weights are as in Convolution.
  void convolve(Rows x, std::span<const float> weights, bool has_silu,
                std::span<const TilePlace> tiles, Rows out);
  // With strengths it is the gated delta rule, and without them Mamba-2.
  void recur(Rows x, Rows steps, Rows strengths, const Recurrence& rule,
             std::span<const TilePlace> tiles, Rows out);
  // From here on there is one row for each logits request, not one for each token.
  void select(const std::vector<std::pair<Rows, Rows>>& from_and_to);
  void sample(Rows logits);
  // Ends a program that samples nothing.
  void finish();
  // For a model that is split over processes. The function is given the number of rows.
  void exchange(std::function<void(int)> function);
  // A part of a model may have no embedding to tell this from.
  void set_vocabulary(int size);

  std::vector<Sample> run(const Batch& batch, std::vector<Timing>* timings = nullptr);
  void accept_drafts(const Batch& batch);

 private:
  struct Step {
    const Batch& batch;
    ThreadPool::Turn& turn;
    int rows;
    std::vector<Sample> samples;
    std::vector<const Adapter*> adapters = {};  // each row's; empty if none has one
  };
  struct RowTask {
    using Run = std::function<void(const Step&, int row, Range columns)>;

    RowTask(RowPieces pieces, Run run) : pieces(pieces), run(std::move(run)) {}
    // One that takes only whole rows.
    RowTask(std::invocable<const Step&, int> auto whole)
        : run([whole](const Step& step, int row, Range) { whole(step, row); }) {}

    RowPieces pieces = {};
    Run run;
  };
  // The kept row of the token that is so many places before a step's row, or null.
  using RowFinder = std::function<float*(const Step&, int row, int back)>;
  struct Stage {
    std::string name;
    std::function<void(Step&)> run;
    std::function<Work(const Step&)> work = {};
  };

  // Those of a job's products that make one Matmul.
  struct Chain {
    const WeightFormat* format;
    Range products;
  };

  void add_stage(Stage stage);
  std::function<void(const Step&)> fuse(std::vector<RowTask> ops);
  void add_recurrent(const char* name, RecurrentLayer layer);
  void multiply(Rows x, std::vector<Product> products, const std::vector<Chain>& chains);
  static LayerCache locate(const PagePool& pool, const CacheSpec& spec, int heads,
                           size_t trailer = 0);
  AttentionLayer admit(const AttentionCall& call, const PagePool& pool, size_t trailer = 0);
  RowFinder admit(RowPlace place, int width);
  // Puts each row's keys and values in its token's place, among its own pages or its memory's.
  void store(const LayerCache& cache, Rows keys, Rows values, bool is_memory = false);
  void look_up(PackedMatrix table, int Token::* index, float scale, Rows out);
  void check(const Batch& batch) const;
  void check_media(const Batch& batch) const;
  void plan_memories(const Batch& batch);

  const Kernels& kernels_;
  const int max_tokens_;
  const PagePool pages_, slow_pages_;
  bool has_cache_ = false, evicts_ = false, has_index_ = false, is_encoder_ = false;
  bool reads_every_page_ = false;  // up to a token's own, so none of those may be freed
  bool is_embedded_ = false, is_selected_ = false, attends_when_selected_ = false;
  Batch selected_;  // the tokens whose rows are left, for that attention
  bool writes_memory_ = false, reads_memory_ = false;
  Batch recalling_;  // each token as if it were the last of its memory, so that it sees all of it
  int given_width_ = 0;
  int layer_groups_ = 1;
  int vocabulary_ = 0;
  int positions_ = kMaxSize;
  const Schedule schedule_;
  ThreadPool& pool_;
  Attention attention_, cross_attention_;
  BidirectionalAttention bidirectional_;
  HeavyHitters heavy_hitters_;
  Fetcher fetcher_;
  Indexer indexer_;
  ExpertRunner experts_;
  HeadProjector heads_;
  RecurrentRunner recurrent_;
  std::map<int, Scratch<float>> prepared_;  // the inputs of recurrences, by their width
  AdapterRunner adapters_;
  std::vector<Sampler> samplers_;
  Scratch<std::byte> packed_, encoded_;
  std::vector<RowTask> unfused_;
  std::vector<Stage> stages_;
};

}  // namespace plancha
