// Sort a table by the clicked column. Cells with no number go last in either direction.
window.narrowlabSort = (button) => {
  const header = button.closest("th");
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    if (!header.classList.contains("number")) {
      return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    }
    const [x, y] = [a.dataset.value, b.dataset.value];
    return (x === "") - (y === "") || sign * (x - y);
  };
  body.append(...[...body.rows].sort(compare));
};
