// All that the page knows of the selected head: its effects, the examples it matters most and least for, and its attention.
function effectsOf(head) {
  return profiles.flatMap(({ title, measure, rows }) => rows.filter((row) => headOf(row.component) === head).flatMap((row) => [
    element("h3", {}, [title, row.component !== head && `of ${row.component}`, row.position !== null && `at position ${row.position}`].filter(Boolean).join(" ")),
    element("p", {}, `${measure}: ${row.effect}`),
    ...exampleList("most", row.examples),
    ...exampleList("least", row.least),
  ]));
}

function exampleList(end, examples) {
  const items = examples.map(([text, value]) => element("li", {}, element("b", {}, value), ` on example ${text}`));
  if (!items.length) return [];
  return [element("p", { className: "caption" }, `It matters ${end} for:`), element("ol", { ariaLabel: `Examples that it matters ${end} for` }, ...items)];
}

// A neuron's rows of the tables that describe neurons, which are those whose first column is "neuron".
function descriptionOf(neuron) {
  const described = [...document.querySelectorAll("main figure.table")].flatMap((figure) => {
    const [first, ...columns] = [...figure.querySelectorAll("th")].map((header) => header.textContent);
    const rows = ["neuron", "feature"].includes(first) ? [...figure.querySelector("tbody").rows].filter((row) => row.cells[0].textContent === neuron) : [];
    if (!rows.length) return [];
    const content = (cell) => [...cell.cloneNode(true).childNodes];
    const line = (row) => {
      const [value, token, text] = [...row.cells].slice(1).map(content);
      return element("li", {}, element("b", {}, ...value), " at ", ...token, " in ", ...text);
    };
    const lists = () => columns.map((name, column) => element("p", {}, element("b", {}, `${name} `), ...content(rows[0].cells[column + 1])));
    const body = columns[0] === "activation" ? [element("ol", {}, ...rows.map(line))] : lists();
    return [element("div", {}, element("h3", {}, figure.querySelector("h3").textContent), ...body)];
  });
  return [...new Map(described.map((part) => [part.textContent, part])).values()]; // results on one page may agree
}

function startInspector() {
  const inspector = document.getElementById("inspector");
  const sources = [
    ...profiles,
    ...[...document.querySelectorAll("figure.attention")].map((figure) => ({
      title: figure.closest("section").querySelector("h2")?.textContent ?? figure.querySelector("h3").textContent,
      panels: views[figure.dataset.view].panels,
    })),
  ];
  const named = [
    ...sources.flatMap(({ panels }) => panels.flatMap((panel) => panel.heads)),
    ...profiles.flatMap(({ rows }) => rows.map((row) => headOf(row.component))),
  ];
  const heads = [...new Set(named)].sort(new Intl.Collator("en", { numeric: true }).compare);
  const menus = [document.querySelector("#picker select"), inspector.querySelector("select")];
  for (const menu of menus) {
    menu.append(new Option("none", ""), ...heads.map((head) => new Option(head, head)));
    menu.onchange = () => select(menu.value || null);
  }
  document.getElementById("picker").hidden = !heads.length;
  if (heads.some(isNeuron)) {
    const label = document.querySelector("#picker label").firstChild;
    label.textContent = label.textContent.replace("head", heads.every(isNeuron) ? "neuron" : "head or neuron");
  }
  inspector.querySelector("button").onclick = () => select(null);
  addEventListener("keydown", (event) => event.key === "Escape" && select(null));

  const [canvas, readout] = [element("div", {}), element("p", { className: "caption readout" })];
  const example = element("select", { ariaLabel: "Example" });
  const figure = element("figure", {}, element("h3", {}, "Attention"));
  figure.append(element("div", { className: "tools" }, example, ...exportButtons(figure, canvas)), canvas, readout);

  async function showAttention(head) {
    const panel = example.selectedOptions[0].panel;
    clear(canvas);
    readout.textContent = "\u00a0";
    await drawHead(canvas, panel, panel.heads.indexOf(head), readout);
    inspector.dataset.shown = head;
  }

  followSelection((head) => {
    const [known, before] = [heads.includes(head), example.value];
    for (const menu of menus) menu.value = known ? head : "";
    if (inspector.hidden === known) {
      inspector.hidden = !known;
      document.body.classList.toggle("inspecting", known);
      dispatchEvent(new Event("resize")); // plotly then fits its figures to the new width
    }
    if (!known) return;
    example.replaceChildren(...sources.map(({ title, panels }) => element("optgroup", { label: title },
      ...panels.filter((panel) => panel.heads.includes(head)).map((panel) => Object.assign(new Option(panel.example, `${title} ${panel.example}`), { panel })),
    )).filter((group) => group.children.length));
    example.selectedIndex = Math.max(0, [...example.options].findIndex((option) => option.value === before));
    example.onchange = () => showAttention(head);
    const missing = element("p", { className: "caption" }, "This page does not hold this head's attention.");
    const own = isNeuron(head) ? descriptionOf(head) : [example.length ? figure : missing];
    inspector.querySelector(".account").replaceChildren(...own, ...effectsOf(head));
    inspector.querySelector("label").firstChild.textContent = isNeuron(head) ? "Neuron " : "Head ";
    if (example.length) showAttention(head);
  });
}
