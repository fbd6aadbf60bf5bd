// A workgroup normalises one run of a row. With biases, it is a layer norm.

var<storage> x: array<f32>;
var<storage> weights: array<f32>;
var<storage> biases: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first = group.x * settings.run;
  let source = x_at(group.y) + first;
  var mean = 0.0;
  if HAS_BIASES {
    for (var at = thread; at < settings.run; at += THREADS) { mean += x[source + at]; }
    mean = sum_over(vec4(mean), thread, THREADS).x / f32(settings.run);
  }
  var squares = 0.0;
  for (var at = thread; at < settings.run; at += THREADS) {
    squares = fma(x[source + at] - mean, x[source + at] - mean, squares);
  }
  squares = sum_over(vec4(squares), thread, THREADS).x;
  let factor = inverseSqrt(squares / f32(settings.run) + settings.epsilon);
  let first_weight = first % settings.weight_count;
  for (var at = thread; at < settings.run; at += THREADS) {
    var y = (x[source + at] - mean) * factor * weights[first_weight + at];
    if HAS_BIASES { y += biases[first_weight + at]; }
    out[out_at(group.y) + first + at] = y;
  }
}
