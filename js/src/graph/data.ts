import type { DtypeButton } from "../dtypes";
import type { Format } from "../format";
import type { Bar, Numbers } from "../table/data";

/** What never changes about a model; `qwidget/reports/flow.py` writes it. Ops and sites are known by their places. */
export interface Structure {
  model: string;
  ops: Op[];
  /** `tie` is the first of the sites that share one weight with this one. */
  sites: { op: number; name: string; stub: string; tie: number }[];
  outputs: { name: string; op: number }[];
  /** The tokens that calibration sent to each expert, by its path. */
  experts?: Record<string, number>;
}

export interface Op {
  name: string;
  type: string;
  /** The path of the module that it is drawn in. */
  module: string;
  sources: number[];
  /** It has no site, and only rearranges values or gives no floats. */
  minor: boolean;
  /** In place of its own name within the module, if it fills a key-value cache. */
  label?: string;
}

/** What the recipe says of each site. */
export interface Recipe {
  dtypes: string[];
  edited: number[];
  /** The sites that are still as another tool quantized them. */
  given?: number[];
  /** Sets of dtype buttons, and which set each site has. Absent where nothing can be edited. */
  buttons?: { sets: DtypeButton[][]; setOf: number[] };
  /** In words; empty for a site that no repair reaches. */
  repairs: string[];
}

/** What passes the filters. */
export interface Filter {
  ops: number[];
  sites: number[];
  outputs: string[];
}

export interface Metric {
  name: string;
  unit: string;
  format: Format;
  bar: Bar;
}

export interface Results {
  /** An inner tensor has no KL, so the edges may be in another metric than the nodes. */
  metrics: { nodes: Metric; edges: Metric };
  /** By site: the error with it alone quantized, and the gain from leaving it float. */
  own: Numbers;
  gain: Numbers;
  /** By op, then by output: the error with the whole model quantized. */
  accumulated: Numbers;
}

export type Colouring = "own" | "gain" | "dtype";
