#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/api.h"
#include "runtime/batch.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace plancha {

// Draws a token from a row of logits, in vLLM's order of operations.
//
// A draw is a chain of passes over the vocabulary, so that several rows' passes can be one job.
// They go by the same slices whether or not threads share them.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  // Once the draw is finished, the logits of tokens that are not allowed have been overwritten.
  // The token is -1 if the logits are not numbers or leave nothing to choose.
  void start(float* logits, const LogitsRequest& request, int position, Sample& sample);
  void finish();
  static void finish_together(std::span<Sampler> samplers, ThreadPool& pool);

 private:
  struct Candidate {
    float value;
    int token;

    // Ties go to the lower token id.
    bool operator<(const Candidate& other) const {
      return value != other.value ? value > other.value : token < other.token;
    }
  };
  // Some tokens, and what the passes have found among them.
  struct alignas(64) Slice {
    int begin, end;
    int best = 0;
    float total = 0;
    std::pair<double, int> speed_and_winner = {};
    int kept = 0;  // candidates, which start at `begin`
    std::vector<int> ranks = {};
  };
  struct Pass {
    std::function<void(Slice&)> each_slice;
    std::function<void()> then;  // which may set the next pass
  };

  void conclude_pass() { std::exchange(pass_, {}).then(); }

  void adjust();
  void prefer_group();
  void penalise(float* logits);
  void choose(const float* logits);
  void race(const float* logits, float top);
  void shortlist(const float* logits, float top, int attempt);
  std::span<Candidate> cut_to_top_p(std::span<Candidate> candidates, bool is_all) const;
  void score(int token);
  void report(float top);

  void find_best(const float* logits, std::function<void(int best)> then);
  void exponentiate(Slice& slice, const float* logits, float top, float scale);
  float total_weight() const;
  void keep_over(Slice& slice, const float* values, float bar);
  std::span<Candidate> gather_candidates();

  const Kernels& kernels_;
  int vocabulary_;
  std::vector<Slice> slices_;
  Scratch<float> adjusted_, weights_;
  Scratch<Candidate> candidates_;
  std::vector<uint32_t> counts_;  // all zero between draws

  float* logits_ = nullptr;
  const LogitsRequest* request_ = nullptr;
  int position_ = 0;
  Sample* sample_ = nullptr;
  Pass pass_;
};

}  // namespace plancha
