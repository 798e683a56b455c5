import { element } from "../dom";
import type { GraphState } from "./state";

/** Okabe and Ito's colours, one for each width. A node also names its dtypes, so colour is never the only sign. */
function toneOf(dtype: string): string {
  const bits = Number(/\d+/.exec(dtype)?.[0] ?? 32);
  if (bits > 16) return "#999999";
  if (/^q/.test(dtype)) return bits > 8 ? "#009e73" : bits > 4 ? "#56b4e9" : "#e69f00";
  return bits > 8 ? "#f0e442" : bits > 4 ? "#cc79a7" : "#d55e00";
}

/** A background with a band for each dtype. */
export function dtypeTone(dtypes: string[]): string {
  const at = (place: number) => `${(100 * place) / dtypes.length}%`;
  const bands = dtypes.map((dtype, place) => `${toneOf(dtype)} ${at(place)} ${at(place + 1)}`);
  return bands.length ? `linear-gradient(90deg, ${bands.join()})` : "none";
}

/** Says what the colours mean, and between which values they run. */
export class Legend {
  readonly root = element("div", "qw-graph-legend");

  update({ colouring, shown, accumulated, recipe, results }: GraphState): void {
    const { name } = results.metrics.nodes;
    const ramp = (title: string, kind: string, from?: string, to?: string) =>
      element(
        "span",
        "",
        {},
        `${title}: `,
        ...(to ? [from ?? "", element("i", `qw-ramp qw-ramp-${kind}`), to] : ["none known"]),
      );
    const swatch = (dtype: string) =>
      element("span", "", {}, element("i", "qw-swatch", { style: `background: ${toneOf(dtype)}` }), dtype);
    const title = colouring === "gain" ? `Nodes, ${name} gained if float` : `Nodes, ${name} alone`;
    const keys = [
      ...(colouring === "dtype"
        ? [...new Set(recipe.dtypes)].map(swatch)
        : [ramp(title, "nodes", shown.smallest?.text, shown.largest?.text)]),
      ramp(
        `Edges, ${results.metrics.edges.name} so far`,
        "edges",
        accumulated.smallest?.text,
        accumulated.largest?.text,
      ),
    ];
    if (keys.map((key) => key.textContent).join("") !== this.root.textContent)
      this.root.replaceChildren(...keys);
  }
}
