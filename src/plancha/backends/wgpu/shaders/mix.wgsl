// Adds up the outputs of each token's experts, the best first.

var<storage> outputs: array<f32>;
var<storage> shares: array<f32>;
var<storage> start: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= settings.width { return; }
  var sum = 0.0;
  if settings.has_start != 0 { sum = start[start_at(id.y) + id.x]; }
  for (var choice = id.y * settings.chosen; choice < (id.y + 1) * settings.chosen; choice++) {
    sum = fma(shares[choice], outputs[outputs_at(choice) + id.x], sum);
  }
  out[out_at(id.y) + id.x] = sum;
}
