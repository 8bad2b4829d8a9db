// The page's one selection: a head, neuron, feature, layer or named edit.
const HEAD = /^(?:(?:enc|dec|cross)\.)?L\d+H\d+(?=$|\.[a-z]+$)/;
const selectable = new Set();

// What a label such as "L9H6.q", "L3.mlp at 2" or "L8H6->L9H9.q" names.
function namesIn(label) {
  const name = (text) => HEAD.exec(text)?.[0] ?? text;
  const whole = name(String(label ?? ""));
  if (selectable.has(whole)) return [whole];
  return whole.replace(/ (?:at .*|\(estimate\))$/, "").split("->").map(name).filter((part) => selectable.has(part));
}

const positionIn = (label) => / at (\d+)/.exec(label)?.[1];

function findSelectable(panels) {
  const named = [...panels.flatMap((panel) => panel.heads), ...profiles.flatMap(({ rows }) => rows.map((row) => row.component))];
  named.push(...views.flatMap((view) => view.limits && view.names || []));
  for (const node of views.flatMap((view) => view.nodes ?? [])) if (node.kind === "neuron") named.push(node.component);
  for (const table of document.querySelectorAll("figure table")) {
    const columns = [...table.tHead.rows[0].cells].filter((cell) => /^(component|place|neuron|feature|strongest)$/.test(cell.textContent));
    for (const { cellIndex } of columns) named.push(...[...table.tBodies[0].rows].map((row) => row.cells[cellIndex].textContent));
  }
  for (const name of named) if (name && !name.includes("->")) selectable.add(HEAD.exec(name)?.[0] ?? name);
}

// In a report the selection is also the URL's fragment, so that a link points at a head and Back undoes a click.
const hasAddress = window === window.top;

// As it was typed, whatever its letter case. An address writes a space for the + of a group's name.
function inAddress() {
  const typed = new URLSearchParams(location.hash.slice(1)).get("head") ?? "";
  const plain = (name) => name.toLowerCase().replaceAll("+", " ");
  return namesIn(typed)[0] ?? [...selectable].find((name) => plain(name) === plain(typed)) ?? null;
}

const followers = [];
let selected = null, selectedAt; // the position, if what was clicked has one

// Views above `source`, which was clicked, may change their height. The page then scrolls to keep it where it is.
function select(name, source, position) {
  if (name === selected && position === selectedAt) return;
  const before = source?.getBoundingClientRect();
  [selected, selectedAt] = [name, position];
  if (before) document.getElementById("inspector").classList.toggle("above", lastPointer > innerHeight / 2);
  for (const follow of followers) follow(name, source);
  if (before && source.closest("main")) scrollBy(0, source.getBoundingClientRect().top - before.top);
  if (hasAddress && inAddress() !== name) location.hash = `head=${encodeURIComponent(name ?? "")}`;
}

function followSelection(show) {
  followers.push(show);
  return show(selected);
}

let lastPointer = 0;
addEventListener("pointerdown", (event) => lastPointer = event.clientY, true);
addEventListener("keydown", (event) => {
  lastPointer = event.target.getBoundingClientRect?.().top ?? 0;
  if (event.key === "Escape") select(null);
}, true);
addEventListener("hashchange", () => inAddress() === selected || select(inAddress()));
