// Markdown as elements. marked only finds the tokens; HTML in the text is shown as the text that it is.

import { h } from "./dom.js";
import { getDefaults, Lexer } from "./vendor/marked.js";
import { copyButton } from "./widgets.js";

const MAX_INLINE_CHARS = 10_000;
const MAX_PIECES = 50_000;
const ADDRESS_CHARS_A_PIECE = 100;
const OPEN_BLOCKS = 2; // What is still to come can join the last block to the one before it, as in a loose list.
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const EMBEDDED_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", ndash: "–", mdash: "—" };

/** A few kilobytes can stand for millions of table cells, or for gigabytes of one link's address. */
class BoundedLexer extends Lexer {
  #pieces = 0;

  #spend(pieces) {
    if ((this.#pieces += pieces) > MAX_PIECES) throw new RangeError("Too much to draw.");
  }

  blockTokens(text, tokens = [], ...rest) {
    const known = tokens.length;
    super.blockTokens(text, tokens, ...rest);
    this.#spend(1 + tokens.length - known);
    return tokens;
  }

  inline(text, tokens) {
    this.#spend(1);
    return super.inline(text, tokens);
  }

  /** Finding emphasis takes quadratic time at worst, so an enormous paragraph stays plain. */
  inlineTokens(text, tokens = []) {
    if (text.replace(/;base64,[a-z\d+/=]+/gi, "").length <= MAX_INLINE_CHARS) super.inlineTokens(text, tokens);
    else tokens.push({ type: "plain", raw: text });
    for (const { href = "" } of tokens) this.#spend(1 + href.length / ADDRESS_CHARS_A_PIECE);
    return tokens;
  }
}

/** Text that may grow. Blocks that are complete are neither parsed nor drawn again. */
export class Markdown {
  element = h(".markdown", { dir: "auto" });
  text = "";
  #settledChars = 0;
  #openNodes = [];

  constructor(text = "") {
    this.show(text);
  }

  show(written) {
    const text = written.replace(/\r\n?/g, "\n"); // As the lexer does, so that its lengths are ours.
    if (text === this.text) return;
    if (!text.startsWith(this.text)) this.#settledChars = 0;
    this.text = text;
    try {
      this.#draw();
    } catch (error) {
      if (!(error instanceof RangeError || error.name === "InternalError")) throw error;
      this.#settledChars = 0; // Too much, or nested deeper than the stack allows.
      this.element.replaceChildren(h("p.plain", text));
    }
  }

  #draw() {
    const rest = this.text.slice(this.#settledChars);
    const tokens = new BoundedLexer({ ...getDefaults(), breaks: true }).lex(rest);
    // A link's definition changes blocks anywhere in the text, so nothing settles once there is one.
    const hasDefinitions = Object.keys(tokens.links).length > 0;
    if (hasDefinitions && this.#settledChars) {
      this.#settledChars = 0;
      return this.#draw();
    }
    if (this.#settledChars) this.#openNodes.forEach((node) => node.remove());
    else this.element.replaceChildren();
    this.#openNodes = [];
    const starts = tokens.flatMap((token, index) => (token.type === "space" ? [] : [index]));
    const firstOpen = hasDefinitions ? 0 : (starts.at(-OPEN_BLOCKS) ?? 0);
    const settled = tokens
      .slice(0, firstOpen)
      .map((token) => token.raw)
      .join("");
    const canSettle = rest.startsWith(settled); // The lexer rewrites the source of a few odd blocks.
    tokens.forEach((token, index) => {
      const node = block(token);
      if (node) this.element.append(node);
      if (node && !(canSettle && index < firstOpen)) this.#openNodes.push(node);
    });
    if (canSettle) this.#settledChars += settled.length;
  }
}

function block(token) {
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "heading":
      return h(`h${Math.min(token.depth + 1, 6)}`, inlines(token));
    case "paragraph":
      return h("p", inlines(token));
    case "text":
      return h("span", inline(token));
    case "checkbox":
      return inline(token);
    case "blockquote":
      return h("blockquote", token.tokens.map(block));
    case "list": {
      const items = token.items.map((item) => h("li", item.tokens.map(block)));
      return token.ordered ? h("ol", { start: token.start }, items) : h("ul", items);
    }
    case "code": {
      const header = h(
        "header",
        h("span", token.lang?.split(/\s/)[0]),
        copyButton(() => token.text),
      );
      return h(".code", header, h("pre", h("code", token.text)));
    }
    case "table":
      return table(token);
    case "hr":
      return h("hr");
    default:
      return h("p.plain", token.raw.trimEnd());
  }
}

function table({ header, rows }) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(tag, { "data-align": cell.align }, inlines(cell))),
    );
  return h(
    ".scrolls",
    h(
      "table",
      h("thead", row("th", header)),
      h(
        "tbody",
        rows.map((cells) => row("td", cells)),
      ),
    ),
  );
}

const inlines = (token) => token.tokens.map(inline);

function inline(token) {
  switch (token.type) {
    case "text":
      return token.tokens ? inlines(token) : decoded(token.raw);
    case "escape":
      return token.text;
    case "strong":
    case "em":
    case "del":
      return h(token.type, inlines(token));
    case "codespan":
      return h("code", token.text);
    case "br":
      return h("br");
    case "checkbox":
      return h("input", { type: "checkbox", disabled: true, checked: token.checked });
    case "link":
      return link(token.href, inlines(token)) ?? token.raw;
    case "image":
      // Fetching a remote image would tell its server whatever the model put in the address.
      if (EMBEDDED_IMAGE.test(token.href)) return h("img", { src: token.href, alt: token.text });
      return link(token.href, `Image: ${token.text || token.href}`) ?? token.raw;
    default:
      // Models write `<br>` in tables, which have no other way to break a line.
      return /^<br ?\/?>$/i.test(token.raw) ? h("br") : h("span.plain", token.raw);
  }
}

function link(address, content) {
  const href = address.replaceAll("&amp;", "&");
  if (!URL.canParse(href) || !LINK_PROTOCOLS.includes(new URL(href).protocol)) return null;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}

function decoded(text) {
  return text.replace(/&(?:#(\d{1,7})|#x([\da-f]{1,6})|(\w+));/gi, (written, decimal, hex, name) => {
    if (name) return Object.hasOwn(ENTITIES, name) ? ENTITIES[name] : written;
    const code = decimal ? Number(decimal) : parseInt(hex, 16);
    return code > 0 && code <= 0x10ffff ? String.fromCodePoint(code).toWellFormed() : "\ufffd";
  });
}
