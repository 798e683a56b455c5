// Mounts the report's graph and tables. They share one selection, and are narrowed as `recipes/selection.py` does.
(() => {
  const data = JSON.parse(document.getElementById("qwidget-data").textContent);
  const types = new Map(data.types);
  const form = document.querySelector(".filters");

  const { ops, sites } = data.graph.structure;
  const opOfSite = new Map(sites.map((site) => [site.name, ops[site.op].name]));
  // The per-layer table has a row for each op, and the others speak of sites.
  const asSites = ([name, stub]) => {
    const own = stub ? [] : sites.filter((site) => ops[site.op].name === name);
    return own.length ? own.map((site) => [site.name, site.stub]) : [[name, stub]];
  };
  function select(chosen) {
    const keys = chosen.flatMap(asSites);
    const opKeys = [...new Set(keys.map(([name]) => opOfSite.get(name) ?? name))].map((name) => [name, ""]);
    graph.setSelected(keys);
    for (const { id, view } of tables) view.setSelected(id === "layers" ? opKeys : keys);
  }

  const graph = qwidgetReport.mountGraph(document.getElementById("graph"), data.graph, select);
  const tables = Object.entries(data.tables).map(([id, { cells, ...options }]) => {
    const names = Object.keys(cells);
    const rows = cells.op_name.map((_, row) => Object.fromEntries(names.map((name) => [name, cells[name][row]])));
    return { id, rows, view: qwidgetReport.mountTable(document.getElementById(id), { ...options, rows, select }) };
  });

  function narrow() {
    const { prefix, type, output } = Object.fromEntries(new FormData(form));
    const prefixes = [prefix, ...prefix.split(",").map((each) => each.trim())].filter(Boolean);
    const isNamed = (name) =>
      (!prefix.trim() || prefixes.some((each) => name.startsWith(each))) && (!type || types.get(name).includes(type));
    const passes = (row) =>
      isNamed(row.op_name) && (!output || !("output" in row) || row.output === data.outputs[output]);
    graph.narrow(isNamed, data.outputs[output]);
    for (const { rows, view } of tables) view.setRows(rows.filter(passes));
  }

  form.addEventListener("input", narrow);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", narrow); // a browser may fill the form again after a reload
})();
