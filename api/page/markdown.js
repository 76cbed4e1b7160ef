"use strict";
// Markdown becomes elements and text nodes, and is never parsed as HTML. A reply cannot load
// anything either: its images are shown as links.

const $ = id => document.getElementById(id);

function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

const MOST_NESTING = 12;
const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/, HEADING = /^(#{1,6}) +(.*)/, QUOTE = /^ {0,3}> ?/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/, ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const DIVIDER = /^(?=.*-)(?=.*\|)[ |:-]+$/;
// The lengths are bounded, so that a long run of unmatched marks takes linear time.
const SPAN = new RegExp([
  /\\(?<escaped>[`*_~|\\#<>!])/,
  /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>(?!`)/,
  /!?\[(?<label>[^\[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,300}")?\)/,
  /(?<address>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)'"*])/,
  /(?<![\w*])(?<mark>\*{1,3}|_{1,3}|~~)(?<inner>[^\s*_](?:.{0,500}?\S)??)\k<mark>(?![\w*])/,
].map(pattern => pattern.source).join("|"), "g");

function markdown(text) {
  return blocks(text.replace(/\r\n?/g, "\n").split("\n"), 0);
}

function blocks(lines, depth) {
  if (depth > MOST_NESTING) return [lines.join("\n")];
  const made = [];
  let at = 0;
  const takeWhile = belongs => {
    const first = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(first, at);
  };
  const opensTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  const opensBlock = line => [FENCE, HEADING, QUOTE, RULE, ITEM].some(start => start.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      at++;
      const code = takeWhile(own => !(own.trim().startsWith(found[2]) && /^[`~]+$/.test(own.trim())));
      made.push(element("pre", {}, [code.map(own => outdent(own, found[1].length)).join("\n")]));
      at++;
    } else if ((found = HEADING.exec(line))) {
      made.push(element(`h${Math.min(found[1].length + 1, 6)}`, {}, spans(found[2])));
      at++;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile(own => QUOTE.test(own)).map(own => own.replace(QUOTE, ""));
      made.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      const number = parseInt(found[2]), list = isNaN(number) ? element("ul") : element("ol", {start: number});
      while ((found = ITEM.exec(lines[at] ?? "")) && isNaN(parseInt(found[2])) === isNaN(number)) {
        const first = lines[at++].slice(found[0].length), indent = " ".repeat(found[1].length + 2);
        const rest = takeWhile(own => !own.trim() || own.startsWith(indent));
        const own = [first, ...rest.map(later => outdent(later, found[0].length))];
        list.append(element("li", {}, blocks(own, depth + 1)));
      }
      made.push(list);
    } else if (opensTable()) {
      at += 2;
      const rows = takeWhile(own => own.includes("|")).map(own => row(own, "td"));
      made.push(element("table", {}, [row(line, "th"), ...rows]));
    } else {
      at++;
      const rest = takeWhile(own => own.trim() && !opensBlock(own) && !opensTable());
      made.push(element("p", {}, spans([line, ...rest].join("\n").trim())));
    }
  }
  return made;
}

function outdent(line, count) {
  return line.slice(Math.min(count, line.search(/[^ ]|$/)));
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map(cell => element(tag, {}, spans(cell.trim()))));
}

function spans(text, depth = 0) {
  if (depth > MOST_NESTING) return [text];
  const made = [];
  let end = 0;
  for (const found of text.matchAll(SPAN)) {
    made.push(text.slice(end, found.index), span(found[0], found.groups, depth));
    end = found.index + found[0].length;
  }
  return [...made, text.slice(end)];
}

function span(source, {escaped, code, label, target, address, mark, inner}, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (mark) {
    const tags = mark === "~~" ? ["del"] : [["em"], ["strong"], ["em", "strong"]][mark.length - 1];
    return tags.reduce((inside, tag) => [element(tag, {}, inside)], spans(inner, depth + 1))[0];
  }
  const href = target ?? address;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return source;
  return element("a", {href, title: href, target: "_blank", rel: "noopener noreferrer"}, [label || href]);
}
