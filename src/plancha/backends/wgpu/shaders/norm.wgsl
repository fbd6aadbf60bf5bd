// A workgroup normalises one run of a row. With biases, it is a layer norm.
// The loops have constant lengths, so that a thread's loads are all under way at once.

var<storage> x: array<f32>;
var<storage> weights: array<f32>;
var<storage> biases: array<f32>;
var<storage, read_write> out: array<f32>;

const OWN = (RUN + THREADS - 1) / THREADS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first = group.x * RUN;
  var numbers: array<f32, OWN>;
  var sum = 0.0;
  for (var own = 0u; own < OWN; own++) {
    let at = own * THREADS + thread;
    numbers[own] = select(0, x[x_at(group.y) + first + min(at, RUN - 1)], at < RUN);
    sum += numbers[own];
  }
  var mean = 0.0;
  if HAS_BIASES { mean = sum_over(vec4(sum), thread, THREADS).x / f32(RUN); }
  var squares = 0.0;
  for (var own = 0u; own < OWN; own++) {
    numbers[own] = select(0, numbers[own] - mean, own * THREADS + thread < RUN);
    squares = fma(numbers[own], numbers[own], squares);
  }
  squares = sum_over(vec4(squares), thread, THREADS).x;
  let factor = inverseSqrt(squares / f32(RUN) + settings.epsilon);
  for (var own = 0u; own < OWN; own++) {
    let weight = first % settings.weight_count + min(own * THREADS + thread, RUN - 1);
    numbers[own] *= factor * weights[weight];
    if HAS_BIASES { numbers[own] += biases[weight]; }
  }
  for (var own = 0u; own < OWN; own++) {
    let at = own * THREADS + thread;
    if at < RUN { out[out_at(group.y) + first + at] = numbers[own]; }
  }
}
