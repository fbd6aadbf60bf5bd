// Seeded random programs, batches and draws, to run under sanitisers.
// Its arguments are the first seed, and the least numbers of cases and of seconds.
#include <cfloat>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <ranges>

#include "network.h"
#include "runtime/scale_search.h"

namespace plancha {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) std::printf("FAILED: %s\n", what), std::exit(1);
}

struct Random : std::mt19937 {
  using std::mt19937::mt19937;

  int between(int low, int high) { return low + int((*this)() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[between(0, int(values.size()) - 1)];
  }

  int edge(int limit) {
    return among({INT32_MIN, -1, 0, 1, limit - 1, limit, limit + 1, INT32_MAX - 1, INT32_MAX});
  }
  float extreme() {
    return among(
        {0.f, -1.f, 1e-45f, FLT_MIN, 1e30f, FLT_MAX, -FLT_MAX, HUGE_VALF, -HUGE_VALF, NAN});
  }
  float usually(float value) { return one_in(6) ? extreme() : value; }

  // Empty more often than not, and now and then the whole vocabulary.
  std::vector<int> ids(int vocabulary) {
    std::vector<int> ids(among({0, 0, 0, 0, 1, 5, vocabulary}));
    const int first = between(0, vocabulary), stride = between(0, 2);
    for (int i = 0; i < int(ids.size()); ++i) ids[i] = (first + i * stride) % vocabulary;
    return ids;
  }
};

// What a request borrows.
struct Lists {
  std::vector<Bias> biases;
  std::vector<int> only, prompt;
  std::vector<TokenCount> output;
};

LogitsRequest random_request(Random& random, int vocabulary, Lists& lists) {
  auto& [biases, only, prompt, output] = lists;
  only = random.ids(vocabulary), prompt = random.ids(vocabulary);
  for (int token : random.ids(vocabulary)) output.push_back({token, uint32_t(random.edge(3))});
  for (int token : random.ids(vocabulary)) biases.push_back({token, random.usually(1)});
  Sampling sampling{.temperature = random.usually(random.among({0.f, 0.7f, 2.f})),
                    .top_p = random.usually(random.among({1.f, 0.9f, 1e-9f})),
                    .min_p = random.usually(random.among({0.f, 0.f, 0.1f, 1.f})),
                    .top_k = random.among({0, 3, random.edge(vocabulary)}),
                    .repetition_penalty = random.usually(1.2f),
                    .frequency_penalty = random.usually(0.1f),
                    .presence_penalty = random.usually(0.1f),
                    .seed = random(),
                    .logit_bias = biases,
                    .only = only};
  std::vector<uint8_t> allowed(random.one_in(3) ? ceil_div(vocabulary, 8) : 0);
  if (!random.one_in(5)) scramble(std::as_writable_bytes(std::span(allowed)), random);
  return {.row = 0,
          .sampling = random.one_in(8) ? std::nullopt : std::optional(sampling),
          .token = random.between(0, vocabulary - 1),
          .logprobs = random.among<std::optional<int>>({std::nullopt, 5, random.edge(vocabulary)}),
          .allowed = allowed,
          .banned = random.ids(vocabulary),
          .prompt = prompt,
          .output = output,
          .named = random.ids(vocabulary)};
}

bool may_be_sampled(int token, const LogitsRequest& wanted) {
  const std::span<const int> only = wanted.sampling->only;
  return (wanted.allowed.empty() || wanted.allowed[token / 8] >> token % 8 & 1) &&
         !std::ranges::count(wanted.banned, token) &&
         (only.empty() || std::ranges::count(only, token));
}

// Whether some token is allowed, and the settings are within the ranges that requests have.
bool must_succeed(const LogitsRequest& wanted, int vocabulary) {
  if (!wanted.sampling) return false;
  const Sampling& s = *wanted.sampling;
  const auto within = [](float x, float low, float high) { return x >= low && x <= high; };
  const auto is_usual = [&](const auto& bias) { return within(bias.bias, -100, 100); };
  return within(s.temperature, 0, 2) && within(s.top_p, 1e-45f, 1) && within(s.min_p, 0, 1) &&
         within(s.repetition_penalty, 1e-45f, 1e30f) && within(s.frequency_penalty, -2, 2) &&
         within(s.presence_penalty, -2, 2) && std::ranges::all_of(s.logit_bias, is_usual) &&
         std::ranges::any_of(std::views::iota(0, vocabulary),
                             [&](int token) { return may_be_sampled(token, wanted); });
}

// Whatever the logits and the settings, a draw is refused, or finds nothing, or obeys its limits.
void fuzz_sampler(const Kernels& kernels, Random& random) {
  const int vocabulary = random.among({1, 2, 31, 32, 33, 513, random.between(1, 700)});
  Floats logits(padded(vocabulary));
  ThreadPool pool(1);
  Program program(kernels, pool, kSchedule, 1, {nullptr, 1, 0});
  program.set_vocabulary(vocabulary);
  program.sample({logits.data(), vocabulary});
  for (int round = 0; round < 100; ++round) {
    const float odd = random.extreme(), spread = random.among({0.f, 0.01f, 1.f, 1e35f});
    const int rarity = random.among({1, 2, vocabulary, 1 << 20, 1 << 20});
    for (float& logit : logits)
      logit = random.one_in(rarity) ? odd : spread * float(random.between(-999, 999));
    Lists lists;
    const LogitsRequest wanted = random_request(random, vocabulary, lists);
    const bool are_finite = std::ranges::all_of(logits, [](float x) { return std::isfinite(x); });
    try {
      const Sample sample = program.run({{{0, 0, 0}}, {{0}}, {wanted}, {}})[0];
      expect(sample.token >= -1 && sample.token < vocabulary, "a drawn token exists");
      expect(sample.token >= 0 || !are_finite || !must_succeed(wanted, vocabulary),
             "a token is drawn if any can be");
      expect(sample.token < 0 || !wanted.sampling || may_be_sampled(sample.token, wanted),
             "a drawn token was allowed");
      expect(std::ranges::is_sorted(sample.top, std::greater(), &std::pair<int, float>::second),
             "the alternatives are in order");
    } catch (const std::invalid_argument&) {
      expect(!must_succeed(wanted, vocabulary), "usual settings are accepted");
    }
  }
}

void fuzz_scale_search(Random& random) {
  Floats weights(32);
  for (float& weight : weights) weight = random.one_in(20) ? random.extreme() : float(random());
  const auto is_moderate = [](float x) { return std::abs(x) < 1e35f; };
  expect(
      std::isfinite(search_q4_scale(weights.data())) || !std::ranges::all_of(weights, is_moderate),
      "moderate weights have a finite scale");
}

Cache random_cache(const Kernels& kernels, Random& random) {
  const Policy policy = random.among({Policy::kSliding, Policy::kHeavyHitters, Policy::kFetching});
  // The last format is only for sketches, whose pages must fit those of the others.
  const char* format = kernels.kv_formats[random.between(0, kernels.kv_format_count - 2)].name;
  const int head_dim = random.one_in(12) ? kMaxHeadDim : 2 * random.between(4, 36);
  const bool has_window = policy == Policy::kSliding && random.one_in(2);
  const Retention retention{random.between(1, 70), random.between(0, 40), random.between(0, 40),
                            random.between(0, 10) / 10.0, float(random.between(0, 6))};
  return {format, head_dim, has_window ? random.between(1, 70) : INT32_MAX, policy,
          random.one_in(4) ? Retention() : retention};
}

Shape random_shape(const Kernels& kernels, Random& random) {
  const int experts = random.between(1, 4);
  const WeightFormat* format = &kernels.formats[random.between(0, kernels.format_count - 1)];
  return {
      .vocabulary = random.between(1, 70),
      .width = random.between(1, random.among({40, 40, 300})),
      .inner = random.between(1, 40),
      .heads = random.between(1, 2),
      .group = random.among({1, 1, 2, 5}),
      .experts = experts,
      .chosen = random.between(1, experts),
      .positions = random.among({3, 5, 33, 40, 70, kSegmentTokens + 20}),
      .format = random.one_in(3) ? nullptr : format,
      .is_noise = random.one_in(3),
      .schedule = {random.between(1, 12), size_t(random.among({1, 8, 384})) << 10,
                   random.between(1, 48), random.among({0, 4096}), random.between(1, kMaxStreams),
                   random.among({1, 9, 1000}), random.among({0, 2048})},
      .seed = uint32_t(random())};
}

struct Sequence {
  int length;
  int shared;  // tokens, in whole pages, that it takes from the first sequence
  std::vector<int> pages;
  bool is_adapted;
};

// Each sequence's results, from batches in which any of them advance by any number of tokens.
std::vector<Floats> run_mixed(Network& network, const Cache& cache, const Shape& shape, int chunk,
                              const std::vector<Sequence>& sequences, Random& random, Batch& last) {
  std::vector<Floats> results(sequences.size());
  std::vector<int> done;
  for (const Sequence& each : sequences) done.push_back(each.shared);
  while (!std::ranges::equal(done, sequences, {}, {}, &Sequence::length)) {
    Batch batch;
    for (int i = 0; i < int(sequences.size()); ++i) {
      const auto& [length, shared, pages, is_adapted] = sequences[i];
      const int left = done[0] < shared ? 0 : length - done[i];
      const int room = std::min(left, chunk - int(batch.tokens.size()));
      for (int count = random.between(0, room); count > 0; --count) {
        const int at = done[i]++;
        batch.logits_requests.push_back(
            {int(batch.tokens.size()), std::nullopt, 0, 1, {}, {}, {}, {}});
        batch.tokens.push_back({(at * at + i) % shape.vocabulary, at, i});
      }
      batch.page_tables.push_back(pages);
      batch.adapters.push_back(is_adapted ? network.adapter() : nullptr);
      batch.retentions.push_back(cache.retention);
    }
    const Floats rows = network.run(batch);
    for (int row = 0; row < int(batch.tokens.size()); ++row)
      std::copy_n(&rows[row * (shape.vocabulary + 1)], shape.vocabulary + 1,
                  std::back_inserter(results[batch.tokens[row].sequence]));
    last = batch;
  }
  return results;
}

void damage(Batch& batch, const Shape& shape, Random& random, Lists& lists) {
  const int row = random.between(0, int(batch.tokens.size()) - 1);
  Token& token = batch.tokens[row];
  std::vector<int>& pages = batch.page_tables[token.sequence];
  Retention& retention = batch.retentions[token.sequence];
  const std::function<void()> damages[] = {
      [&] { token.id = random.edge(shape.vocabulary); },
      [&] { pages[random.between(0, int(pages.size()) - 1)] = random.edge(shape.pages); },
      [&] { pages.resize(random.between(0, int(pages.size()))); },
      [&] { batch.page_copies.emplace_back(random.edge(shape.pages), pages[0]); },
      [&] { batch.logits_requests[row] = random_request(random, shape.vocabulary + 1, lists); },
      [&] { batch.logits_requests[row].row = random.edge(int(batch.tokens.size())); },
      [&] { batch.logits_requests.resize(random.between(0, 2 * row), batch.logits_requests[0]); },
      [&] { retention.prompt = random.edge(token.position); },
      [&] { retention.recent = random.edge(token.position), retention.chosen = 0; },
      [&] { retention.chosen = random.edge(token.position); },
      [&] { retention.share = random.extreme(); },
      [&] { retention.margin = random.extreme(); },
      [&] {  // a chunk's tokens stay consecutive, as the bindings make them
        const int sequence = token.sequence;
        uint32_t position = random.edge(int(pages.size()) * kPageTokens);
        for (Token& each : batch.tokens)
          if (each.sequence == sequence) each.position = int(position++);
      }};
  damages[random.between(0, std::size(damages) - 1)]();
}

// No way of batching may change a bit, and no batch or page may lead out of bounds.
void fuzz_network(const Kernels& kernels, Random& random) {
  const Cache cache = random_cache(kernels, random);
  Shape shape = random_shape(kernels, random);
  std::vector<Sequence> sequences(random.between(1, 3));
  shape.pages = 0;
  for (Sequence& each : sequences) {
    const bool is_first = shape.pages == 0;
    if (!is_first && cache.policy != Policy::kHeavyHitters && !random.one_in(3))
      each.shared =
          random.among({shape.positions - 1, shape.positions / 2}) / kPageTokens * kPageTokens;
    each.length =
        is_first ? shape.positions : std::min(shape.positions, each.shared + random.between(1, 40));
    each.pages.resize(ceil_div(each.length, kPageTokens));
    each.is_adapted = random.one_in(2);
    shape.pages += int(each.pages.size());
  }

  std::vector<Floats> results[2];
  for (std::vector<Floats>& result : results) {
    std::vector<int> free(shape.pages);
    std::iota(free.begin(), free.end(), 0);
    std::ranges::shuffle(free, random);
    for (Sequence& each : sequences) {
      for (int& page : each.pages) page = free.back(), free.pop_back();
      std::copy_n(sequences[0].pages.begin(), each.shared / kPageTokens, each.pages.begin());
    }
    const int chunk = random.between(1, 40);
    Network network(kernels, random.among({1, 2, 3, 6}), chunk, cache, shape);
    network.scramble_pages(random);
    Batch last;
    result = run_mixed(network, cache, shape, chunk, sequences, random, last);

    network.scramble_pages(random);
    for (int round = 0; round < 12; ++round) {
      Batch batch = last;
      Lists lists;
      damage(batch, shape, random, lists);
      try {
        network.run(batch);
      } catch (const std::invalid_argument&) {
      }
    }
  }
  // Which tokens a NaN reaches is not promised, as the request fails in any case.
  for (size_t i = 0; i < sequences.size(); ++i) {
    const auto has_nan = [&](const std::vector<Floats>& result) {
      return std::ranges::any_of(result[i], [](float x) { return std::isnan(x); });
    };
    expect(same_bits(results[0][i], results[1][i]) || std::ranges::all_of(results, has_nan),
           "batching changes no bit");
  }
}

}  // namespace
}  // namespace plancha

int main(int count, char** arguments) {
  using namespace plancha;
  expect(count == 4, "there are three arguments");
  const int first = std::atoi(arguments[1]), cases = std::atoi(arguments[2]);
  const std::vector<const Kernels*> all = usable_kernels();
  const Stopwatch stopwatch;
  for (int seed = first; seed < first + cases || stopwatch.seconds() < std::atof(arguments[3]);
       ++seed) {
    const Kernels& kernels = *all[seed % all.size()];
    std::printf("FUZZ_SEED=%d on %s\n", seed, kernels.name), std::fflush(stdout);
    Random random(seed);
    fuzz_sampler(kernels, random);
    fuzz_scale_search(random);
    fuzz_network(kernels, random);
  }
}
