// For paper, the page takes a sheet's width and light colours, and draws everything. The browser waits for no timer.
function setPrinting(isOn) {
  document.documentElement.classList.toggle("printing", isOn);
  for (const details of document.querySelectorAll("details")) {
    if (isOn) details.wasOpen = details.open;
    details.open = isOn || details.wasOpen;
  }
  for (const check of widthChecks) check();
  themePlots();
  if (isOn) figures.forEach(drawNow);
  for (const table of document.querySelectorAll("main table")) {
    table.style.zoom = "";
    if (isOn) table.style.zoom = Math.min(1, table.parentNode.clientWidth / table.offsetWidth);
  }
}

addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
