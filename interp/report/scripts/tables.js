// Tables that sort, export, and select what they name.
const namesInRow = (row) => [...row.cells].flatMap((cell) => cell.matches(".number, :has(code, .written)") ? [] : namesIn(cell.textContent));

function drawTable(figure, view) {
  const [body, box] = [figure.querySelector("tbody"), figure.querySelector(".scroll")];
  const headers = [...figure.querySelectorAll("th")];
  const [heading, ...records] = view.csv.match(/(?:"[^"]*"|[^"\n])*\n/g);
  [...body.rows].forEach((row, place) => Object.assign(row, { record: records[place], names: namesInRow(row) }));
  headers.forEach((header, column) => header.replaceChildren(button(header.textContent, () => {
    const numeric = header.classList.contains("number");
    const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    const value = (row) => Number(row.cells[column].dataset.value ?? -Number.MAX_VALUE);
    const compare = (a, b) => numeric ? value(a) - value(b) : byName(a.cells[column].textContent, b.cells[column].textContent);
    body.append(...[...body.rows].sort((a, b) => descending ? compare(b, a) : compare(a, b)));
  })));
  figure.querySelector(".tools").append(button("CSV", () => {
    const lines = ["\ufeff", heading, ...[...body.rows].map((row) => row.record)]; // without that mark, Excel does not read UTF-8
    download(`${fileName(figure)}.csv`, URL.createObjectURL(new Blob(lines, { type: "text/csv" })));
  }));
  const positions = headers.findIndex((header) => header.textContent === "position");
  for (const cell of body.querySelectorAll("td:not(.number, :has(code, .written))")) {
    const text = cell.textContent;
    if (!namesIn(text).length) continue;
    const position = cell.parentNode.cells[positions]?.dataset.value?.replace(/\.0$/, "");
    const link = (part) => namesIn(part).length ? button(part, () => select(namesIn(part)[0], cell, position)) : part;
    cell.replaceChildren(...(selectable.has(text) ? [text] : text.split(/(->)/)).map(link));
  }
  followSelection((name, source) => {
    for (const row of body.rows) row.classList.toggle("selected", row.names.includes(name));
    const first = body.querySelector(".selected");
    if (first && !box.contains(source)) box.scrollTop = first.offsetTop - 90;
  });
}
