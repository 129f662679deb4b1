// Elements and wording. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function element(tag, { style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children);
  return made;
}

const note = (text) => element("span", { className: "note" }, text);
const key = (tint, text = tint) => element("span", { className: `key ${tint}` }, text);
const link = (text, onclick) => element("button", { className: "name", onclick }, text);
const definition = (term, value) => [element("dt", {}, term), element("dd", {}, value)];

/** `parts` gives the amount of each tint, and `full` the amount that would fill the width. */
function bar(parts, full) {
  const part = ([className, amount]) => element("span", { className, style: { width: cssShare(amount / full) } });
  return element("div", { className: "bar" }, ...Object.entries(parts).map(part));
}

const cssShare = (share) => `${100 * share}%`;

function numberFormat(digits) {
  const roundingMode = "halfEven"; // As Python does, so that the page and the terminal agree.
  return new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode })
    .format;
}

const [whole, tenths, thousandths] = [0, 1, 3].map(numberFormat);

function formatBytes(count) {
  const power = clamp(Math.floor(Math.log2(count) / 10), 0, 4);
  return power ? `${tenths(count / 1024 ** power)} ${"KMGT"[power - 1]}iB` : `${count} B`;
}

/** A test of whether a text holds every word in a search box. */
function matcher(input) {
  const words = input.value.toLowerCase().split(/\s+/);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}
