// Tables that sort, export, and select the heads that they name.
function drawTable(figure, view) {
  const body = figure.querySelector("tbody");
  const headers = [...figure.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  headers.forEach((header, column) => header.replaceChildren(button(header.textContent, () => {
    const numeric = header.classList.contains("number");
    const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    const value = (row) => Number(row.cells[column].dataset.value ?? -Number.MAX_VALUE);
    const compare = (a, b) => numeric ? value(a) - value(b) : collator.compare(a.cells[column].textContent, b.cells[column].textContent);
    body.append(...[...body.rows].sort((a, b) => descending ? compare(b, a) : compare(a, b)));
  })));
  figure.querySelector(".tools").append(button("CSV", () => {
    download(`${fileName(figure)}.csv`, URL.createObjectURL(new Blob([view.csv], { type: "text/csv" })));
  }));
  for (const cell of body.querySelectorAll("td:not(.number)")) {
    const [name, head] = [cell.textContent, headOf(cell.textContent)];
    if (!head) continue;
    cell.dataset.head = head;
    cell.replaceChildren(button(name, () => select(head)));
  }
  followSelection((head) => {
    for (const row of body.rows) row.classList.toggle("selected", [...row.cells].some((cell) => cell.dataset.head === head));
  });
}
