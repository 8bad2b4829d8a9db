// Files of what the screen shows, always dark on white.
const fileName = (figure) => figure.querySelector("h3").textContent.replace(/[^\p{L}\p{N}]+/gu, "-").toLowerCase();

function download(name, href) {
  element("a", { download: name, href }).click();
}

async function fileOf(drawn, format) {
  const copy = drawn.cloneNode(true);
  copy.setAttribute("color", "#000");
  copy.prepend(shape("rect", { width: "100%", height: "100%", fill: "#fff" }));
  const href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(copy))}`;
  if (format === "svg") return href;
  const image = element("img", { src: href });
  await image.decode();
  const scale = Math.min(3, 8000 / Math.max(image.width, image.height));
  const sheet = element("canvas", { width: scale * image.width, height: scale * image.height });
  sheet.getContext("2d").drawImage(image, 0, 0, sheet.width, sheet.height);
  return sheet.toDataURL();
}

// `file(format)` gives the address of the picture as it is now.
function exportButtons(figure, file) {
  return ["svg", "png"].map((format) => button(format.toUpperCase(), async () => download(`${fileName(figure)}.${format}`, await file(format))));
}
