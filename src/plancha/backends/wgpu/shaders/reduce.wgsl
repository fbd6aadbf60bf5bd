// Sums and maxima over runs of neighbouring threads, whose count is a power of two.
//
// Each is one fixed tree. Partners meet by a shuffle within a subgroup and through workgroup memory
// beyond it, so the bits do not depend on a subgroup's width, or on whether there are subgroups.
// The whole workgroup must call these together.

var<workgroup> exchange: array<vec4f, THREADS>;

fn partner(x: vec4f, thread: u32, stride: u32) -> vec4f {
  if stride < subgroup_width() { return shuffled(x, stride); }
  exchange[thread] = x;
  workgroupBarrier();
  let other = exchange[thread ^ stride];
  workgroupBarrier();
  return other;
}

fn sum_over(own: vec4f, thread: u32, count: u32) -> vec4f {
  var x = own;
  for (var stride = 1u; stride < count; stride *= 2) { x += partner(x, thread, stride); }
  return x;
}

fn largest(own: vec4f, thread: u32) -> vec4f {
  var x = own;
  for (var stride = 1u; stride < THREADS; stride *= 2) { x = max(x, partner(x, thread, stride)); }
  return x;
}
