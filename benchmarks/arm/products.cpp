// Runs some products, each between two calls of `mark`, and prints their names and multiply-adds.
// Rounding the activations is included. The weights are zeros, as no kernel branches on them.
#include <ggml-alloc.h>
#include <ggml-cpu.h>

#include <cstdio>
#include <vector>

#include "runtime/dispatch.h"
#include "runtime/matmul.h"

ggml_backend_buffer_type_t ggml_backend_cpu_repack_buffer_type();

extern "C" [[gnu::noipa]] void mark() {}

namespace {

using namespace plancha;

constexpr int kRows = 512, kColumns = 512;
constexpr Schedule kSchedule = {12, 384 << 10, 1, 4096, 4, 5, 0};

void run_ours(const char* instruction_set, const char* name, int tokens) {
  const WeightFormat& format = find_format(find_kernels(instruction_set), name);
  std::vector<std::byte> weights(kRows * kColumns / format.block_columns * format.block_bytes);
  std::vector<std::byte> packed(PackedInput::size(format, kColumns, tokens));
  std::vector<float> x(kColumns, 1), out(tokens * kRows);
  const Product product{{weights.data(), kColumns}, nullptr, Finish::kStore, {}, {},
                        {out.data(), kRows}};
  const Matmul matmul{{format, kColumns, tokens, packed.data(), kSchedule}, {&product, 1}};
  ThreadPool pool(1);
  mark();
  for (int token = 0; token < tokens; ++token) matmul.input.pack(x.data(), token);
  run_matmuls({&matmul, 1}, kSchedule, pool);
  mark();
}

// With the weights repacked, as llama.cpp does by default.
void run_theirs(ggml_type type, int tokens) {
  ggml_context* model = ggml_init({1 << 12, nullptr, true});
  ggml_tensor* weights = ggml_new_tensor_2d(model, type, kColumns, kRows);
  ggml_backend_buffer_clear(
      ggml_backend_alloc_ctx_tensors_from_buft(model, ggml_backend_cpu_repack_buffer_type()), 0);
  ggml_context* step = ggml_init({1 << 22, nullptr, false});
  ggml_tensor* x = ggml_set_f32(ggml_new_tensor_2d(step, GGML_TYPE_F32, kColumns, tokens), 1);
  ggml_cgraph* graph = ggml_new_graph(step);
  ggml_build_forward_expand(graph, ggml_mul_mat(step, weights, x));
  ggml_cplan plan = ggml_graph_plan(graph, 1, nullptr);
  std::vector<uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  mark();
  ggml_graph_compute(graph, &plan);
  mark();
}

}  // namespace

int main() {
  ggml_cpu_init();
  const std::pair<const char*, ggml_type> formats[] = {{"Q4_0", GGML_TYPE_Q4_0},
                                                       {"Q4_K", GGML_TYPE_Q4_K},
                                                       {"Q5_K", GGML_TYPE_Q5_K},
                                                       {"Q6_K", GGML_TYPE_Q6_K},
                                                       {"Q8_0", GGML_TYPE_Q8_0}};
  for (const auto& [name, type] : formats) {
    for (int tokens : {1, 48}) {
      run_ours("neon", name, tokens);
      run_ours("i8mm", name, tokens);
      run_theirs(type, tokens);
      for (const char* who : {"neon", "i8mm", "llama.cpp"})
        std::printf("%s x%d %s %d\n", name, tokens, who, kRows * kColumns * tokens);
    }
  }
}
