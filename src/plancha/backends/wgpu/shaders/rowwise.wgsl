// Ops that make each number of a row apart. `compute` calls one of them.

var<storage> x: array<f32>;
var<storage> y: array<f32>;
var<storage> order: array<u32>;
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x < settings.width { out[out_at(id.y) + id.x] = compute(id.y, id.x); }
}

fn x_of(row: u32, column: u32) -> f32 { return x[x_at(row) + column]; }
fn y_of(row: u32, column: u32) -> f32 { return y[y_at(row) + column]; }

fn add(row: u32, column: u32) -> f32 { return x_of(row, column) + y_of(row, column); }

fn multiply(row: u32, column: u32) -> f32 {
  return x_of(row, column) * y_of(row, column / settings.size);
}

fn multiply_by_sigmoid(row: u32, column: u32) -> f32 {
  return x_of(row, column) * sigmoid(y_of(row, column / settings.size));
}

fn scale(row: u32, column: u32) -> f32 { return x_of(row, column) * settings.number; }

// Some drivers' tanh overflows.
fn cap(row: u32, column: u32) -> f32 {
  let ratio = x_of(row, column) / settings.number;
  return select(tanh(ratio), sign(ratio), abs(ratio) > 10) * settings.number;
}

fn signed_root(row: u32, column: u32) -> f32 {
  return sign(x_of(row, column)) * sqrt(max(abs(x_of(row, column)), settings.number));
}

// A head has `size` columns, of which the first `part` are x's.
fn join(row: u32, column: u32) -> f32 {
  let head = column / settings.size;
  let at = column % settings.size;
  if at < settings.part { return x_of(row, head * settings.part + at); }
  return y_of(row, head * (settings.size - settings.part) + at - settings.part);
}

// A head has `size` columns and `part` pairs. The angles are y.
fn rotate(row: u32, column: u32) -> f32 {
  let pairs = settings.part;
  let at = column % settings.size;
  if at >= 2 * pairs { return x_of(row, column); }
  let other = x_of(row, select(column - pairs, column + pairs, at < pairs));
  let sine = y_of(row, pairs + at % pairs);
  return fma(x_of(row, column), y_of(row, at % pairs), other * select(sine, -sine, at < pairs));
}

fn gather(row: u32, column: u32) -> f32 {
  if order[column] == NONE { return 0; }
  return x_of(row, order[column]);
}

fn keep_wanted(row: u32, column: u32) -> f32 { return x_of(wanted_row(row), column); }

fn token_number(row: u32, column: u32) -> f32 { return f32(token_at(row).id + 1); }
