// Keys and values for attend.wgsl, from pages.

var<storage> chosen: array<u32>;  // for a sparse layer, as choose_keys.wgsl leaves it

alias Source = Place;

fn source_of(chunk: Chunk, head: u32, position: u32) -> Source {
  return head_place(chunk, head, position);
}

fn codes_of(word: u32) -> vec2f {
  return vec2f(bitcast<vec2i>(vec2(word << 16, word)) >> vec2(16u));
}

fn key_pair(source: Source, slot: u32, word: u32) -> vec2f {
  return codes_of(read_pool(source, word * PAGE_TOKENS + slot));
}

fn value_pair(source: Source, slot: u32, word: u32) -> vec2f {
  return codes_of(read_pool(source, VALUES_START + slot * WORDS + word));
}

fn scales_of(source: Source, slot: u32) -> vec2f {
  let at = SCALES_START + slot;
  return bitcast<vec2f>(vec2(read_pool(source, at), read_pool(source, at + PAGE_TOKENS)));
}

fn score_biases(four: Queries, key: u32) -> vec4f {
  var added = vec4f();
  if IS_SPARSE {
    let group = key / settings.group_tokens;
    for (var at = 0u; at < 4; at++) {
      let is_whole = group < (four.positions[at] + 1) / settings.group_tokens;
      if is_whole && chosen[chosen_at(four.rows[at]) + group] == 0 { added[at] = LOWEST; }
    }
  }
  return added;
}
