// A thread decodes one block of a token's row, if that row is in this slab of the table.

var<storage> listed: array<u32>;
var<storage, read_write> out: array<f32>;

fn index_of(row: u32, head: u32) -> u32 {
  let token = token_at(row);
  switch settings.by {
    case BY_TOKEN: { return token.id; }
    case BY_POSITION: { return token.position; }
    case BY_SEGMENT: {
      let chunk = chunk_at(token.chunk);
      let is_second = chunk.second_text > 0 && row - chunk.row >= chunk.second_text;
      return u32(is_second && settings.rows > 1);
    }
    default: { return listed[listed_at(row) + head]; }
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let index = index_of(id.y, id.z) - settings.slab_start;
  if index >= settings.slab_rows || 32 * id.x >= settings.columns { return; }
  var block = decode(row_at(index), id.x);
  let first = out_at(id.y) + id.z * settings.columns + 32 * id.x;
  for (var at = 0u; at < min(32u, settings.columns - 32 * id.x); at++) {
    let four = select(block.low[at / 4 % 4], block.high[at / 4 % 4], at >= 16);
    out[first + at] = four[at % 4] * settings.scale;
  }
}
