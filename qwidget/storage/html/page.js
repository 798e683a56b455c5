// Mounts the report's tables, and narrows them as `simulation/selection.py` does.
(() => {
  const data = JSON.parse(document.getElementById("qwidget-data").textContent);
  const types = new Map(data.types);
  const form = document.querySelector(".filters");

  const tables = Object.entries(data.tables).map(([id, { cells, ...options }]) => {
    const names = Object.keys(cells);
    const rows = cells.op_name.map((_, row) => Object.fromEntries(names.map((name) => [name, cells[name][row]])));
    return { rows, view: qwidgetReport.mountTable(document.getElementById(id), { ...options, rows }) };
  });

  function narrow() {
    const { prefix, type, output } = Object.fromEntries(new FormData(form));
    const prefixes = [prefix, ...prefix.split(",").map((each) => each.trim())].filter(Boolean);
    const passes = (row) =>
      (!prefix.trim() || prefixes.some((each) => row.op_name.startsWith(each))) &&
      (!type || types.get(row.op_name).includes(type)) &&
      (!output || !("output" in row) || row.output === data.outputs[output]);
    for (const { rows, view } of tables) view.setRows(rows.filter(passes));
  }

  form.addEventListener("input", narrow);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", narrow); // a browser may fill the form again after a reload
})();
