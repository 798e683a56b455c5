/** The graph with no kernel, for the HTML report; `qwidget/storage/html/graph.py` writes its data. */
import { type RowKey, STATES, numberFrom } from "../table/data";
import type { Metric, Recipe, Structure } from "./data";
import { Graph } from "./graph";

export interface GraphData {
  structure: Structure;
  recipe: Recipe;
  /** `own` and `gain` have a list of sites for each of these. */
  outputs: string[];
  own: unknown[][];
  estimated: number[];
  gain: unknown[][];
  accumulated: unknown[];
}

const SQNR: Metric = { name: "SQNR", unit: "dB", format: "db", bar: "sqnr" };

/** As in the dashboard, a site is read at the output where its error is largest, and gains nothing where it has none. */
export function siteValues({ own, gain, structure }: GraphData, outputs: number[]) {
  const at = (columns: unknown[][], site: number, among: number[]) =>
    among.map((output) => numberFrom(columns[output]![site]));
  const worst = (values: number[], pick: typeof Math.min) => {
    const known = values.filter((value) => !Number.isNaN(value));
    return known.length ? pick(...known) : NaN;
  };
  const fedBy = (site: number) => {
    const fed = outputs.filter((output) => numberFrom(own[output]![site]) !== Infinity);
    return fed.length ? fed : outputs;
  };
  return {
    own: Float64Array.from(structure.sites, (_, site) => worst(at(own, site, outputs), Math.min)),
    gain: Float64Array.from(structure.sites, (_, site) => worst(at(gain, site, fedBy(site)), Math.max)),
  };
}

export function reportGraph(data: GraphData, select: (keys: RowKey[]) => void) {
  const { ops, sites, outputs } = data.structure;
  const graph = new Graph(data.structure, { select });
  const states = new Uint8Array(sites.length);
  for (const site of data.estimated) states[site] = STATES.indexOf("estimate");
  const accumulated = { values: Float64Array.from(data.accumulated, numberFrom) };
  let show: (selected?: RowKey[]) => void;

  /** Keeps the ops and sites whose names pass, and one output or all. */
  function narrow(passes: (name: string) => boolean, output?: string): void {
    const kept = [...sites.keys()].filter((site) => passes(sites[site]!.name));
    const withSites = new Set(kept.map((site) => sites[site]!.op));
    const filter = {
      ops: [...ops.keys()].filter((op) => withSites.has(op) || passes(ops[op]!.name)),
      sites: kept,
      outputs: output === undefined ? outputs.map(({ name }) => name) : [output],
    };
    const { own, gain } = siteValues(
      data,
      [...data.outputs.keys()].filter((place) => output === undefined || data.outputs[place] === output),
    );
    const results = {
      metrics: { nodes: SQNR, edges: SQNR },
      own: { values: own, states },
      gain: { values: gain },
      accumulated,
    };
    show = (selected) => graph.show(data.recipe, filter, results, selected);
    show(graph.state.selected.filter(([name]) => passes(name)));
  }
  narrow(() => true);
  return { root: graph.root, narrow, setSelected: (keys: RowKey[]) => show(keys) };
}
