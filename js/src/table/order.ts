import type { Data, Sort } from "./data";

/** One line of the table: a row, or the heading of a module's rows. */
export interface Line {
  id: string;
  /** The rows that the line stands for, in the order shown. */
  rows: number[];
  module?: string;
}

const collator = new Intl.Collator("en", { numeric: true });

/** Row numbers in sorted order. Failures come first, empty cells last, and ties keep execution order. */
export function sortRows(data: Data, sort: Sort | null): number[] {
  const rows = data.ids.map((_, row) => row);
  if (!sort) return rows;
  const sign = sort.descending ? -1 : 1;
  const texts = data.texts[sort.key];
  if (texts) return rows.sort((a, b) => sign * collator.compare(texts[a]!, texts[b]!));
  const values = data.numbers[sort.key]?.values;
  if (!values) return rows;
  const ranked = values.map((value, row) =>
    data.state(sort.key, row) === "failed" ? -sign * Infinity : value,
  );
  return rows.sort((a, b) => {
    const [x, y] = [ranked[a]!, ranked[b]!];
    if (Number.isNaN(x) || Number.isNaN(y)) return Number(Number.isNaN(x)) - Number(Number.isNaN(y));
    return x === y ? 0 : x < y ? -sign : sign;
  });
}

export function rowLines(data: Data, rows: number[]): Line[] {
  return rows.map((row) => ({ id: data.ids[row]!, rows: [row] }));
}

/** Each module stands where its first row would, followed by its rows if it is open. */
export function groupedLines(data: Data, rows: number[], open: ReadonlySet<string>): Line[] {
  const modules = new Map<string, number[]>();
  for (const row of rows) {
    const module = data.text("module", row);
    if (!modules.get(module)?.push(row)) modules.set(module, [row]);
  }
  return [...modules].flatMap(([module, members]) => [
    { id: `module:${module}`, rows: members, module },
    ...(open.has(module) ? rowLines(data, members) : []),
  ]);
}
