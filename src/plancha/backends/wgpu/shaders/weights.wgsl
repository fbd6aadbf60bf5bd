// Decoding packed weights, a block of 32 columns at a time. `decode` calls one of the formats.
//
// Both arrays are [panel, element of a row, row of the panel], so that 16 neighbouring threads read
// neighbouring memory. packing.py has each format's elements.

var<storage> codes: array<vec4u>;
var<storage> extras: array<u32>;

const PANEL = 16u;

// Where a row starts in each array.
struct Row { codes: u32, extras: u32 }

// Each has 16 columns.
struct Block { low: mat4x4f, high: mat4x4f }

fn row_at(index: u32) -> Row {
  let first = index / PANEL * PANEL;
  return Row(first * settings.row_codes + index % PANEL,
             first * settings.row_extras + index % PANEL);
}

fn code(row: Row, at: u32) -> vec4u { return codes[row.codes + at * PANEL]; }
fn extra(row: Row, at: u32) -> u32 { return extras[row.extras + at * PANEL]; }

fn bytes_of(word: u32) -> vec4u { return (vec4(word) >> vec4u(0, 8, 16, 24)) & vec4(255u); }

fn unsigned_levels(words: vec4u) -> mat4x4f {
  return mat4x4f(vec4f(bytes_of(words.x)), vec4f(bytes_of(words.y)), vec4f(bytes_of(words.z)),
                 vec4f(bytes_of(words.w)));
}

fn signed_bytes(word: u32) -> vec4f {
  return vec4f(bitcast<vec4i>(vec4(word) << vec4u(24, 16, 8, 0)) >> vec4(24u));
}

fn signed_levels(words: vec4u) -> mat4x4f {
  return mat4x4f(signed_bytes(words.x), signed_bytes(words.y), signed_bytes(words.z),
                 signed_bytes(words.w));
}

// By a scale and an offset.
fn scaled(levels: mat4x4f, by: vec2f) -> mat4x4f {
  return mat4x4f(fma(levels[0], by.xxxx, by.yyyy), fma(levels[1], by.xxxx, by.yyyy),
                 fma(levels[2], by.xxxx, by.yyyy), fma(levels[3], by.xxxx, by.yyyy));
}

fn low_nibbles(words: vec4u) -> vec4u { return words & vec4(0x0f0f0f0fu); }
fn high_nibbles(words: vec4u) -> vec4u { return low_nibbles(words >> vec4(4u)); }

fn from_unsigned(low: vec4u, high: vec4u, by: vec4f) -> Block {
  return Block(scaled(unsigned_levels(low), by.xy), scaled(unsigned_levels(high), by.zw));
}

fn from_nibbles(words: vec4u, by: vec4f) -> Block {
  return from_unsigned(low_nibbles(words), high_nibbles(words), by);
}

fn from_signed(row: Row, block: u32, by: vec4f) -> Block {
  return Block(scaled(signed_levels(code(row, 2 * block)), by.xy),
               scaled(signed_levels(code(row, 2 * block + 1)), by.zw));
}

fn floats(row: Row, at: u32) -> mat4x4f {
  return mat4x4f(bitcast<vec4f>(code(row, at)), bitcast<vec4f>(code(row, at + 1)),
                 bitcast<vec4f>(code(row, at + 2)), bitcast<vec4f>(code(row, at + 3)));
}

fn float32(row: Row, block: u32) -> Block {
  return Block(floats(row, 8 * block), floats(row, 8 * block + 4));
}

fn four_halves(words: vec2u) -> vec4f {
  return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn halves(a: vec4u, b: vec4u) -> mat4x4f {
  return mat4x4f(four_halves(a.xy), four_halves(a.zw), four_halves(b.xy), four_halves(b.zw));
}

fn float16(row: Row, block: u32) -> Block {
  return Block(halves(code(row, 4 * block), code(row, 4 * block + 1)),
               halves(code(row, 4 * block + 2), code(row, 4 * block + 3)));
}

fn four_bfloats(words: vec2u) -> vec4f {
  return bitcast<vec4f>((words.xxyy << vec4u(16, 0, 16, 0)) & vec4(0xffff0000u));
}

fn bfloats(a: vec4u, b: vec4u) -> mat4x4f {
  return mat4x4f(four_bfloats(a.xy), four_bfloats(a.zw), four_bfloats(b.xy), four_bfloats(b.zw));
}

fn bfloat16(row: Row, block: u32) -> Block {
  return Block(bfloats(code(row, 4 * block), code(row, 4 * block + 1)),
               bfloats(code(row, 4 * block + 2), code(row, 4 * block + 3)));
}

fn half_scale(row: Row, block: u32) -> f32 {
  return unpack2x16float(extra(row, block / 2) >> (16 * (block % 2))).x;
}

fn q8_0(row: Row, block: u32) -> Block {
  return from_signed(row, block, vec2(half_scale(row, block), 0).xyxy);
}

fn q4_0(row: Row, block: u32) -> Block {
  return from_nibbles(code(row, block), (half_scale(row, block) * vec2f(1, -8)).xyxy);
}

// A block's scale and offset, from its super-block's extras, which start at `at`.
fn k_factors(row: Row, at: u32, block: u32) -> vec4f {
  let factors = bytes_of(extra(row, at + 1 + block % 8 / 2) >> (16 * (block % 2))).xy;
  return (unpack2x16float(extra(row, at)) * vec2f(factors) * vec2f(1, -1)).xyxy;
}

fn q4_k(row: Row, block: u32) -> Block {
  return from_nibbles(code(row, block), k_factors(row, block / 8 * 5, block));
}

fn above_nibbles(word: u32, shifts: vec4u, mask: u32) -> vec4u {
  return ((vec4(word) >> shifts) & vec4(mask)) << vec4(4u);
}

fn q5_k(row: Row, block: u32) -> Block {
  let at = block / 8 * 13;
  let words = code(row, block);
  let fifth = extra(row, at + 5 + block % 8);
  return from_unsigned(low_nibbles(words) | above_nibbles(fifth, vec4u(0, 1, 2, 3), 0x01010101),
                       high_nibbles(words) | above_nibbles(fifth, vec4u(4, 5, 6, 7), 0x01010101),
                       k_factors(row, at, block));
}

fn q6_k(row: Row, block: u32) -> Block {
  let at = block / 8 * 21;
  let words = code(row, block);
  let factors = signed_bytes(extra(row, at + 1 + block % 8 / 2) >> (16 * (block % 2)));
  let by = unpack2x16float(extra(row, at)).x * factors.xxyy * vec4f(1, -32, 1, -32);
  let low = above_nibbles(extra(row, at + 5 + block % 8 * 2), vec4u(0, 2, 4, 6), 0x03030303);
  let high = above_nibbles(extra(row, at + 6 + block % 8 * 2), vec4u(0, 2, 4, 6), 0x03030303);
  return from_unsigned(low_nibbles(words) | low, high_nibbles(words) | high, by);
}

// 12 + twice the level of each byte's code. The sizes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn raised_e2m1(nibbles: vec4u) -> vec4u {
  let ones = vec4(0x01010101u);
  let beyond_four = nibbles & (((nibbles >> vec4(2u)) & ones) * 3);
  let is_seven = beyond_four & (beyond_four >> vec4(1u)) & ones;
  let size = (nibbles & (7 * ones)) + beyond_four + 2 * is_seven;
  return 12 * ones + size - 2 * (size & (((nibbles >> vec4(3u)) & ones) * 15));
}

fn mxfp4(row: Row, block: u32) -> Block {
  let words = code(row, block);
  let scale = bitcast<f32>(((extra(row, block / 4) >> (8 * (block % 4))) & 255) << 23);
  return from_unsigned(raised_e2m1(low_nibbles(words)), raised_e2m1(high_nibbles(words)),
                       (scale * vec2f(0.5, -6)).xyxy);
}

fn four_e4m3(word: u32) -> vec4f {
  let size = bytes_of(word) & vec4(127u);
  let normal = bitcast<vec4f>((size + 960) << vec4(20u));
  let level = select(normal, vec4f(size) / 512, size < vec4(8u));
  return select(level, -level, bytes_of(word) > vec4(127u));
}

fn e4m3(words: vec4u) -> mat4x4f {
  return mat4x4f(four_e4m3(words.x), four_e4m3(words.y), four_e4m3(words.z), four_e4m3(words.w));
}

fn fp8(row: Row, block: u32) -> Block {
  let scale = bitcast<f32>(extra(row, block / 4));
  return Block(e4m3(code(row, 2 * block)) * scale, e4m3(code(row, 2 * block + 1)) * scale);
}

// For the other formats, which have a scale and an offset for each of a block's one or two groups.
fn group_factors(row: Row, block: u32, groups: u32) -> vec4f {
  let first = 2 * groups * block;
  let last = first + 2 * groups - 2;
  return bitcast<vec4f>(vec4(extra(row, first), extra(row, first + 1), extra(row, last),
                             extra(row, last + 1)));
}

fn nibbles(row: Row, block: u32, groups: u32) -> Block {
  return from_nibbles(code(row, block), group_factors(row, block, groups));
}

fn bytes(row: Row, block: u32, groups: u32) -> Block {
  return from_signed(row, block, group_factors(row, block, groups));
}
