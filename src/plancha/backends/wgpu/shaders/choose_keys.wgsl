// A workgroup makes a token's scores 0 for all groups but the best. Of equal ones, the earlier win.

var<storage, read_write> chosen: array<u32>;

// A bar is a score, and then the latest group that may have just that score.
fn clears(score: u32, group: u32, bar: vec2u) -> bool {
  return score > bar.x || (score == bar.x && group <= bar.y);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first = chosen_at(id.x);
  let groups = (token_at(id.x).position + 1) / settings.group_tokens;
  if groups <= settings.count { return; }
  // The bar is raised, a bit at a time, for as long as enough groups clear it.
  let group_bits = 32 - countLeadingZeros(groups);
  var bar = vec2(0, (1u << group_bits) - 1);
  for (var left = 32 + group_bits; left > 0; left--) {
    let is_of_score = left > group_bits;
    let bit = 1u << (left - 1 - select(0, group_bits, is_of_score));
    let trial = bar ^ select(vec2(0, bit), vec2(bit, 0), is_of_score);
    var count = 0.0;
    for (var group = thread; group < groups; group += THREADS) {
      count += f32(clears(chosen[first + group], group, trial));
    }
    if sum_over(vec4(count), thread, THREADS).x >= f32(settings.count) { bar = trial; }
  }
  for (var group = thread; group < groups; group += THREADS) {
    chosen[first + group] = u32(clears(chosen[first + group], group, bar));
  }
}
