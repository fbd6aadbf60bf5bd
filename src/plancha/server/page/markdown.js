// The Markdown that chat models write, as DOM nodes. Text only ever becomes text nodes, and HTML
// in it stays as it was typed. An image becomes a link, as loading one would tell its host.

const MAX_DEPTH = 8;
const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// Each span is bounded, so that unclosed marks cannot make a long answer slow.
const INLINE = new RegExp([
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<ticks>`{1,4})(?<code>[^`][^]{0,2000}?)\k<ticks>(?!`)/,
  /!?\[(?<label>[^\][]{0,500})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
  /(?<bare>https?:\/\/[^\s<>()]{0,2000}[^\s<>().,;:!?'"*])/,
  /\*\*(?=\S)(?<strong>[^]{0,2000}?\S)\*\*(?!\*)/,
  /~~(?=\S)(?<del>[^]{0,2000}?\S)~~/,
  /(?<![\w*])(?<mark>[*_])(?=[^\s*_])(?<em>.{0,2000}?[^\s*_])\k<mark>(?![\w*])/,
].map((pattern) => pattern.source).join("|"), "g");

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (holds) => {
    const start = at;
    while (at < lines.length && holds(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line));

  function list(first) {
    const isOrdered = first[2] !== undefined, items = [];
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && (item[2] !== undefined) === isOrdered;) {
      const start = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || line.search(/\S/) > item[1].length + 1);
      const inner = [start, ...rest.map((line) => unindent(line, item[0].length))];
      items.push(element("li", {}, blocks(inner, depth + 1)));
    }
    return isOrdered ? element("ol", { start: +first[2] }, items) : element("ul", {}, items);
  }

  while (takeWhile((line) => !line.trim()), at < lines.length) {
    const line = lines[at];
    let match;
    if ((match = FENCE.exec(line))) {
      const [, indent, fence, language] = match;
      const closes = (each) => each.trim().startsWith(fence) && /^\s*[`~]+\s*$/.test(each);
      at++;
      const code = takeWhile((each) => !closes(each)).map((each) => unindent(each, indent.length));
      nodes.push(codeBlock(language, code.join("\n")));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(6, match[1].length + 1)}`, {}, inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      nodes.push(list(match));
    } else if (isTable()) {
      const [head, , ...body] = takeWhile((each) => each.includes("|"));
      nodes.push(element("table", {}, [row("th", head), ...body.map((each) => row("td", each))]));
    } else {
      const text = takeWhile((each) => each.trim() && !opensBlock(each) && !isTable());
      nodes.push(element("p", {}, inline(text.join("\n"))));
    }
  }
  return nodes;
}

function unindent(line, spaces) {
  return line.slice(Math.min(spaces, line.length - line.trimStart().length));
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function inline(text, depth = 0) {
  const nodes = [], within = (inner) => depth < MAX_DEPTH ? inline(inner, depth + 1) : [inner];
  const link = (href, label) =>
    element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, [label]);
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, href, bare } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index));
    if (tag) nodes.push(element(tag, {}, within(match.groups[tag])));
    else if (code) nodes.push(element("code", {}, [code]));
    else nodes.push(escaped ?? link(href ?? bare, label || href || bare));
    end = match.index + match[0].length;
  }
  nodes.push(text.slice(end));
  return nodes;
}

function codeBlock(language, text) {
  const code = element("code", {}, [text]), button = element("button", {}, ["Copy"]);
  button.onclick = async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
    } else {  // a page that is not on loopback has that only over TLS
      getSelection().selectAllChildren(code);
      document.execCommand("copy");
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const bar = element("div", {}, [element("span", {}, [language]), button]);
  return element("div", { className: "code" }, [bar, element("pre", {}, [code])]);
}
