// The page's data, its one selection, and small helpers. Users' text reaches the page only as textContent or escaped.
const { views, profiles } = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const button = (text, onclick) => element("button", { type: "button", onclick }, text);
const fileName = (figure) => figure.querySelector("h3").textContent.replace(/\W+/g, "-").toLowerCase();

function download(name, href) {
  element("a", { download: name, href }).click();
}

const isNeuron = (name) => /[NF]\d+$/.test(name);
const profiled = new Set(profiles.flatMap(({ rows }) => rows.map((row) => row.component)));

// The head that a name such as "L9H6", "L9H6.q" or "L9H6 at 3" belongs to. A neuron that was measured counts as one.
function headOf(name) {
  const found = /^(?:(?:(?:enc|dec|cross)\.)?L\d+[HN]|F)\d+(?=$|\.[a-z]+(?:$| at )| at )/.exec(name)?.[0] ?? null;
  return isNeuron(found) && !profiled.has(found) ? null : found;
}

// The selection lives in the URL's fragment, so that a link points at a head and Back undoes a click.
const selectedHead = () => headOf(new URLSearchParams(location.hash.slice(1)).get("head"));

function select(head) {
  if (head !== selectedHead()) location.hash = `head=${head ?? ""}`;
}

function followSelection(show) {
  addEventListener("hashchange", () => show(selectedHead()));
  return show(selectedHead());
}
