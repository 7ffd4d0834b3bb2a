// Small pieces of the page. Text goes in through append, never as HTML.
const RED = "214, 96, 77";
const BLUE = "67, 147, 195";

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function amount(value) {
  if (!Number.isFinite(value)) return "n/a";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : value.toPrecision(3);
}

const signed = (value) => (value > 0 ? "+" : "") + amount(value);
const fixed = (value) => (Number.isFinite(value) ? value.toFixed(2).replace("-0.00", "0.00") : "n/a");
const sum = (values) => values.reduce((total, value) => total + value, 0);

function percent(share) {
  if (!Number.isFinite(share)) return "n/a";
  return `${Math.abs(share) >= 0.1 ? (100 * share).toFixed(0) : Number((100 * share).toPrecision(2))}%`;
}

const tint = (share) => `background: rgba(${share > 0 ? RED : BLUE}, ${Math.min(1, Math.abs(share))})`;
const spelt = (token) => data.words[token].replaceAll("\n", "↵");
const tokenText = (token) => make("data", { value: token }, spelt(token)); // a search finds it by its value
const word = (token) => make("code", {}, tokenText(token));
const note = (...text) => make("p", { className: "quiet" }, ...text);
const columns = (...parts) => make("div", { className: "ends" }, ...parts.map((part) => make("div", {}, ...part)));

// Tokens, each followed by its value if `format` is given.
function chips(tokens, values, format) {
  const chip = (token, place) => make("span", {}, word(token), format ? ` ${format(values[place])}` : "");
  return make("p", { className: "chips" }, ...tokens.map(chip).filter((_, place) => tokens[place]));
}

const nameOf = (side, id) => data.sides[side].names?.[id] ?? String(id);

const withoutShares = (label) => label.replace(/” \d+%,?/g, "”");

function link(side, id, isBrief = false) {
  const label = data.sides[side].labels[id];
  return make("a", { href: `#${side}-${id}`, title: label }, make("b", {}, nameOf(side, id)), ` ${isBrief ? withoutShares(label) : label}`);
}

// `styleAt` gives the style of the mark on a place, or null for none.
function context(label, tokens, styleAt) {
  const marked = (token, place) => (styleAt(place) === null ? tokenText(token) : make("mark", { style: styleAt(place) }, tokenText(token)));
  return make("p", { className: "context" }, make("b", {}, label), ...tokens.map(marked));
}

// The first column is text, and the others are amounts.
function table(headings, rows) {
  const cell = (tag) => (content, place) => make(tag, { className: place ? "amount" : "wrap" }, ...[content].flat());
  const head = make("thead", {}, make("tr", {}, ...headings.map(cell("th"))));
  return make("table", {}, head, make("tbody", {}, ...rows.map((row) => make("tr", {}, ...row.map(cell("td"))))));
}

// `ticks` are pairs of a place along the bars and its label.
function barChart({ values, ticks, xTitle, yTitle, titleOf }) {
  const [width, height, left, top, right, bottom] = [320, 150, 58, 8, 300, 116];
  const high = Math.max(0, ...values);
  const low = Math.min(0, ...values);
  const x = (place) => left + ((right - left) * place) / values.length;
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low || 1);
  const text = (label, attributes) => shape("text", { "text-anchor": "middle", ...attributes }, label);
  const line = (x1, y1, x2, y2) => shape("line", { x1, y1, x2, y2, stroke: "#586174" });
  const bar = (value, place) => {
    const box = { x: x(place + 0.08), width: x(0.84) - x(0), y: y(Math.max(value, 0)), height: Math.abs(y(value) - y(0)) };
    return shape("rect", { ...box, fill: `rgb(${value > 0 ? RED : BLUE})` }, shape("title", {}, titleOf(value, place)));
  };
  const levels = [0, ...[high, low].filter((value) => Math.abs(y(value) - y(0)) > 12)]; // nearer ones would overprint the zero
  return shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} by ${xTitle.toLowerCase()}` },
    ...values.map(bar),
    line(left, top, left, bottom),
    line(left, y(0), right, y(0)),
    ...levels.map((value) => text(amount(value), { x: left - 4, y: y(value) + 4, "text-anchor": "end" })),
    ...ticks.map(([place, label]) => text(label, { x: x(place), y: bottom + 13 })),
    text(xTitle, { x: (left + right) / 2, y: height - 4 }),
    text(yTitle, { transform: `translate(10, ${(top + bottom) / 2}) rotate(-90)` }),
  );
}
