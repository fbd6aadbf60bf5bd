// Joins the splits of attend.wgsl in order, after the head's sink. A thread has one output.

var<storage> parts: array<f32>;
var<storage> part_sizes: array<vec2f>;
var<storage> sinks: array<f32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let head = id.x / settings.dim;
  if head >= settings.heads { return; }
  let first = (id.y * settings.heads + head) * settings.splits;
  var top = sinks[head];
  for (var part = first; part < first + settings.splits; part++) { top = max(top, part_sizes[part].x); }
  var total = exp(sinks[head] - top);
  var sum = 0.0;
  for (var part = first; part < first + settings.splits; part++) {
    // A split that saw no key may not have written its part.
    if bitcast<u32>(part_sizes[part].y) == 0 { continue; }
    let fade = exp(part_sizes[part].x - top);
    total = fma(part_sizes[part].y, fade, total);
    sum = fma(parts[part * settings.dim + id.x % settings.dim], fade, sum);
  }
  out[out_at(id.y) + id.x] = sum / total;
}
