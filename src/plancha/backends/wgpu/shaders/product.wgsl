// What both tilings of a matrix product share: which rows they take, and how an output is finished.
//
// Both add in this order. A row's blocks fall into at most 16 parts, of `span` blocks each.
// A part's sum is one chain of fused multiply-adds, and the parts are added from first to last.
// If `Number` is f16, each block has a chain of its own, which is added to its part's sum in f32.

var<storage> x: array<vec4f>;
var<storage> routes: array<u32>;
var<storage> biases: array<f32>;
var<storage> operand: array<f32>;
var<storage, read_write> out: array<f32>;

// Some rows, and which matrix of the stack they take.
struct Job { matrix: u32, first: u32, count: u32 }

// With EACH_ROW, `routes` has each row's matrix. With GROUPED, it has each matrix's count and rows.
fn job_of(group: vec3u, most: u32) -> Job {
  if settings.routing == EACH_ROW { return Job(routes[group.y], group.y, 1); }
  var rows = batch[ROWS + settings.is_selected];
  if settings.routing == GROUPED { rows = routes[group.z * settings.route_words]; }
  let first = group.y * most;
  return Job(group.z, first, min(most, rows - min(first, rows)));
}

// Past the job's end, it is the last row.
fn row_of(job: Job, at: u32) -> u32 {
  let slot = job.first + min(at, job.count - 1);
  if settings.routing == GROUPED { return routes[job.matrix * settings.route_words + 1 + slot]; }
  return slot;
}

fn input_of(job: Job, at: u32) -> u32 {
  return (x_at(row_of(job, at) / settings.uses) + job.matrix * settings.input_step) / 4;
}

// An output's row of weights within this slab. It is not below `slab_rows` if another slab has it.
fn slab_row(job: Job, output: u32) -> u32 {
  return job.matrix * settings.height + output - settings.slab_start;
}

fn chain_start(sum: vec4f) -> vec4<Number> { return vec4<Number>(select(sum, vec4f(), IS_HALF)); }

fn chain_end(sum: vec4f, chain: vec4<Number>) -> vec4f {
  return select(vec4f(chain), sum + vec4f(chain), IS_HALF);
}

// Abramowitz and Stegun's 7.1.26, which is within 1e-7 of it.
fn normal_cdf(x: f32) -> f32 {
  let t = 1 / (1 + 0.23164189 * abs(x));
  let high = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
  let tail = 0.5 * t * (0.254829592 + t * (-0.284496736 + t * high)) * exp(-0.5 * x * x);
  return select(1 - tail, tail, x < 0);
}

// It keeps a NaN, which min would drop.
fn at_most(x: f32, limit: f32) -> f32 { return select(x, limit, x > limit); }

fn activated(raw: f32) -> f32 {
  if settings.is_erf != 0 { return raw * normal_cdf(raw); }
  let x = at_most(raw, settings.limit);
  let y = x * sigmoid(x * (settings.slope + settings.cubic * x * x));
  return select(y, y * x, settings.squares != 0);
}

fn finish(job: Job, at: u32, output: u32, sum: f32) {
  if at >= job.count || output >= settings.outputs { return; }
  let row = row_of(job, at);
  var y = sum;
  if settings.has_biases != 0 { y += biases[job.matrix * settings.height + output]; }
  switch settings.finish {
    case ADD: { y += operand[operand_at(row) + output]; }
    case ACTIVATE: { y = activated(y); }
    case GATE: {
      let kept = -at_most(-at_most(y, settings.limit), settings.limit);
      y = activated(operand[operand_at(row) + output]) * (kept + settings.shift);
    }
    default: {}
  }
  out[out_at(row) + job.matrix * settings.output_step + output] = y;
}
