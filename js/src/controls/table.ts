/** The table as a control; `qwidget/widgets/controls/table.py` is its other half. */
import { type View, bytesOf, watch } from "../model";
import { type Column, Data, type Numbers, type RowKey, type Sort } from "../table/data";
import { Table } from "../table/table";

interface State {
  label: string;
  empty_text: string;
  editable: boolean;
  grouped: boolean;
  columns: Column[];
  sort: Sort | null;
  /** UTF-8 JSON of the row keys and the text columns. */
  texts: DataView;
  numbers: Record<string, { values: DataView; states: DataView }>;
  selected: RowKey[];
  /** The number of the last flip or selection that the kernel has dealt with. */
  settled: number;
}

const SCROLL_REST_MS = 150;
let request = 0;

function decodeNumbers(columns: State["numbers"]): Record<string, Numbers> {
  return Object.fromEntries(
    Object.entries(columns).map(([key, { values, states }]) => [
      key,
      { values: new Float64Array(bytesOf(values)), states: new Uint8Array(bytesOf(states)) },
    ]),
  );
}

export function render({ model, el }: View<State>) {
  let lastSelect = 0;
  const ask = (message: object) => {
    request = Math.max(request, model.get("settled")) + 1;
    model.send({ ...message, request });
    return request;
  };
  let onScreen = "";
  let scrollTimer: ReturnType<typeof setTimeout> | undefined;
  const table = new Table(model.get("label"), {
    select(rows) {
      lastSelect = ask({ event: "select", rows });
    },
    flip: (rows, dtype) => ask({ event: "flip", rows, dtype }),
    scroll(rows) {
      if (JSON.stringify(rows) === onScreen) return;
      onScreen = JSON.stringify(rows);
      clearTimeout(scrollTimer);
      scrollTimer = setTimeout(() => model.send({ event: "scroll", rows }), SCROLL_REST_MS);
    },
  });
  el.append(table.root);

  let decoded: DataView | undefined;
  let data = new Data();
  const stops = [
    watch(model, ["editable", "empty_text", "grouped"], () => {
      table.editable = model.get("editable");
      table.emptyText = model.get("empty_text");
      table.state.setGrouped(model.get("grouped"));
      table.draw();
    }),
    watch(model, ["columns"], () => table.setColumns(model.get("columns"))),
    watch(model, ["texts", "numbers"], () => {
      if (decoded !== model.get("texts")) {
        decoded = model.get("texts");
        const { keys, texts } = JSON.parse(new TextDecoder().decode(decoded));
        const named = (part: 0 | 1) => keys.map((key: RowKey) => key[part]);
        data = new Data(keys, { op_name: named(0), stub: named(1), ...texts });
      }
      data.numbers = decodeNumbers(model.get("numbers"));
      table.setData(data);
    }),
    // A change of ranking or metric brings its own order, even under the pointer.
    watch(model, ["sort"], () => queueMicrotask(() => table.setSort(model.get("sort")))),
    watch(model, ["selected", "settled"], () => {
      // The answer to an earlier key press must not pull the selection back.
      if (model.get("settled") >= lastSelect) table.setSelected(model.get("selected"));
      table.settle(model.get("settled"));
    }),
  ];
  return () => {
    clearTimeout(scrollTimer);
    stops.forEach((stop) => stop());
    table.dispose();
  };
}
