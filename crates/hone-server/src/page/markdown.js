// Markdown to DOM nodes. The text is untrusted: HTML in it stays text, and nothing that it names is fetched.

/** @typedef {{node: Element, end: number}} Block `end` is the index of the first line after it. */
/** @typedef {{marker: string, nodes: (Node | string)[]}} Span An opener such as `**` or `[`, and what followed it. */

// Deeper nesting stays text. This also bounds how often a character is read.
const MAX_DEPTH = 12;
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
const HEADING = /^ {0,3}(#{1,6}) (.*)/s;
const RULE = /^ {0,3}(?:-[- ]*|\*[* ]*|_[_ ]*)$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const INLINE_TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<backticks>`+)/,
    /(?<emphasis>\*+|_+|~+)/,
    /<(?<autolink>(?:https?|mailto):[^\s<>]+)>/,
    /(?<url>\bhttps?:\/\/(?:[^\s<>()[\]`*]|\(\w*\)){1,2000}(?<![.,:;!?'"_~]))/,
    /(?<bracket>!?\[)/,
    /\]/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const LINK_TARGET = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,500}")?\)/y;

/** Shows a growing text. Only its last blocks are parsed again, and only the nodes that changed are touched. */
export class MarkdownView {
  #root;
  #unsettledText = "";
  #settledBlocks = 0;

  /** @param {Element} root */
  constructor(root) {
    this.#root = root;
  }

  /** @param {string} text @returns {void} */
  append(text) {
    if (!text) return;
    const lines = (this.#unsettledText + text.replaceAll("\r", "")).split("\n");
    const blocks = parseBlocks(lines, 0);
    patchChildren(this.#root, blocks.map((block) => block.node), this.#settledBlocks);
    // The last block may yet join the one before it, as when "2" becomes "2. ".
    const settled = blocks.slice(0, -2);
    this.#settledBlocks += settled.length;
    this.#unsettledText = lines.slice(settled.at(-1)?.end ?? 0).join("\n");
  }
}

/**
 * Keeping nodes in place preserves the selection, the focus and scroll positions while text arrives.
 * @param {Node} parent @param {Node[]} wanted @param {number} start @returns {void}
 */
function patchChildren(parent, wanted, start) {
  const present = [...parent.childNodes].slice(start);
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.appendChild(node);
    else if (old.isEqualNode(node) || (old instanceof HTMLButtonElement && node instanceof HTMLButtonElement)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) patchChildren(old, [...node.childNodes], 0);
    else old.replaceWith(node);
  });
}

/** @param {string} tag @param {(Node | string)[]} [children] @param {object} [properties] @returns {HTMLElement} */
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  // Spreading a long list into one call would overflow the stack.
  for (const child of children) node.append(child);
  return node;
}

/** @param {string[]} lines @param {number} depth @returns {Block[]} */
function parseBlocks(lines, depth) {
  if (depth > MAX_DEPTH) return [{ node: element("p", [lines.join("\n")]), end: lines.length }];
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const block = (parserAt(lines, start) ?? parseParagraph)(lines, start, depth);
    blocks.push(block);
    start = block.end;
  }
  return blocks;
}

/**
 * The parser of the block that starts at a line, unless that is a paragraph.
 * @param {string[]} lines @param {number} index
 * @returns {((lines: string[], start: number, depth: number) => Block) | null}
 */
function parserAt(lines, index) {
  const line = lines[index];
  if (FENCE.test(line)) return parseCode;
  if (HEADING.test(line)) return parseHeading;
  if (isRule(line)) return parseRule;
  if (QUOTE.test(line)) return parseQuote;
  if (LIST_ITEM.test(expandIndent(line))) return parseList;
  if (line.includes("|") && isTableDivider(lines[index + 1] ?? "")) return parseTable;
  return null;
}

/** @param {string[]} lines @param {number} from @param {(index: number) => boolean} belongs @returns {number} */
function endOfRun(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(end)) end++;
  return end;
}

/** @param {string} line @returns {boolean} */
function isBlank(line) {
  return line.trim() === "";
}

/** @param {string} line @returns {boolean} */
function isRule(line) {
  return RULE.test(line) && line.replaceAll(" ", "").length >= 3;
}

/** @param {string} line @returns {string} */
function expandIndent(line) {
  return line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
}

/** @param {string} line @returns {number} */
function indentOf(line) {
  return line.search(/[^ ]|$/);
}

/** @param {string} line @param {number} spaces @returns {string} */
function dedent(line, spaces) {
  return line.slice(Math.min(spaces, indentOf(line)));
}

/** @param {string[]} lines @param {number} start @returns {Block} */
function parseParagraph(lines, start) {
  const end = endOfRun(lines, start + 1, (index) => !isBlank(lines[index]) && !parserAt(lines, index));
  return { node: element("p", parseInline(lines.slice(start, end).join("\n").trim())), end };
}

/** @param {string[]} lines @param {number} start @returns {Block} */
function parseHeading(lines, start) {
  const [, hashes, text] = HEADING.exec(lines[start]);
  // The page's own headings take the first two levels.
  const tag = `h${Math.min(hashes.length + 2, 6)}`;
  return { node: element(tag, parseInline(text.trim().replace(/ #+$/, ""))), end: start + 1 };
}

/** @param {string[]} _lines @param {number} start @returns {Block} */
function parseRule(_lines, start) {
  return { node: element("hr"), end: start + 1 };
}

/** @param {string[]} lines @param {number} start @returns {Block} */
function parseCode(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]);
  const end = endOfRun(lines, start + 1, (index) => {
    const line = lines[index].trim();
    return !line.startsWith(fence) || line.replaceAll(fence[0], "") !== "";
  });
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const copy = element("button", ["Copy"], { type: "button", className: "quiet", onclick: copyCode });
  const caption = element("figcaption", [element("span", [language.trim()]), copy]);
  return { node: element("figure", [caption, element("pre", [element("code", [code])])]), end: end + 1 };
}

/** @param {MouseEvent} event @returns {Promise<void>} */
async function copyCode({ currentTarget: button }) {
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Over plain HTTP, only localhost has the clipboard API.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

/** @param {string[]} lines @param {number} start @param {number} depth @returns {Block} */
function parseQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (index) => QUOTE.test(lines[index]));
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", parseBlocks(quoted, depth + 1).map((block) => block.node)), end };
}

/** @param {string[]} lines @param {number} start @param {number} depth @returns {Block} */
function parseList(lines, start, depth) {
  const [, , firstNumber] = LIST_ITEM.exec(expandIndent(lines[start]));
  const list = firstNumber ? element("ol", [], { start: Number(firstNumber) }) : element("ul");
  let end = start;
  while (end < lines.length && !isRule(lines[end])) {
    const firstLine = expandIndent(lines[end]);
    const [marker, indent, number] = LIST_ITEM.exec(firstLine) ?? [];
    if (!marker || Boolean(number) !== Boolean(firstNumber)) break;
    // Models often indent less than CommonMark asks, so two spaces are enough to stay in the item.
    const itemEnd = endOfRun(lines, end + 1, (index) => {
      if (isBlank(lines[index]) || indentOf(expandIndent(lines[index])) >= indent.length + 2) return true;
      return !isBlank(lines[index - 1]) && !parserAt(lines, index);
    });
    const rest = lines.slice(end + 1, itemEnd).map((line) => dedent(expandIndent(line), marker.length));
    const blocks = parseBlocks([firstLine.slice(marker.length), ...rest], depth + 1);
    list.append(element("li", blocks.map((block) => block.node)));
    end = itemEnd;
  }
  return { node: list, end };
}

/** @param {string} line @returns {string[]} */
function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** @param {string} line @returns {boolean} */
function isTableDivider(line) {
  return line.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
}

/** @param {string[]} lines @param {number} start @returns {Block} */
function parseTable(lines, start) {
  const alignments = cellsOf(lines[start + 1]).map((cell) => {
    if (!cell.endsWith(":")) return "start";
    return cell.startsWith(":") ? "center" : "end";
  });
  /** @type {(line: string, tag: string) => HTMLElement} */
  const row = (line, tag) => {
    const cells = cellsOf(line).map((cell, at) => element(tag, parseInline(cell), { className: alignments[at] ?? "" }));
    return element("tr", cells);
  };
  const end = endOfRun(lines, start + 2, (index) => lines[index].includes("|"));
  const head = element("thead", [row(lines[start], "th")]);
  const body = element("tbody", lines.slice(start + 2, end).map((line) => row(line, "td")));
  return { node: element("div", [element("table", [head, body])], { className: "table" }), end };
}

/** One pass over the text, with a stack of open spans. @param {string} text @returns {(Node | string)[]} */
function parseInline(text) {
  /** @type {Span[]} */
  const spans = [{ marker: "", nodes: [] }];
  const unmatchedBackticks = new Set();
  let position = 0;
  for (let token; (token = matchAt(INLINE_TOKEN, text, position)); ) {
    add(spans, text.slice(position, token.index));
    position = token.index + token[0].length;
    const { escaped, backticks, emphasis, autolink, url, bracket } = token.groups;
    if (escaped) add(spans, escaped);
    else if (emphasis) addEmphasis(spans, emphasis, text[token.index - 1] ?? " ", text[position] ?? " ");
    else if (autolink || url) add(spans, link(autolink ?? url, []) ?? token[0]);
    else if (bracket) open(spans, bracket);
    else if (backticks) {
      const end = unmatchedBackticks.has(backticks) ? -1 : findBackticks(text, position, backticks);
      if (end < 0) {
        unmatchedBackticks.add(backticks);
        add(spans, backticks);
      } else {
        add(spans, element("code", [text.slice(position, end).replace(/^ (.+) $/s, "$1")]));
        position = end + backticks.length;
      }
    } else position += closeBracket(spans, text, position);
  }
  add(spans, text.slice(position));
  abandonAbove(spans, 0);
  return spans[0].nodes;
}

/** @param {RegExp} pattern @param {string} text @param {number} position @returns {RegExpExecArray | null} */
function matchAt(pattern, text, position) {
  pattern.lastIndex = position;
  return pattern.exec(text);
}

/** @param {string} text @param {number} from @param {string} backticks @returns {number} -1 if there are none */
function findBackticks(text, from, backticks) {
  const runs = /`+/g;
  let run = matchAt(runs, text, from);
  while (run && run[0] !== backticks) run = runs.exec(text);
  return run?.index ?? -1;
}

/** @param {Span[]} spans @param {Node | string} node @returns {void} */
function add(spans, node) {
  const { nodes } = spans.at(-1);
  if (typeof node === "string" && typeof nodes.at(-1) === "string") nodes[nodes.length - 1] += node;
  else if (node) nodes.push(node);
}

/** @param {Span[]} spans @param {string} marker @returns {void} */
function open(spans, marker) {
  if (spans.length > MAX_DEPTH) add(spans, marker);
  else spans.push({ marker, nodes: [] });
}

/** Turns openers that were never closed back into text. @param {Span[]} spans @param {number} index @returns {void} */
function abandonAbove(spans, index) {
  for (const { marker, nodes } of spans.splice(index + 1)) {
    add(spans, marker);
    for (const node of nodes) add(spans, node);
  }
}

/** @param {Span[]} spans @param {string} run @param {string} before @param {string} after @returns {void} */
function addEmphasis(spans, run, before, after) {
  const symbol = run[0];
  if (symbol === "~" ? run.length !== 2 : run.length > 3) return add(spans, run);
  const word = /[\p{L}\p{N}]/u;
  // Neither snake_case nor 2*3*4 is emphasis.
  const insideWord = (symbol === "_" || run.length === 1) && word.test(before) && word.test(after);
  let rest = run;
  while (rest && !insideWord && /\S/.test(before)) {
    const index = spans.findLastIndex((span) => span.marker[0] === symbol);
    // A run that leads into a word closes only its own kind: the `**` of *a (**b**)* opens.
    if (index < 0 || (word.test(after) && spans[index].marker.length < rest.length)) break;
    abandonAbove(spans, index);
    const { marker, nodes } = spans.pop();
    const used = Math.min(2, marker.length, rest.length);
    if (marker.length > used) open(spans, marker.slice(used));
    add(spans, element(symbol === "~" ? "del" : used === 2 ? "strong" : "em", nodes));
    rest = rest.slice(used);
  }
  if (rest && !insideWord && /\S/.test(after)) open(spans, rest);
  else add(spans, rest);
}

/**
 * Ends a link at a `]`. An image becomes a link too, since fetching it would tell its host about the chat.
 * @param {Span[]} spans @param {string} text @param {number} position @returns {number} the length of its target
 */
function closeBracket(spans, text, position) {
  const index = spans.findLastIndex((span) => span.marker.endsWith("["));
  const target = index > 0 && matchAt(LINK_TARGET, text, position);
  if (index > 0) abandonAbove(spans, index);
  const anchor = target && link(target[1], spans[index].nodes);
  if (anchor) spans.pop();
  else if (index > 0) abandonAbove(spans, index - 1);
  add(spans, anchor || "]");
  return anchor ? target[0].length : 0;
}

/** @param {string} target @param {(Node | string)[]} label @returns {HTMLElement | null} null if it is not safe */
function link(target, label) {
  const url = URL.canParse(target) && new URL(target);
  if (!url || !LINK_PROTOCOLS.includes(url.protocol)) return null;
  const properties = { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" };
  const anchor = element("a", label.length ? label : [target], properties);
  for (const nested of anchor.querySelectorAll("a")) nested.replaceWith(nested.textContent);
  return anchor;
}
