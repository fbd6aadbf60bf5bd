#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace plancha {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
// Changing this changes the last bits of sums.
constexpr int kSlices = 64;
// Sorting the vocabulary takes milliseconds, so a bar is lowered until enough weights are over it.
constexpr float kBars[] = {1e-3f, 1e-5f, 1e-8f, 0.f};
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A Gumbel-max draw, as a race: each token arrives after an exponential time divided by its
// weight. The times depend only on (seed, position, token), not on who else runs.
class Race {
 public:
  Race(uint64_t seed, int position) : stream_(mix(mix(seed + kGolden) + position * kGolden)) {}

  void enter(int token, float weight) {
    const double uniform = (double(int64_t(mix(stream_ + token * kGolden) >> 12)) + 0.5) * 0x1p-52;
    // The time is at least `uniform`, so few entrants need the logarithm.
    if (weight <= best_speed_ * uniform) return;
    const double speed = weight / -std::log1p(-uniform);
    if (speed > best_speed_) best_speed_ = speed, winner_ = token;
  }

  std::pair<double, int> speed_and_winner() const { return {best_speed_, winner_}; }

 private:
  uint64_t stream_;
  double best_speed_ = 0;
  int winner_ = -1;
};

double mass_of(const auto& candidates) {
  double mass = 0;
  for (const auto& candidate : candidates) mass += candidate.value;
  return mass;
}

// How many of some tokens come before this one. Ties go to the lower id.
int count_ahead(const float* logits, int begin, int end, int token) {
  const float own = logits[token];
  const int middle = std::clamp(token, begin, end);
  int count = 0;
  for (int other = begin; other < middle; ++other) count += logits[other] >= own;
  for (int other = middle; other < end; ++other) count += logits[other] > own;
  return count;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels), vocabulary_(vocabulary), counts_(vocabulary) {
  const int slices = std::min(kSlices, ceil_div(vocabulary, kPanel));
  for (int slice = 0; slice < slices; ++slice) {
    const auto [begin, end] = share_in_pieces(vocabulary, kPanel, slice, slices);
    slices_.push_back({begin, end});
  }
  adjusted_.reserve(padded(vocabulary));
  weights_.reserve(padded(vocabulary));
  candidates_.reserve(vocabulary);
}

void Sampler::start(float* logits, const LogitsRequest& request, int position, Sample& sample) {
  logits_ = logits, request_ = &request, position_ = position, sample_ = &sample;
  if (request.allowed.empty()) return adjust();
  const auto mask = [logits, allowed = request.allowed.data()](Slice& slice) {
    for (int token = slice.begin, end = slice.end; token < end; ++token)
      logits[token] = allowed[token / 8] >> token % 8 & 1 ? logits[token] : -HUGE_VALF;
  };
  pass_ = {mask, [this] { adjust(); }};
}

void Sampler::finish() {
  for (; pass_.then; conclude_pass())
    for (Slice& slice : slices_) pass_.each_slice(slice);
}

void Sampler::finish_together(std::span<Sampler> samplers, ThreadPool& pool) {
  for (std::vector<Sampler*> busy;; busy.clear()) {
    for (Sampler& sampler : samplers)
      if (sampler.pass_.then) busy.push_back(&sampler);
    if (busy.empty()) return;
    const int rows = int(busy.size()), slices = int(busy[0]->slices_.size());
    // By slice first, as that is how the threads shared out the logits' matmul.
    pool.run(slices * rows, [&](int task, int) {
      Sampler& sampler = *busy[task % rows];
      sampler.pass_.each_slice(sampler.slices_[task / rows]);
    });
    pool.run(rows, [&](int row, int) { busy[row]->conclude_pass(); });
  }
}

void Sampler::adjust() {
  if (request_->grouped_from) prefer_group();
  if (!request_->sampling) return score(request_->token);
  const Sampling& sampling = *request_->sampling;
  if (sampling.logit_bias.empty() && sampling.only.empty() && request_->banned.empty() &&
      request_->prompt.empty() && request_->output.empty())
    return choose(logits_);

  float* adjusted = adjusted_.data();
  pass_.each_slice = [=, this](Slice& slice) {
    if (sampling.only.empty())
      std::copy(logits_ + slice.begin, logits_ + slice.end, adjusted + slice.begin);
    else
      std::fill(adjusted + slice.begin, adjusted + slice.end, -HUGE_VALF);
  };
  pass_.then = [=, this] {
    for (int token : sampling.only) adjusted[token] = logits_[token];
    for (const auto& [token, bias] : sampling.logit_bias) adjusted[token] += bias;
    penalise(adjusted);
    for (int token : request_->banned) adjusted[token] = -HUGE_VALF;
    choose(adjusted);
  };
}

void Sampler::prefer_group() {
  const int first = request_->grouped_from, rival = kernels_.argmax(logits_, first);
  if (rival < 0) return;
  double odds = 0;
  for (int token = first; token < vocabulary_; ++token)
    odds += std::exp(logits_[token] - logits_[rival]);
  if (odds > 1) std::fill_n(logits_, first, -HUGE_VALF);
}

void Sampler::penalise(float* logits) {
  const Sampling& sampling = *request_->sampling;
  // Bit 0 marks a token of the prompt; the bits above count it in the output.
  for (int token : request_->prompt) counts_[token] |= 1;
  for (const auto& [token, count] : request_->output) counts_[token] += 2 * count;
  const auto apply = [&](int token) {
    const uint32_t count = std::exchange(counts_[token], 0);
    float& logit = logits[token];
    if (count == 0 || logit == -HUGE_VALF) return;  // the clamp below would let it back in
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    logit = std::clamp(logit, -kLargest, kLargest);
    if (count < 2) return;
    logit -= sampling.frequency_penalty * float(count / 2);
    logit -= sampling.presence_penalty;
  };
  std::ranges::for_each(request_->prompt, apply);
  std::ranges::for_each(request_->output, apply, &TokenCount::token);
}

void Sampler::choose(const float* logits) {
  find_best(logits, [=, this](int best) {
    const Sampling& sampling = *request_->sampling;
    if (best < 0 || sampling.temperature == 0) return score(best);
    if (sampling.top_k > 0 || sampling.top_p < 1) return shortlist(logits, logits[best], 0);
    race(logits, logits[best]);
  });
}

// The best token's weight is 1, so min_p is itself the smallest weight allowed.
void Sampler::race(const float* logits, float top) {
  pass_.each_slice = [=, this](Slice& slice) {
    const Sampling& sampling = *request_->sampling;
    exponentiate(slice, logits, top, 1 / sampling.temperature);
    const float* weights = weights_.data();
    Race heat(sampling.seed, position_);
    for (int token = slice.begin; token < slice.end; ++token)
      if (weights[token] >= sampling.min_p) heat.enter(token, weights[token]);
    slice.speed_and_winner = heat.speed_and_winner();
  };
  pass_.then = [this] {
    const auto speed = [](const Slice& slice) { return slice.speed_and_winner.first; };
    score(std::ranges::max_element(slices_, {}, speed)->speed_and_winner.second);
  };
}

// Races the tokens that pass min_p, top_k and top_p.
void Sampler::shortlist(const float* logits, float top, int attempt) {
  const Sampling& sampling = *request_->sampling;
  const float bar = std::max(kBars[attempt], sampling.min_p);
  pass_.each_slice = [=, this](Slice& slice) {
    if (attempt == 0) exponentiate(slice, logits, top, 1 / sampling.temperature);
    keep_over(slice, weights_.data(), bar);
  };
  pass_.then = [=, this] {
    std::span<Candidate> candidates = gather_candidates();
    const size_t top_k = sampling.top_k > 0 ? sampling.top_k : vocabulary_;
    const bool is_all = candidates.size() >= top_k || bar <= std::max(sampling.min_p, 0.f);
    if (!is_all && (sampling.top_k > 0 || sampling.min_p > 0 ||
                    mass_of(candidates) < double(sampling.top_p) * total_weight()))
      return shortlist(logits, top, attempt + 1);

    if (candidates.size() > top_k) {
      std::ranges::nth_element(candidates, candidates.begin() + top_k, std::less());
      candidates = candidates.first(top_k);
    }
    Race finalists(sampling.seed, position_);
    for (const auto [weight, token] : cut_to_top_p(candidates, is_all))
      finalists.enter(token, weight);
    score(finalists.speed_and_winner().second);
  };
}

// `is_all` says that no other token passes min_p and top_k.
std::span<Sampler::Candidate> Sampler::cut_to_top_p(std::span<Candidate> candidates,
                                                    bool is_all) const {
  const float top_p = request_->sampling->top_p;
  if (top_p == 1) return candidates;
  std::ranges::sort(candidates, std::less());
  double wanted = top_p * (is_all ? mass_of(candidates) : total_weight());
  size_t kept = 0;
  while (kept < candidates.size() && (kept == 0 || wanted > 0)) wanted -= candidates[kept++].value;
  return candidates.first(kept);
}

void Sampler::score(int token) {
  sample_->token = token;
  if (token < 0 || !request_->logprobs) return;
  find_best(logits_, [this](int best) {
    if (best < 0)
      sample_->token = -1;
    else
      report(logits_[best]);
  });
}

void Sampler::report(float top) {
  const size_t alternatives = std::clamp(*request_->logprobs, 0, vocabulary_);
  // With this many slices' best logits at the bar or over it, no alternative is under it.
  std::vector<float> bests;
  for (const Slice& slice : slices_) bests.push_back(logits_[slice.best]);
  std::ranges::sort(bests, std::greater());
  bests.resize(std::max(bests.size(), alternatives), -kLargest);
  const float bar = alternatives ? std::max(bests[alternatives - 1], -kLargest) : HUGE_VALF;

  std::vector<int> tokens = request_->named;
  tokens.push_back(sample_->token);
  pass_.each_slice = [=, this](Slice& slice) {
    exponentiate(slice, logits_, top, 1);
    if (alternatives) keep_over(slice, logits_, bar);
    slice.ranks.clear();
    for (int token : tokens)
      slice.ranks.push_back(count_ahead(logits_, slice.begin, slice.end, token));
  };
  pass_.then = [=, this] {
    const float log_total = std::log(total_weight());
    const auto logprob = [&](int token) { return logits_[token] - top - log_total; };
    for (size_t i = 0; i < tokens.size(); ++i) {
      int rank = 1;
      for (const Slice& slice : slices_) rank += slice.ranks[i];
      sample_->named.emplace_back(tokens[i], logprob(tokens[i]), rank);
    }
    std::tie(std::ignore, sample_->logprob, sample_->rank) = sample_->named.back();
    sample_->named.pop_back();

    if (!alternatives) return;
    const std::span<Candidate> candidates = gather_candidates();
    const size_t count = std::min(alternatives, candidates.size());
    std::ranges::partial_sort(candidates, candidates.begin() + count, std::less());
    for (const Candidate& each : candidates.first(count))
      sample_->top.emplace_back(each.token, logprob(each.token));
  };
}

void Sampler::find_best(const float* logits, std::function<void(int best)> then) {
  pass_.each_slice = [=, this](Slice& slice) {
    const int best = kernels_.argmax(logits + slice.begin, slice.end - slice.begin);
    slice.best = best < 0 ? -1 : slice.begin + best;
  };
  pass_.then = [=, this] {
    if (std::ranges::count(slices_, -1, &Slice::best)) return then(-1);
    const auto logit = [&](const Slice& slice) { return logits[slice.best]; };
    const int best = std::ranges::max_element(slices_, {}, logit)->best;
    then(std::isfinite(logits[best]) ? best : -1);
  };
}

void Sampler::exponentiate(Slice& slice, const float* logits, float top, float scale) {
  slice.total = kernels_.exponentiate(logits + slice.begin, slice.end - slice.begin, top, scale,
                                      weights_.data() + slice.begin);
}

float Sampler::total_weight() const {
  double total = 0;
  for (const Slice& slice : slices_) total += slice.total;
  return float(total);
}

void Sampler::keep_over(Slice& slice, const float* values, float bar) {
  Candidate* own = candidates_.data() + slice.begin;
  int kept = 0;
  for (int token = slice.begin, end = slice.end; token < end; ++token)
    if (values[token] >= bar) own[kept++] = {values[token], token};
  slice.kept = kept;
}

std::span<Sampler::Candidate> Sampler::gather_candidates() {
  Candidate* const first = candidates_.data();
  size_t count = 0;
  for (const Slice& slice : slices_) {
    std::memmove(first + count, first + slice.begin, slice.kept * sizeof *first);
    count += slice.kept;
  }
  return {first, count};
}

}  // namespace plancha
