// A product that is bound by memory. A workgroup has one panel and up to TOKENS rows.
// A thread streams one part of one row of weights through its registers.

const PARTS = 16u;

var<workgroup> part_sums: array<array<vec4f, PANEL>, PARTS>;

fn four_products(sum: Number, weights: vec4f, at: u32) -> Number {
  let w = vec4<Number>(weights);
  let v = vec4<Number>(x[at]);
  return fma(w.w, v.w, fma(w.z, v.z, fma(w.y, v.y, fma(w.x, v.x, sum))));
}

fn products(sum: Number, weights: mat4x4f, at: u32) -> Number {
  let first = four_products(four_products(sum, weights[0], at), weights[1], at + 1);
  return four_products(four_products(first, weights[2], at + 2), weights[3], at + 3);
}

fn chained(sum: Number, weights: Block, at: u32) -> Number {
  return products(products(sum, weights.low, at), weights.high, at + 4);
}

@compute @workgroup_size(PANEL * PARTS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let job = job_of(group, TOKENS);
  let first_output = settings.first_output + group.x * PANEL;
  if slab_row(job, first_output) >= settings.slab_rows { return; }
  let lane = thread % PANEL;
  let part = thread / PANEL;
  let row = row_at(slab_row(job, first_output) + lane);
  let inputs = vec4(input_of(job, 0), input_of(job, 1), input_of(job, 2), input_of(job, 3));
  let end = min((part + 1) * settings.span, settings.blocks);
  var sums = vec4f();
  for (var block = part * settings.span; block < end; block++) {
    let weights = decode(row, block);
    var chains = chain_start(sums);
    chains.x = chained(chains.x, weights, inputs.x + 8 * block);
    if TOKENS > 1 {
      chains.y = chained(chains.y, weights, inputs.y + 8 * block);
      chains.z = chained(chains.z, weights, inputs.z + 8 * block);
      chains.w = chained(chains.w, weights, inputs.w + 8 * block);
    }
    sums = chain_end(sums, chains);
  }
  part_sums[part][lane] = sums;
  workgroupBarrier();
  // From here on, `part` is a token.
  if part >= job.count { return; }
  var total = 0.0;
  for (var each = 0u; each * settings.span < settings.blocks; each++) {
    total += part_sums[each][lane][part];
  }
  finish(job, part, first_output + lane, total);
}
