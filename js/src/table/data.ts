import type { DtypeButton } from "../dtypes";
import type { Format } from "../format";

/** How a number maps to the length of its bar: a longer bar is more error, or more to gain. */
export type Bar = "linear" | "sqnr" | "cosine" | "gain";

export interface Column {
  key: string;
  /** The heading; the key if absent. */
  label?: string;
  /** What the column means, shown on the heading and in the column menu. */
  help?: string;
  /** `name` is text that keeps its end when cut short; `dtype` is a row of buttons. Default: `number`. */
  kind?: "name" | "text" | "number" | "dtype";
  /** For `dtype`: the sets of buttons. The number column `button_set` says which one a row has. */
  buttons?: DtypeButton[][];
  format?: Format;
  bar?: Bar;
  /** The bar's colour. */
  tone?: "clip" | "round" | "new";
  /** In pixels. */
  width?: number;
  /** Left out until chosen in the column menu. */
  hidden?: boolean;
  /** The direction of the first click on the heading. */
  descending?: boolean;
}

export interface Sort {
  key: string;
  descending: boolean;
}

/** What is known about a number; the codes are shared with `qwidget/widgets/controls/table.py`. */
export const STATES = ["measured", "estimate", "stale", "failed", "empty", "undefined"] as const;

export interface Numbers {
  values: Float64Array;
  states?: Uint8Array;
}

/** A row's op and site kind. */
export type RowKey = [op: string, stub: string];

export const idOf = (key: RowKey): string => JSON.stringify(key);

/** The rows, column by column. */
export class Data {
  readonly ids: string[];
  private readonly rowById: Map<string, number>;

  constructor(
    readonly keys: RowKey[] = [],
    readonly texts: Record<string, string[]> = {},
    public numbers: Record<string, Numbers> = {},
  ) {
    // A report may list a site once for each output, so a key can repeat.
    this.rowById = new Map();
    this.ids = keys.map((key, row) => {
      const id = this.rowById.has(idOf(key)) ? idOf(key) + row : idOf(key);
      this.rowById.set(id, row);
      return id;
    });
  }

  rowOf(id: string): number | undefined {
    return this.rowById.get(id);
  }

  text(column: string, row: number): string {
    return this.texts[column]?.[row] ?? "";
  }

  value(column: string, row: number): number {
    return this.numbers[column]?.values[row] ?? NaN;
  }

  state(column: string, row: number): (typeof STATES)[number] {
    return STATES[this.numbers[column]?.states?.[row] ?? 0] ?? "measured";
  }
}

export type JsonRow = Record<string, unknown>;

/** JSON has no infinity or NaN: null is an empty cell, and "inf" or "-Infinity" may come as text. */
export function numberFrom(value: unknown): number {
  if (typeof value === "number") return value;
  if (typeof value !== "string" || value === "") return NaN;
  return Number(value.replace(/^(-?)inf(inity)?$/i, "$1Infinity"));
}

export function dataFromRows(columns: Column[], rows: JsonRow[]): Data {
  const text = (row: JsonRow, key: string) => String(row[key] ?? "");
  const data = new Data(rows.map((row) => [text(row, "op_name"), text(row, "fake_stub_type")]));
  const states = Uint8Array.from(rows, (row) => (row["exact"] === false ? STATES.indexOf("estimate") : 0));
  for (const { key, kind = "number", bar } of columns) {
    if (kind === "number") {
      const values = Float64Array.from(rows, (row) => numberFrom(row[key]));
      data.numbers[key] = { values, states: bar && states };
    } else {
      data.texts[key] = rows.map((row) => text(row, key));
    }
  }
  return data;
}

/** The size of the error that a value stands for, on a scale where 0 is none. */
export function errorSize(value: number, bar: Bar): number {
  if (bar === "gain") return Math.max(0, value);
  if (bar === "sqnr") return 10 ** (-value / 20);
  return bar === "cosine" ? Math.sqrt(Math.max(0, 1 - value)) : Math.abs(value);
}

/** The largest finite error in the columns, which all their bars are drawn against. */
export function longestBar(data: Data, columns: Column[]): number {
  let longest = 0;
  for (const { key, bar } of columns) {
    if (!bar) continue;
    for (const value of data.numbers[key]?.values ?? []) {
      const size = errorSize(value, bar);
      if (size > longest && Number.isFinite(size)) longest = size;
    }
  }
  return longest;
}
