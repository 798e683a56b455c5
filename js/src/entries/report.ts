/**
 * The table and the graph with no kernel and no network, for the HTML report. Inline `report.js` in a script element, then:
 *
 *     const table = qwidgetReport.mountTable(document.getElementById("sensitivity"), {
 *       label: "Sensitivity",
 *       columns: [
 *         { key: "op_name", label: "op", kind: "name" },
 *         { key: "fake_stub_type", label: "site", kind: "text" },
 *         { key: "current_SQNR", help: "This site alone.", format: "db", bar: "sqnr" },
 *         { key: "flops", format: "count", descending: true, hidden: true },
 *       ],
 *       rows: [{ op_name: "conv1", fake_stub_type: "weight", current_SQNR: 31.2, flops: 1000 }],
 *       sort: { key: "current_SQNR", descending: false },
 *     });
 *     table.setRows(rows.filter((row) => row.op_name.startsWith("conv")));
 *
 * `Column` in `table/data.ts` lists a column's fields. In a row, null is an empty cell, "inf" and "-inf" are
 * infinities, `op_name` and `fake_stub_type` become `data-op` and `data-stub`, and `exact: false` marks the
 * columns that have bars as estimates. The script brings its styles, which follow the browser's light or dark
 * scheme; `--qw-table-height` on the element caps the height.
 */
import { element } from "../dom";
import { type GraphData, reportGraph } from "../graph/report";
import { type Column, type JsonRow, type RowKey, type Sort, dataFromRows } from "../table/data";
import { Table } from "../table/table";

declare const REPORT_STYLES: string;

interface Options {
  columns: Column[];
  rows: JsonRow[];
  label?: string;
  sort?: Sort;
  select?(keys: RowKey[]): void;
}

const styles = element("style", "", {}, REPORT_STYLES);

export function mountTable(parent: HTMLElement, { columns, rows, label = "Table", sort, select }: Options) {
  document.head.append(styles);
  const table = new Table(label, { select });
  table.root.classList.add("qw-report-table");
  parent.append(table.root);
  table.setColumns(columns);
  table.setSort(sort ?? null);
  const setRows = (rows: JsonRow[]) => {
    table.setData(dataFromRows(columns, rows));
    table.setSort(table.state.sort);
  };
  setRows(rows);
  return { setRows, setSelected: (keys: RowKey[]) => table.setSelected(keys) };
}

export function mountGraph(parent: HTMLElement, data: GraphData, select: (keys: RowKey[]) => void) {
  document.head.append(styles);
  const { root, ...view } = reportGraph(data, select);
  parent.append(element("div", "qw-report-graph", {}, root));
  return view;
}
