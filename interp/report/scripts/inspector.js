// All that the page knows of the selection: its attention, its effects, its examples, and its rows of every table.
const ROWS_QUOTED = 12;

function effectsOf(name) {
  return profiles.flatMap(({ title, measure, rows }) => rows.filter((row) => namesIn(row.component).includes(name)).flatMap((row) => [
    element("h3", {}, [title, row.component !== name && `of ${row.component}`, row.position !== null && `at position ${row.position}`].filter(Boolean).join(" ")),
    element("p", {}, `${measure}: ${row.effect}`),
    ...exampleList("largest", row.examples),
    ...exampleList("smallest", row.least),
  ]));
}

function exampleList(end, examples) {
  const items = examples.map(([text, value]) => element("li", {}, element("b", {}, value), ` on example ${text}`));
  if (!items.length) return [];
  return [element("p", { className: "caption" }, `It is ${end} on:`), element("ol", { ariaLabel: `Examples on which it is ${end}` }, ...items)];
}

// A node's edges, as its inputs and its outputs, with the few columns that tell them apart.
function edgesOf(name, columns, rows) {
  const wanted = columns.includes("removed") ? ["removed", "needed", "stable"] : ["effect", "estimate", "measured", "stable"];
  const shown = wanted.filter((column) => columns.includes(column) && rows.some((row) => row.cells[columns.indexOf(column)].textContent));
  const words = { True: "yes", False: "no" }, titles = { effect: "estimate", removed: "lost without" };
  const line = (tag, texts) => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));
  return [["inputs", 1], ["outputs", 0]].flatMap(([title, end]) => {
    const own = rows.filter((row) => namesIn(row.cells[0].textContent.split("->")[end]).includes(name));
    const cells = (row) => [row.cells[0].textContent, ...shown.map((column) => row.cells[columns.indexOf(column)].textContent).map((text) => words[text] ?? text)];
    const more = own.length > ROWS_QUOTED ? [element("p", { className: "caption" }, `The table has ${own.length - ROWS_QUOTED} more.`)] : [];
    const head = element("thead", {}, line("th", [title, ...shown.map((column) => titles[column] ?? column)]));
    return own.length ? [element("table", { className: "edges" }, head, element("tbody", {}, ...own.slice(0, ROWS_QUOTED).map((row) => line("td", cells(row))))), ...more] : [];
  });
}

function rowsNaming(name) {
  const quoted = [...document.querySelectorAll("main figure.table")].flatMap((figure) => {
    const columns = [...figure.querySelectorAll("th")].map((header) => header.textContent);
    const rows = [...figure.querySelector("tbody").rows].filter((row) => (row.names ??= namesInRow(row)).includes(name));
    const content = (cell) => cell.querySelector("code") ? [...cell.cloneNode(true).childNodes] : [element("b", {}, cell.textContent)];
    const line = (row) => element("li", {}, ...[...row.cells].filter((cell) => cell.textContent && cell.textContent !== name).map((cell) => (
      element("span", {}, `${columns[cell.cellIndex]} `, ...content(cell), " "))));
    const title = [figure.closest("section").querySelector(":scope > h2"), figure.querySelector("h3")].filter(Boolean).map((part) => part.textContent).join(": ");
    const more = rows.length > ROWS_QUOTED ? [element("p", { className: "caption" }, `The table has ${rows.length - ROWS_QUOTED} more.`)] : [];
    const ofEdges = columns[0] === "component" && rows.every((row) => /^\S+->\S+$/.test(row.cells[0].textContent));
    const parts = ofEdges ? edgesOf(name, columns, rows) : [element("ol", {}, ...rows.slice(0, ROWS_QUOTED).map(line)), ...more];
    return rows.length ? [element("div", { className: "quoted" }, element("h3", {}, title), ...parts)] : [];
  });
  return [...new Map(quoted.map((part) => [part.querySelector("ol, table").textContent, part])).values()]; // results on one page may agree
}

function startInspector(panels) {
  const inspector = document.getElementById("inspector"), account = inspector.querySelector(".account"), hint = account.firstChild;
  const menus = [document.querySelector("#picker select"), inspector.querySelector("select")];
  for (const menu of menus) {
    menu.append(new Option("none", ""), ...[...selectable].sort(byName).map((name) => new Option(name, name)));
    menu.onchange = () => select(menu.value || null, menu);
  }
  document.body.classList.toggle("selectable", selectable.size > 0);
  inspector.querySelector("button").onclick = () => select(null);

  const [figure, showAttention] = selectedAttention();

  followSelection((name) => {
    for (const menu of menus) menu.value = name ?? "";
    document.body.classList.toggle("inspecting", name !== null);
    inspector.dataset.shown = name ?? "";
    if (name === null) return account.replaceChildren(hint);
    const own = panels.filter((panel) => panel.heads.includes(name));
    const texts = selectedTexts(account.clientWidth - 16);
    const missing = HEAD.test(name) && !texts.length ? [element("p", { className: "caption" }, "This page does not hold this head's attention.")] : [];
    account.replaceChildren(...own.length ? [figure] : missing, ...texts, ...effectsOf(name), ...rowsNaming(name));
    if (own.length) showAttention(own, name);
  });
}
