/** The graph with no kernel, for the HTML report; `qwidget/storage/html/graph.py` writes its data. */
import { type RowKey, STATES, errorSize, numberFrom } from "../table/data";
import type { Metric, Recipe, Structure } from "./data";
import { Graph } from "./graph";

/** The sites' numbers in one metric. */
interface BySite {
  /** `own` and `gain` have a list of sites for each of these. */
  outputs: string[];
  own: unknown[][];
  estimated: number[];
  gain: unknown[][];
}

export interface GraphData extends BySite {
  structure: Structure;
  recipe: Recipe;
  accumulated: unknown[];
  /** Where KL is the objective. All the other numbers are SQNR. */
  kl?: BySite;
}

const SQNR: Metric = { name: "SQNR", unit: "dB", format: "db", bar: "sqnr" };
const KL: Metric = { name: "KL", unit: "", format: "number", bar: "linear" };

/** As in the dashboard, a site is read at the output where its error is largest, and gains nothing where it has none. */
export function siteValues({ own, gain, structure }: GraphData, outputs: number[], { bar } = SQNR) {
  const at = (columns: unknown[][], site: number, among: number[]) =>
    among.map((output) => numberFrom(columns[output]![site]));
  const worst = (values: number[], pick: typeof Math.min) => {
    const known = values.filter((value) => !Number.isNaN(value));
    return known.length ? pick(...known) : NaN;
  };
  const fedBy = (site: number) => {
    const fed = outputs.filter((output) => errorSize(numberFrom(own[output]![site]), bar) !== 0);
    return fed.length ? fed : outputs;
  };
  const largestError = bar === "sqnr" ? Math.min : Math.max;
  return {
    own: Float64Array.from(structure.sites, (_, site) => worst(at(own, site, outputs), largestError)),
    gain: Float64Array.from(structure.sites, (_, site) => worst(at(gain, site, fedBy(site)), Math.max)),
  };
}

export function reportGraph(data: GraphData, select: (keys: RowKey[]) => void) {
  const { ops, sites, outputs } = data.structure;
  const graph = new Graph(data.structure, { select });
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
    const hasKl = data.kl && (output === undefined || data.kl.outputs.includes(output));
    const [nodes, shown] = hasKl ? [KL, { ...data, ...data.kl }] : [SQNR, data];
    const { own, gain } = siteValues(
      shown,
      [...shown.outputs.keys()].filter((place) => output === undefined || shown.outputs[place] === output),
      nodes,
    );
    const states = new Uint8Array(sites.length);
    for (const site of shown.estimated) states[site] = STATES.indexOf("estimate");
    const results = {
      metrics: { nodes, edges: SQNR },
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
