// A product that is bound by arithmetic. A workgroup has 64 outputs of up to 64 rows.
//
// It decodes each block of weights once, into workgroup memory, beside the rows' inputs. A thread
// then has 4 outputs of 8 rows in its registers, so it does 128 multiply-adds for 12 loads.

const TILE = 64u;
const OWN_ROWS = 8u;

// A quad is four columns. With these axes, the inner loop's indices need no checks of their bounds.
var<workgroup> tile_weights: array<array<array<vec4<Number>, PANEL>, 4>, 8>;    // [quad, output]
var<workgroup> tile_inputs: array<array<array<vec4<Number>, 8>, OWN_ROWS>, 8>;  // [row, quad]

fn stage(weights: mat4x4f, quad: u32, panel: u32, lane: u32) {
  tile_weights[quad][panel][lane] = vec4<Number>(weights[0]);
  tile_weights[quad + 1][panel][lane] = vec4<Number>(weights[1]);
  tile_weights[quad + 2][panel][lane] = vec4<Number>(weights[2]);
  tile_weights[quad + 3][panel][lane] = vec4<Number>(weights[3]);
}

@compute @workgroup_size(2 * TILE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let job = job_of(group, TILE);
  let first_output = settings.first_output + group.x * TILE;
  if job.count == 0 || slab_row(job, first_output) >= settings.slab_rows { return; }
  let row = row_at(slab_row(job, first_output) + thread % TILE);
  // Eight neighbouring threads fetch one block of a row's inputs.
  let fetched = thread / 8;
  let inputs = thread % 8 + vec4(input_of(job, fetched), input_of(job, fetched + 16),
                                 input_of(job, fetched + 32), input_of(job, fetched + 48));
  let lane = thread % PANEL;
  let first = thread / PANEL * OWN_ROWS;

  var totals: array<vec4f, OWN_ROWS>;
  var sums: array<vec4f, OWN_ROWS>;
  var chains: array<vec4<Number>, OWN_ROWS>;
  for (var block = 0u; block < settings.blocks; block++) {
    if thread < TILE {
      let weights = decode(row, block);
      stage(weights.low, 0, thread / PANEL, lane);
      stage(weights.high, 4, thread / PANEL, lane);
    }
    for (var each = 0u; each < 4; each++) {
      let four = vec4<Number>(x[inputs[each] + 8 * block]);
      tile_inputs[fetched / OWN_ROWS + 2 * each][fetched % OWN_ROWS][thread % 8] = four;
    }
    workgroupBarrier();
    if first < job.count {
      for (var at = 0u; at < OWN_ROWS; at++) { chains[at] = chain_start(sums[at]); }
      for (var quad = 0u; quad < 8; quad++) {
        let w = transpose(mat4x4(tile_weights[quad][0][lane], tile_weights[quad][1][lane],
                                 tile_weights[quad][2][lane], tile_weights[quad][3][lane]));
        for (var at = 0u; at < OWN_ROWS; at++) {
          let v = tile_inputs[first / OWN_ROWS][at][quad];
          let started = fma(w[1], v.yyyy, fma(w[0], v.xxxx, chains[at]));
          chains[at] = fma(w[3], v.wwww, fma(w[2], v.zzzz, started));
        }
      }
      for (var at = 0u; at < OWN_ROWS; at++) { sums[at] = chain_end(sums[at], chains[at]); }
      if (block + 1) % settings.span == 0 || block + 1 == settings.blocks {
        for (var at = 0u; at < OWN_ROWS; at++) {
          totals[at] += sums[at];
          sums[at] = vec4f();
        }
      }
    }
    workgroupBarrier();
  }
  // A copy is indexed as this runs, so that the totals can stay in registers.
  var results = totals;
  for (var at = 0u; at < 4 * min(OWN_ROWS, job.count - min(first, job.count)); at++) {
    finish(job, first + at / 4, first_output + lane + at % 4 * PANEL, results[at / 4][at % 4]);
  }
}
