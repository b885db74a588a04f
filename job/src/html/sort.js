for (const header of document.querySelectorAll(".sortable thead th")) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0];
    const key = (row) => row.children[header.cellIndex].dataset.key;
    // A row with no figure comes last in both directions.
    const order = (a, b) => (a && b ? sign * (a - b || a.localeCompare(b)) : !a - !b);
    body.append(...[...body.rows].sort((a, b) => order(key(a), key(b))));
  });
}
