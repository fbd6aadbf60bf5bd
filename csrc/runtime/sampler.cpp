#include "runtime/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace plancha {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
// Changing this changes the last bits of sums.
constexpr int kSlices = 64;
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

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(padded(vocabulary)),
      weights_(padded(vocabulary)),
      counts_(vocabulary),
      passed_(vocabulary) {
  candidates_.reserve(vocabulary);
}

template <class Body>
auto Sampler::map_slices(const Body& body) const {
  std::array<decltype(body(Range{})), kSlices> results;
  const int panels = ceil_div(vocabulary_, kPanel), slices = std::min(kSlices, panels);
  const auto run = [&](int slice, int) {
    const auto [begin, end] = share_of(panels, slice, slices);
    results[slice] = body(Range{begin * kPanel, std::min(end * kPanel, vocabulary_)});
  };
  if (helpers_) helpers_->run(slices, run);
  for (int slice = 0; slice < slices && !helpers_; ++slice) run(slice, 0);
  return std::vector(results.begin(), results.begin() + slices);
}

Sample Sampler::sample(float* logits, const LogitsRequest& request, int position,
                       ThreadPool* helpers) {
  helpers_ = helpers;
  if (!request.allowed.empty())
    map_slices([&](Range tokens) {
      for (int token = tokens.begin; token < tokens.end; ++token)
        logits[token] = request.allowed[token / 8] >> token % 8 & 1 ? logits[token] : -HUGE_VALF;
      return 0;
    });
  if (request.grouped_from) prefer_group(logits, request.grouped_from);
  Sample sample;
  sample.token = request.sampling ? choose(logits, request, position) : request.token;
  if (sample.token >= 0 && request.logprobs) score(logits, request, sample);
  return sample;
}

void Sampler::prefer_group(float* logits, int first) const {
  const int rival = kernels_.argmax(logits, first);
  if (rival < 0) return;
  double odds = 0;
  for (int token = first; token < vocabulary_; ++token)
    odds += std::exp(logits[token] - logits[rival]);
  if (odds > 1) std::fill_n(logits, first, -HUGE_VALF);
}

int Sampler::best_of(const float* logits) const {
  const std::vector<int> bests = map_slices([&](Range tokens) {
    const int best = kernels_.argmax(logits + tokens.begin, tokens.end - tokens.begin);
    return best < 0 ? -1 : tokens.begin + best;
  });
  if (std::ranges::count(bests, -1)) return -1;
  const int best = *std::ranges::max_element(bests, {}, [&](int token) { return logits[token]; });
  return std::isfinite(logits[best]) ? best : -1;
}

// Fills in weights_, and returns their sum.
float Sampler::exponentiate(const float* logits, float top, float scale) {
  const std::vector<float> sums = map_slices([&](Range tokens) {
    return kernels_.exponentiate(logits + tokens.begin, tokens.end - tokens.begin, top, scale,
                                 weights_.data() + tokens.begin);
  });
  return float(std::accumulate(sums.begin(), sums.end(), 0.0));
}

int Sampler::choose(const float* raw, const LogitsRequest& request, int position) {
  const Sampling& sampling = *request.sampling;
  const float* logits = adjust(raw, request);
  const int best = best_of(logits);
  if (best < 0 || sampling.temperature == 0) return best;

  // The best token's weight is 1, so min_p is itself the smallest weight allowed.
  const float total = exponentiate(logits, logits[best], 1 / sampling.temperature);
  if (sampling.top_k > 0 || sampling.top_p < 1) {
    shortlist(sampling, total);
    Race race(sampling.seed, position);
    for (const Candidate& candidate : candidates_) race.enter(candidate.token, candidate.value);
    return race.speed_and_winner().second;
  }
  const auto heats = map_slices([&](Range tokens) {
    Race race(sampling.seed, position);
    for (int token = tokens.begin; token < tokens.end; ++token)
      if (weights_[token] >= sampling.min_p) race.enter(token, weights_[token]);
    return race.speed_and_winner();
  });
  return std::ranges::max_element(heats, {}, &std::pair<double, int>::first)->second;
}

const float* Sampler::adjust(const float* raw, const LogitsRequest& request) {
  const Sampling& sampling = *request.sampling;
  if (sampling.logit_bias.empty() && sampling.only.empty() && request.banned.empty() &&
      request.prompt.empty() && request.output.empty())
    return raw;

  float* logits = adjusted_.data();
  std::copy_n(raw, vocabulary_, logits);
  for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;

  // Bit 0 marks a token of the prompt; the bits above count it in the output.
  for (int token : request.prompt) counts_[token] |= 1;
  for (const auto& [token, count] : request.output) counts_[token] += 2 * count;
  const auto penalise = [&](int token) {
    const uint32_t count = std::exchange(counts_[token], 0);
    float& logit = logits[token];
    if (count == 0 || logit == -HUGE_VALF) return;  // the clamp below would let it back in
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    logit = std::clamp(logit, -kLargest, kLargest);
    if (count < 2) return;
    logit -= sampling.frequency_penalty * float(count / 2);
    logit -= sampling.presence_penalty;
  };
  std::ranges::for_each(request.prompt, penalise);
  std::ranges::for_each(request.output, penalise, &TokenCount::token);
  if (!sampling.only.empty()) {
    for (int token : sampling.only) counts_[token] = 1;
    for (int token = 0; token < vocabulary_; ++token)
      if (!std::exchange(counts_[token], 0)) logits[token] = -HUGE_VALF;
  }
  for (int token : request.banned) logits[token] = -HUGE_VALF;
  return logits;
}

// Leaves in candidates_ the tokens whose weights reach the bar.
void Sampler::keep_over(float bar) {
  const std::vector<Range> found = map_slices([&](Range tokens) {
    int end = tokens.begin;
    for (int token = tokens.begin; token < tokens.end; ++token)
      if (weights_[token] >= bar) passed_[end++] = token;
    return Range{tokens.begin, end};
  });
  candidates_.clear();
  for (const auto& [begin, end] : found)
    for (int i = begin; i < end; ++i) candidates_.push_back({weights_[passed_[i]], passed_[i]});
}

// Leaves in candidates_ the tokens that pass min_p, top_k and top_p.
void Sampler::shortlist(const Sampling& sampling, float total) {
  const size_t top_k = sampling.top_k > 0 ? sampling.top_k : vocabulary_;
  // Sorting the vocabulary takes milliseconds, so lower a bar until enough tokens are over it.
  double mass = 0;
  bool mass_is_all = true;
  for (float bar : {1e-3f, 1e-5f, 1e-8f, 0.f}) {
    bar = std::max(bar, sampling.min_p);
    keep_over(bar);
    mass = 0;
    for (const Candidate& candidate : candidates_) mass += candidate.value;
    if (candidates_.size() >= top_k || bar == sampling.min_p) break;
    if (sampling.top_k <= 0 && sampling.min_p == 0 && mass >= double(sampling.top_p) * total) {
      mass_is_all = false;
      break;
    }
  }
  if (candidates_.size() > top_k) {
    std::nth_element(candidates_.begin(), candidates_.begin() + top_k, candidates_.end());
    candidates_.resize(top_k);
  }
  if (sampling.top_p == 1) return;

  std::sort(candidates_.begin(), candidates_.end());
  mass = 0;
  for (const Candidate& candidate : candidates_) mass += candidate.value;
  double wanted = sampling.top_p * (mass_is_all ? mass : total);
  size_t kept = 0;
  do wanted -= candidates_[kept++].value;
  while (wanted > 0 && kept < candidates_.size());
  candidates_.resize(kept);
}

void Sampler::score(const float* logits, const LogitsRequest& request, Sample& sample) {
  const int best = best_of(logits);
  if (best < 0) {
    sample.token = -1;
    return;
  }
  const float top = logits[best];
  const float log_total = std::log(exponentiate(logits, top, 1));
  const auto logprob = [&](float logit) { return logit - top - log_total; };
  const auto rank = [&](int token) {
    const float own = logits[token];
    int place = 1;
    for (int other = 0; other < token; ++other) place += logits[other] >= own;
    for (int other = token + 1; other < vocabulary_; ++other) place += logits[other] > own;
    return place;
  };
  sample.logprob = logprob(logits[sample.token]);
  sample.rank = rank(sample.token);
  for (int token : request.named)
    sample.named.emplace_back(token, logprob(logits[token]), rank(token));

  const int alternatives = *request.logprobs;
  // A heap of the best so far, with the worst of them on top.
  candidates_.clear();
  for (int token = 0; token < vocabulary_ && alternatives > 0; ++token) {
    if (int(candidates_.size()) == alternatives) {
      if (logits[token] <= candidates_.front().value) continue;
      std::pop_heap(candidates_.begin(), candidates_.end());
      candidates_.pop_back();
    }
    candidates_.push_back({logits[token], token});
    std::push_heap(candidates_.begin(), candidates_.end());
  }
  std::sort_heap(candidates_.begin(), candidates_.end());
  for (const Candidate& each : candidates_)
    if (each.value > -HUGE_VALF) sample.top.emplace_back(each.token, logprob(each.value));
}

}  // namespace plancha
