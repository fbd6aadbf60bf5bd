// Checks every usable instruction set on odd shapes, in buffers with not a byte to spare.
// The Python tests tie the portable kernels to the reference; this ties the others to those.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <thread>

#include "network.h"
#include "recurrent.h"

namespace plancha {

// clang-format off
namespace emulated_avxvnni { extern const Kernels kKernels; }
namespace emulated_avx512 { extern const Kernels kKernels; }
namespace emulated_avx512vnni { extern const Kernels kKernels; }
// clang-format on

namespace {

const Kernels& kPortable = find_kernels("portable");
int checks = 0, failures = 0;

void expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds) ++failures, std::printf("FAILED: %s\n", what.c_str());
}

Floats read_row(const Kernels& kernels, const char* format, const Matrix& matrix, int row) {
  Floats values(matrix.columns);
  find_format(kernels, format).read_row(matrix, row, {0, matrix.columns}, values.data());
  return values;
}

Floats check_format(const Kernels& kernels, const WeightFormat& format) {
  constexpr int kRows = 173, kColumns = 544, kTokens = 27;
  const std::string label = std::string(kernels.name) + " " + format.name;
  std::mt19937 random(2);
  const std::vector<std::byte> weights = random_weights(format, kRows, kColumns, random);
  const Matrix matrix{weights.data(), kColumns};

  // Whole numbers up to 127, with one of 127 under every scale, lose nothing as int8.
  const bool halves_by_pairs =
      label.find("vnni") == label.npos && !label.starts_with("neon") && !label.starts_with("i8mm");
  Floats x(kTokens * kColumns);
  for (size_t i = 0; i < x.size(); ++i) {
    const int code = i % 16 == 0 || i % 16 == 2 || i < kColumns ? 127 : int(random() % 255) - 127;
    // In some tokens one half of each group is eight times the other.
    const bool is_large = i / kColumns % 3 == 1 && i & (halves_by_pairs ? 2 : 16);
    x[i] = std::ldexp(float(code), int(i / 32 % 5) - 4 + 3 * is_large);
  }
  ThreadPool pool(2);
  const auto multiply = [&](int chunk) {
    Floats out(kTokens * padded(kRows));
    for (int first = 0; first < kTokens; first += chunk) {
      const int tokens = std::min(chunk, kTokens - first);
      std::vector<float> packed(PackedInput::size(format, kColumns, tokens) / sizeof(float));
      const PackedInput input(format, kColumns, tokens, reinterpret_cast<std::byte*>(packed.data()),
                              kSchedule);
      for (int t = 0; t < tokens; ++t) input.pack(&x[(first + t) * kColumns], t);
      const Product product{matrix, nullptr, Finish::kStore,
                            kSilu,  {},      {&out[first * padded(kRows)], kRows}};
      const Matmul matmul{input, {&product, 1}};
      run_matmuls({&matmul, 1}, kSchedule, pool);
    }
    return out;
  };

  const Floats whole = multiply(kTokens);
  bool is_right = true, reads_alike = true;
  for (int row = 0; row < kRows; ++row) {
    const Floats values = read_row(kPortable, format.name, matrix, row);
    reads_alike &= same_bits(values, read_row(kernels, format.name, matrix, row));
    const double peak = std::abs(std::ranges::max(values, {}, [](float v) { return std::abs(v); }));
    for (int token = 0; token < kTokens; ++token) {
      double sum = 0, size = 0;
      for (int i = 0; i < kColumns; ++i)
        sum += double(values[i]) * x[token * kColumns + i],
            size += std::abs(x[token * kColumns + i]);
      is_right &= peak > 0 && std::abs(whole[token * padded(kRows) + row] - sum) <=
                                  16 * FLT_EPSILON * size * peak;
    }
  }
  expect(reads_alike, label + " reads the same values as the portable kernels");
  expect(is_right, label + " multiplies correctly");
  for (int chunk = 1; chunk <= 13; ++chunk)
    expect(same_bits(multiply(chunk), whole), label + " in chunks of " + std::to_string(chunk));
  // Inputs that are not exact, for comparing bits with other kernels.
  for (float& value : x) value *= float(random() % 1000) / 999;
  return multiply(kTokens);
}

// The same inputs give the same bytes everywhere, so only rounding in the sums can differ.
void check_kv_format(const Kernels& kernels, const KvFormat& format, int dims) {
  constexpr int kKeys = 70, kQueries = 13;
  std::mt19937 random(4);
  Floats x((2 * kKeys + kQueries + 2 * kCentroids) * dims);
  for (float& value : x) value = float(random() % 2001) / 500 - 2;
  const auto attend = [&](const KvFormat& chosen) {
    std::vector<std::byte> token(chosen.token_bytes(dims)), taken = token;
    std::vector<std::vector<std::byte>> slabs(
        ceil_div(kKeys, kPageTokens), std::vector(token.size() * kPageTokens, std::byte(0xff)));
    const float* centroids = chosen.has_centroids ? &x[(2 * kKeys + kQueries) * dims] : nullptr;
    Segment segment{{}, {}, dims, 1 / std::sqrt(float(dims)), centroids};
    for (int page = 0; page < kSegmentPages; ++page)
      segment.slabs[page] = segment.upcoming[page] = slabs[page % slabs.size()].data();
    bool comes_back = true;
    for (int key = 0; key < kKeys; ++key) {
      token.back() = std::byte(key % kCentroids);
      chosen.encode(&x[2 * key * dims], &x[(2 * key + 1) * dims], dims, token.data());
      chosen.put(token.data(), dims, key % kPageTokens, kWholeToken,
                 slabs[key / kPageTokens].data());
      chosen.take(slabs[key / kPageTokens].data(), dims, key % kPageTokens, taken.data());
      comes_back &= taken == token;
    }
    Floats summaries(kQueries * summary_size(dims));
    std::vector<Query> queries;
    for (int i = 0; i < kQueries; ++i)
      queries.push_back({&x[(2 * kKeys + i) * dims],
                         {3 * i, kKeys - i},
                         &summaries[i * summary_size(dims)],
                         {40, 45}});
    chosen.attend(segment, queries.data(), kQueries);
    return comes_back ? summaries : Floats();
  };
  const Floats actual = attend(format), expected = attend(find_kv_format(kPortable, format.name));
  expect(!actual.empty() &&
             std::ranges::equal(actual, expected,
                                [](float a, float b) { return std::abs(a - b) < 3e-3f; }),
         std::string(kernels.name) + " attends to " + format.name + ", heads of " +
             std::to_string(dims));
}

Floats run_network(const Kernels& kernels, int threads, int chunk, const Cache& cache) {
  constexpr Shape kShape;
  Network network(kernels, threads, chunk, cache, kShape);
  Floats out;
  std::vector<int> table(kShape.pages);
  std::iota(table.rbegin(), table.rend(), 0);
  for (int first = 0; first < kShape.positions; first += chunk) {
    Batch batch{{}, {table}, {}, {}, {network.adapter()}, {cache.retention}};
    for (int at = first; at < std::min(first + chunk, kShape.positions); ++at) {
      static constexpr int kPrompt[] = {2, 76};
      static constexpr TokenCount kOutput[] = {{3, 2}};
      static constexpr Bias kBiases[] = {{76, 1.f}};
      const Sampling sampling{at % 3 * 0.5f, 0.9f, 0.01f, at % 9, 1.2f, 0.1f, 0.1f, 5, kBiases};
      const std::vector<uint8_t> allowed(at % 2 * 10, 0xf7);
      batch.tokens.push_back({at * at % kShape.vocabulary, at, 0});
      batch.logits_requests.push_back({at - first, sampling, 0, 3, allowed, {1}, kPrompt, kOutput});
    }
    std::ranges::copy(network.run(batch), std::back_inserter(out));
  }
  return out;
}

// Another instruction set that must give the same bits, or null.
const Kernels* twin_of(const Kernels& kernels) {
  const std::string name = kernels.name;
  if (name == "i8mm") return &find_kernels("neon");
  return name.ends_with("avx512") ? &find_kernels("avx2") : nullptr;
}

void check_network(const Kernels& kernels, const Cache& cache) {
  const std::string label = std::string(kernels.name) + " network, " + cache.format + " heads of " +
                            std::to_string(cache.head_dim);
  const Floats whole = run_network(kernels, 1, 300, cache);
  // With few bits or with tokens to choose, a last bit's difference can change a code or a choice.
  if (cache.policy == Policy::kSliding && cache.format == std::string("INT16"))
    expect(std::ranges::equal(whole, run_network(kPortable, 1, 300, cache),
                              [](float a, float b) { return a == b || std::abs(a - b) < 3e-3f; }),
           label + " matches the portable kernels");
  expect(std::ranges::none_of(whole, [](float x) { return std::isnan(x); }), label + " has no NaN");
  if (const Kernels* twin = twin_of(kernels))
    expect(same_bits(whole, run_network(*twin, 1, 300, cache)), label + " has its twin's bits");
  for (int chunk : {1, 7, 50})
    expect(same_bits(run_network(kernels, 3, chunk, cache), whole),
           label + " in chunks of " + std::to_string(chunk));
}

void check_recurrent(const Kernels& kernels) {
  const std::string label = std::string(kernels.name) + " recurrent layers";
  const Floats whole = run_recurrent(kernels, 1, 70, false);
  expect(std::ranges::equal(whole, run_recurrent(kPortable, 1, 70, false),
                            [](float a, float b) { return std::abs(a - b) < 1e-4f; }),
         label + " match the portable kernels");
  if (const Kernels* twin = twin_of(kernels))
    expect(same_bits(whole, run_recurrent(*twin, 1, 70, false)), label + " have their twin's bits");
  for (int chunk : {1, 9})
    expect(same_bits(whole, run_recurrent(kernels, 3, chunk, chunk > 1)),
           label + " in chunks of " + std::to_string(chunk));
}

// Three heads over inputs of these lengths, each of which is the start of the same rows.
Floats run_encoder(const Kernels& kernels, int threads, int dims, const std::vector<int>& lengths) {
  constexpr int kLongest = 270, kHeads = 3;
  const int width = kHeads * dims, rows = std::reduce(lengths.begin(), lengths.end());
  std::mt19937 random(6);
  Floats source(3 * kLongest * width), biases(kHeads * (2 * kLongest - 1 + kPanel));
  for (Floats* each : {&source, &biases})
    for (float& value : *each) value = float(random() % 2001) / 500 - 2;
  std::vector<Floats> buffers(4, Floats(size_t(rows) * padded(width)));
  const auto buffer = [&](int index) { return Rows{buffers[index].data(), width}; };
  Batch batch;
  for (int sequence = 0; sequence < int(lengths.size()); ++sequence)
    for (int at = 0; at < lengths[sequence]; ++at) {
      for (int i = 0; i < 3; ++i)
        std::copy_n(&source[(3 * at + i) * width], width, buffer(i)[int(batch.tokens.size())]);
      batch.tokens.push_back({0, at, sequence});
    }
  ThreadPool pool(threads);
  Program program(kernels, pool, kSchedule, rows, {});
  program.set_vocabulary(1);
  program.attend_bidirectionally(
      {buffer(0), buffer(1), buffer(2), buffer(3), dims, 0.2f, dims > 8 ? 41 : INT32_MAX, biases});
  program.run(batch);
  return Floats(buffers[3].end() - lengths.back() * padded(width), buffers[3].end());
}

void check_encoder(const Kernels& kernels, int dims, int length) {
  const std::string label =
      std::string(kernels.name) + " attends both ways, heads of " + std::to_string(dims);
  const Floats alone = run_encoder(kernels, 1, dims, {length});
  expect(same_bits(alone, run_encoder(kernels, 3, dims, {1, 33, length})), label + ", in company");
  expect(std::ranges::equal(alone, run_encoder(kPortable, 1, dims, {length}),
                            [](float a, float b) { return std::abs(a - b) < 1e-5f; }),
         label + ", as the portable kernels do");
}

// It would never end if the first turn did not give way.
void check_turns() {
  ThreadPool pool(2);
  ThreadPool::Turn long_turn(pool);
  int turns = 0;
  std::thread others[3];
  for (std::thread& other : others)
    other = std::thread([&] {
      const ThreadPool::Turn turn(pool);
      pool.run(2, [&](int task, int) {
        if (task == 0) ++turns;
      });
    });
  while (turns < 3) long_turn.give_way();
  for (std::thread& other : others) other.join();
}

}  // namespace
}  // namespace plancha

// With an argument, it checks only the best instruction set.
int main(int argc, char**) {
  using namespace plancha;
  std::mt19937 random(1);
  scramble(std::as_writable_bytes(std::span(grid_words)), random);
  std::vector<const Kernels*> all = usable_kernels();
  if (argc > 1) all.resize(1);
#ifdef EMULATE_X86
  all = {&emulated_avxvnni::kKernels, &emulated_avx512::kKernels, &emulated_avx512vnni::kKernels};
#endif
  for (const Kernels* kernels : all) {
    const KernelFloatMode mode;
    const Kernels* twin = twin_of(*kernels);
    for (const WeightFormat& format : std::span(kernels->formats, kernels->format_count)) {
      const Floats products = check_format(*kernels, format);
      if (twin)
        expect(same_bits(products, check_format(*twin, find_format(*twin, format.name))),
               std::string(kernels->name) + " has its twin's bits for " + format.name);
    }
    for (const KvFormat& format : std::span(kernels->kv_formats, kernels->kv_format_count))
      for (int dims : {6, 70, kMaxHeadDim}) check_kv_format(*kernels, format, dims);
    check_network(*kernels, {"INT16", 6, INT32_MAX, Policy::kSliding, {}});
    check_network(*kernels, {"INT16", 70, 41, Policy::kSliding, {}});
    check_network(*kernels, {"INT16", 32, INT32_MAX, Policy::kSliding, {33, 20}});
    check_network(*kernels, {"INT4_RESIDUAL", 6, INT32_MAX, Policy::kHeavyHitters, {270, 9, 24}});
    check_network(*kernels, {"K8V4", 12, INT32_MAX, Policy::kFetching, {40, 3, 9, 0.2, 2}});
    check_recurrent(*kernels);
    check_encoder(*kernels, 6, 270);
    check_encoder(*kernels, 34, 100);
    std::printf("checked %s\n", kernels->name);
  }
  check_turns();
  std::printf("%d of %d checks hold\n", checks - failures, checks);
  return failures > 0;
}
