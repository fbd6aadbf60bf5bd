// Joins the splits of attend.wgsl in order, after the head's sink. A thread has one output.

var<storage> parts: array<f32>;
var<storage> part_sizes: array<vec2f>;
var<storage> sinks: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let head = id.x / settings.dim;
  if head >= settings.heads { return; }
  let first = (id.y * settings.heads + head) * SPLITS;
  var top = sinks[head];
  for (var split = 0u; split < SPLITS; split++) { top = max(top, part_sizes[first + split].x); }
  var total = exp(sinks[head] - top);
  var sum = 0.0;
  for (var split = 0u; split < SPLITS; split++) {
    let size = part_sizes[first + split];
    // A split that saw no key may not have written its part, so that is not fetched.
    let is_empty = bitcast<u32>(size.y) == 0;
    let part = parts[(first + select(split, 0, is_empty)) * settings.dim + id.x % settings.dim];
    let fade = exp(size.x - top);
    total = fma(size.y, fade, total);
    sum = fma(select(part, 0, is_empty), fade, sum);
  }
  out[out_at(id.y) + id.x] = sum / total;
}
