// The page's data and small helpers. Users' text reaches the page only as textContent or escaped.
const { views, profiles, patterns } = JSON.parse(document.getElementById("data").textContent);
const MARK = "#e69f00";
const byName = new Intl.Collator("en", { numeric: true }).compare;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(child);
  return made;
}

// Colours are attributes, not styles, so that an exported file looks the same.
const picture = (width, height, ...children) =>
  shape("svg", { viewBox: `0 0 ${width} ${height}`, width, height, "font-family": "sans-serif", "font-size": 11, fill: "currentColor" }, ...children);

const button = (text, onclick) => element("button", { type: "button", onclick }, text);
const bytesOf = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const brief = (value, digits = 4) => String(Number(value.toPrecision(digits)));
const isPrinting = () => document.documentElement.classList.contains("printing");
const widthChecks = [];

function onWidthChange(node, redraw) {
  let width = node.clientWidth;
  const check = () => node.clientWidth && node.clientWidth !== width && redraw(width = node.clientWidth);
  widthChecks.push(check);
  new ResizeObserver(() => requestAnimationFrame(check)).observe(node);
}

// A library takes a while to start, so it follows this script as text, and is run when it is first needed.
const parsed = new Promise((resume) => addEventListener("DOMContentLoaded", resume));

function runLibrary(name) {
  const source = document.getElementById(`${name}-source`);
  source?.replaceWith(element("script", {}, source.textContent));
}
