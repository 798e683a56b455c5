import assert from "node:assert/strict";
import { test } from "node:test";
import type { Metric, Structure } from "../src/graph/data";
import { Hierarchy, type Item, isGroup, titleOf } from "../src/graph/hierarchy";
import { type Box, place } from "../src/graph/layout";
import { onPaths } from "../src/graph/reach";
import { Readings } from "../src/graph/readings";
import { siteValues } from "../src/graph/report";
import { sceneOf } from "../src/graph/scene";
import { GraphState } from "../src/graph/state";

const SQNR: Metric = { name: "SQNR", unit: "dB", format: "db", bar: "sqnr" };

/** Ops by name, with their sources. A view is minor, and every other op has one site. The last op is the output. */
function model(graph: [name: string, sources: number[]][]): Structure {
  const ops = graph.map(([name, sources]) => {
    const module = name.slice(0, Math.max(0, name.lastIndexOf(".")));
    return { name, type: "op", module, sources, minor: name.includes("view") };
  });
  const sites = ops.flatMap(({ name, minor }, op) => (minor ? [] : [{ op, name, stub: "output" }]));
  const outputs = [{ name: "out", op: ops.length - 1 }];
  return { model: "M", ops, sites: sites.map((site, tie) => ({ ...site, tie })), outputs };
}

const chain = (names: string[]) => model(names.map((name, op) => [name, op ? [op - 1] : []]));
const numbered = (count: number, name: (number: number) => string) =>
  Array.from({ length: count }, (_, n) => name(n));
const labels = (item: Item) => item.children.map(titleOf);
const everything = (item: Item): Item[] => item.children.flatMap((child) => [child, ...everything(child)]);

const residual = model([
  ["stem", []],
  ["block.a", [0]],
  ["block.b", [1]],
  ["block.add", [0, 2]],
  ["unused", [1]],
  ["head", [3]],
]);

function stateOf(structure: Structure, own: number[], sites = [...structure.sites.keys()]) {
  const state = new GraphState(structure);
  const numbers = { values: Float64Array.from(own) };
  state.setData(
    { dtypes: own.map(() => "qint8"), edited: [], repairs: [] },
    { ops: sites.map((site) => structure.sites[site]!.op), sites, outputs: ["out"] },
    { metrics: { nodes: SQNR, edges: SQNR }, own: numbers, gain: numbers, accumulated: numbers },
  );
  return state;
}

test("a closed module stands for its ops, and an open one shows the residual path", () => {
  const tree = new Hierarchy(residual);
  const links = (...open: Item[]) =>
    sceneOf(tree, new Set(open)).links.map((l) => `${l.from.label}>${l.to.label}`);
  assert.deepEqual(labels(tree.root), ["stem", "block", "unused", "head", "out"]);
  assert.deepEqual(links(), ["stem>block", "block>unused", "block>head", "head>out"]);
  assert.deepEqual(links(tree.root.children[1]!).slice(0, 4), ["stem>a", "a>b", "stem>add", "b>add"]);
});

test("long runs fold, and short or unlike ones do not", () => {
  const layers = (count: number) =>
    new Hierarchy(chain(numbered(count, (n) => `layers.${n}.fc`))).root.children[0]!;
  assert.equal(layers(8).children.length, 8);
  assert.deepEqual(labels(layers(11)), ["layers.0 … 4", "layers.5 … 9", "layers.10"]);
  assert.equal(new Hierarchy(chain([..."abcdefghijkl"])).root.children.length, 13);
  const views = new Hierarchy(chain(["a", "view", "view(1)", "b", "view(2)"]));
  assert.deepEqual(labels(views.root), ["a", "view … view(1)", "b", "view(2)", "out"]);
});

test("folding keeps every op once, in order, with few siblings side by side", () => {
  for (const name of [(n: number) => `${n}.fc`, (n: number) => `${n % 2 ? "add" : "cell"}(${n >> 1})`]) {
    const { root } = new Hierarchy(chain(numbered(3000, name)));
    assert.deepEqual(root.vertices, numbered(3001, String).map(Number));
    assert.ok([root, ...everything(root)].every((item) => item.children.length <= 9));
  }
});

test("an error is followed only to the outputs", () => {
  const { sources } = new Hierarchy(residual);
  assert.deepEqual([...onPaths(sources, [1], [6])].sort(), [1, 2, 3, 5, 6]);
  assert.deepEqual([...onPaths(sources, [4], [6])], [4]);
});

test("the error of a tied weight starts at each of its ops", () => {
  const structure = chain(["embed", "body", "head"]);
  structure.sites[2]!.tie = 0;
  const state = stateOf(structure, [30, 30, 30]);
  state.following = true;
  state.setSelected([["head", "output"]]);
  assert.deepEqual([...state.lit!].sort(), [0, 1, 2, 3]);
});

test("a module selects its sites that pass the filters, worst first", () => {
  const state = stateOf(residual, [10, 40, 20, 5, 50, 50], [0, 1, 2]);
  const block = state.tree.root.children[1]!;
  state.setSelected(state.selectionWith(block, "only"));
  assert.deepEqual(
    state.selected.map(([name]) => name),
    ["block.b", "block.a"],
  );
  assert.equal(state.worstLeaf!.name, "stem");
  assert.ok(state.isSelected(block));
  state.setSelected(state.selectionWith(block.children[0]!, "toggle"));
  assert.deepEqual([state.isSelected(block), state.holdsSelection(block)], [false, true]);
});

test("readings mark estimates and failures, and are graded against the worst", () => {
  const values = Float64Array.of(20, 40, Infinity, NaN, NaN, 30);
  const readings = new Readings({ values, states: Uint8Array.of(1, 2, 0, 3, 4, 0) }, SQNR);
  const each = [...values.keys()].map((place) => readings.worst([place]));
  assert.deepEqual(
    each.map((one) => one?.text),
    ["≈20.0 dB", "40.0 dB", "∞ dB", "fails", undefined, "30.0 dB"],
  );
  assert.deepEqual(
    each.map((one) => one && readings.share(one).toFixed(1)),
    ["1.0", "0.1", "0.0", "1.0", undefined, "0.3"],
  );
  assert.equal(readings.grade(each[5]!).toFixed(2), "0.50");
  assert.equal(readings.worst(values.keys())!.place, 3);
});

test("the report reads a site at the output where it is worst", () => {
  const own = [
    [20, "inf", null],
    [10, 30, null],
  ];
  const gain = [
    [1, 0, null],
    [2, -0.5, null],
  ];
  const data = {
    structure: chain([..."abc"]),
    recipe: { dtypes: [], edited: [], repairs: [] },
    outputs: [],
    own,
    gain,
  };
  const values = (...outputs: number[]) => siteValues({ ...data, estimated: [], accumulated: [] }, outputs);
  assert.deepEqual([...values(0, 1).own, ...values(0, 1).gain], [10, 30, NaN, 2, -0.5, NaN]);
  assert.deepEqual([...values(0).own], [20, Infinity, NaN]);
});

test("in random graphs, with modules that run twice, nodes lie inside their frames and apart", () => {
  let seed = 1;
  const below = (limit: number) => (seed = (seed * 48271) % 2147483647) % limit;
  const holds = (a: Box, b: Box) =>
    a.x < b.x && a.y < b.y && a.x + a.width > b.x + b.width && a.y + a.height > b.y + b.height;
  const apart = (a: Box, b: Box) => a.x + a.width <= b.x || a.y + a.height <= b.y;
  for (let trial = 0; trial < 40; trial++) {
    const names = numbered(
      2 + below(25),
      (n) => `${numbered(below(3), () => `m${below(3)}.`).join("")}op${n}`,
    );
    const tree = new Hierarchy(
      model(names.map((name, op) => [name, numbered(op && below(3), String).map(() => below(op))])),
    );
    const open = new Set(everything(tree.root).filter((item) => isGroup(item) && below(4)));
    const scene = sceneOf(tree, open);
    const { whole, boxes, routes } = place(tree.root, scene, open);
    for (const [item, box] of boxes) {
      assert.ok(holds(boxes.get(item.parent!) ?? whole, box));
      const siblings = item
        .parent!.children.filter((other) => other !== item)
        .map((other) => boxes.get(other)!);
      assert.ok(siblings.every((other) => apart(box, other) || apart(other, box)));
    }
    assert.equal(routes.size, scene.links.length);
    assert.ok([...routes.values()].flat().every(({ x, y }) => Number.isFinite(x + y)));
  }
});

test("many experts are one node, and each knows its tokens", () => {
  const paths = numbered(12, (number) => `mlp.experts.${number}`);
  const layers = paths.map((path): [string, number[]] => [`${path}.down`, [0]]);
  const structure = model([["mlp.experts.split", []], ...layers, ["mlp.experts.cat", [1, 12]]]);
  const tree = new Hierarchy({
    ...structure,
    experts: Object.fromEntries(paths.map((path, n) => [path, n])),
  });
  const stack = tree.root.children[0]!.children[0]!;
  assert.deepEqual(labels(stack), ["split", "all 12 experts", "cat"]);
  assert.equal(stack.children[1]!.vertices.length, 12);
  assert.equal(everything(stack).find((item) => item.name === "mlp.experts.7")!.tokens, 7);
});
