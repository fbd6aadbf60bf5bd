// Mamba-2 and the gated delta rule, as `Recurrence` defines them.
//
// A workgroup takes 8 of a head's value dimensions through a chunk. Each has 8 threads, which keep
// every eighth key dimension of the state in registers. The state is [workgroup, own key, thread].

var<storage> x: array<f32>;
var<storage> steps: array<f32>;
var<storage> strengths: array<f32>;
var<storage> by_head: array<vec4f>;  // the step's bias, the rate, the skip and the key head
var<storage, read_write> out: array<f32>;

const LANES = 8u;
const OWN = (KEY_DIM + LANES - 1) / LANES;

// A GPU's logarithm is coarse near 1, so this is the series of 2 * atanh.
fn softplus(x: f32) -> f32 {
  let small = exp(-abs(x));
  let t = small / (2 + small);
  var series = 0.0;
  for (var power = 15; power > 0; power -= 2) { series = fma(series, t * t, 1 / f32(power)); }
  return max(x, 0) + 2 * t * series;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) thread: u32) {
  let head = group.y;
  let chunk = chunk_at(group.z);
  let lane = thread % LANES;
  let dimension = (group.x * THREADS + thread) / LANES;
  let column = head * settings.value_dim + min(dimension, settings.value_dim - 1);
  let rule = by_head[head];
  let first = (head * grid.x + group.x) * OWN * THREADS + thread;
  var state: array<f32, OWN>;
  for (var own = 0u; own < OWN; own++) { state[own] = read_state(chunk, first + own * THREADS); }

  var save = chunk.saves;
  for (var done = 0u;; done++) {
    for (; batch[save] == done; save += 2) {
      for (var own = 0u; own < OWN; own++) {
        write_state(batch[save + 1], first + own * THREADS, state[own]);
      }
    }
    if done == chunk.tokens { break; }
    let row = chunk.row + done;
    var keys_and_queries: array<vec2f, OWN>;
    var sums = vec4f();  // of the key's squares, the query's, and the key times the state
    for (var own = 0u; own < OWN; own++) {
      let at = x_at(row) + u32(rule.w) * KEY_DIM + own * LANES + lane;
      let pair = vec2(x[at + settings.keys_start], x[at + settings.queries_start]);
      keys_and_queries[own] = select(vec2f(), pair, own * LANES + lane < KEY_DIM);
      sums = fma(keys_and_queries[own].xyxx, vec4(keys_and_queries[own], state[own], 0), sums);
    }
    let value = x[x_at(row) + settings.values_start + column];
    let interval = softplus(steps[steps_at(row) + head] + rule.x);
    let decay = exp(interval * rule.y);
    var change = interval * value;
    var query_scale = 1.0;
    if IS_DELTA {
      sums = sum_over(sums, thread, LANES);
      let units = inverseSqrt(sums.xy + 1e-6);
      let strength = sigmoid(strengths[strengths_at(row) + head]);
      change = strength * (value - decay * sums.z * units.x) * units.x;
      query_scale = units.y * inverseSqrt(f32(KEY_DIM));
    }
    var sum = 0.0;
    for (var own = 0u; own < OWN; own++) {
      state[own] = fma(keys_and_queries[own].x, change, decay * state[own]);
      sum = fma(keys_and_queries[own].y, state[own], sum);
    }
    sum = sum_over(vec4(sum), thread, LANES).x;
    if lane == 0 && dimension < settings.value_dim {
      out[out_at(row) + column] = fma(sum, query_scale, rule.z * value);
    }
  }
}
