import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { formatNumber } from "../src/format";
import { type Column, dataFromRows, longestBar } from "../src/table/data";
import { TableState } from "../src/table/state";

const error: Column = { key: "error", bar: "sqnr" };
const columns: Column[] = [{ key: "op_name", kind: "name" }, error];

function rows(errors: Record<string, unknown>) {
  return dataFromRows(
    columns,
    Object.entries(errors).map(([op_name, error]) => ({ op_name, error })),
  );
}

function worstFirst(errors: Record<string, unknown>) {
  const state = new TableState();
  state.setSort({ key: "error", descending: false });
  state.setData(rows(errors));
  return state;
}

const shown = (state: TableState) => state.lines.map((line) => line.module ?? state.keysOf([line])[0]![0]);

test("empty cells sort last in both directions, and ties keep their order", () => {
  const state = worstFirst({ a: null, b: "inf", c: 3, d: "inf", e: "-Infinity" });
  assert.deepEqual(shown(state), ["e", "c", "b", "d", "a"]);
  state.cycleSort(error);
  assert.deepEqual(shown(state), ["b", "d", "c", "e", "a"]);
  state.cycleSort(error);
  assert.deepEqual(shown(state), ["a", "b", "c", "d", "e"]);
});

test("names sort by their numbers", () => {
  const state = worstFirst({ "layer.10": 1, "layer.2": 2 });
  state.cycleSort(columns[0]!);
  assert.deepEqual(shown(state), ["layer.2", "layer.10"]);
});

test("held rows stay put until they are let go", () => {
  const state = worstFirst({ a: 1, b: 2 });
  state.hold(true);
  state.setData(rows({ a: 9, b: 2 }));
  assert.deepEqual([shown(state), state.outOfOrder], [["a", "b"], true]);
  state.hold(false);
  assert.deepEqual([shown(state), state.outOfOrder], [["b", "a"], false]);
});

test("the first results, and other rows, are sorted even while held", () => {
  const state = worstFirst({ a: null, b: null });
  state.hold(true);
  state.setData(rows({ a: 9, b: 2 }));
  assert.deepEqual(shown(state), ["b", "a"]);
  state.setData(rows({ a: 9, c: 20, d: 1 }));
  assert.deepEqual(shown(state), ["d", "a", "c"]);
});

test("a module stands where its worst row would", () => {
  const state = worstFirst({ "x.a": 5, "y.a": 1, "x.b": 3, add: 4 });
  state.data.texts["module"] = ["x", "y", "x", ""];
  state.setGrouped(true);
  state.toggleModule("x");
  assert.deepEqual(shown(state), ["y", "x", "x.b", "x.a", ""]);
});

test("selection extends from its anchor and toggles", () => {
  const state = worstFirst({ a: 1, b: 2, c: 3, d: 4 });
  const select = (place: number, how: "only" | "toggle" | "extend") =>
    state.select(state.lines[place]!, how).map(([op]) => op);
  select(1, "only");
  assert.deepEqual(select(3, "extend"), ["d", "b", "c"]);
  assert.deepEqual(select(2, "toggle"), ["d", "b"]);
});

test("an infinite error does not flatten the other bars", () => {
  assert.equal(longestBar(rows({ a: "-inf", b: 20, c: null }), columns), 0.1);
});

test("the page writes a number as Python does", () => {
  const cases = JSON.parse(readFileSync(new URL("numbers.json", import.meta.url), "utf8"));
  for (const [value, format, signed, text] of cases)
    assert.equal(formatNumber(Number(value), format, signed), text);
  assert.equal(formatNumber(NaN), "");
});
