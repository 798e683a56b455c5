import type { Point } from "@dagrejs/dagre";
import { setAttribute, setText } from "../dom";
import type { Item } from "./hierarchy";
import type { Placement } from "./layout";
import type { Link } from "./scene";
import type { GraphState } from "./state";

const ARROW = 6;

function drawn<K extends keyof SVGElementTagNameMap>(
  tag: K,
  attributes: Record<string, string | number> = {},
) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  return node;
}

/** A curve through the points that is upright at each. */
function curve(points: Point[]): string {
  const parts = points.slice(1).map(({ x, y }, place) => {
    const last = points[place]!;
    return `C${last.x} ${(last.y + y) / 2} ${x} ${(last.y + y) / 2} ${x} ${y}`;
  });
  return `M${points[0]!.x} ${points[0]!.y}${parts.join("")}`;
}

interface Edge {
  link: Link;
  group: SVGGElement;
  title: SVGTitleElement;
  label: SVGTextElement | undefined;
}

/** The links, each as wide and as strong in colour as the worst error that it carries. */
export class EdgeLayer {
  readonly root = drawn("svg", { class: "qw-edges", "aria-hidden": "true" });
  private edges: Edge[] = [];

  place({ routes }: Placement): void {
    const labelled = new Map<Item, Set<string>>();
    const labels = drawn("g");
    this.edges = [...routes].map(([link, points]) => {
      const [start, end] = [points[0]!, points.at(-1)!];
      const base = end.y - ARROW * Math.sign(end.y - points.at(-2)!.y);
      const [group, title] = [drawn("g", { class: "qw-edge" }), drawn("title")];
      group.dataset["from"] = link.from.name;
      group.dataset["to"] = link.to.name;
      const head = `M${end.x - 4} ${base}H${end.x + 4}L${end.x} ${end.y}Z`;
      const line = curve([...points.slice(0, -1), { x: end.x, y: base }]);
      group.append(title, drawn("path", { class: "qw-edge-line", d: line }));
      group.append(drawn("path", { class: "qw-edge-head", d: head }));

      // One tensor gets one number, however many read it. An output has its own, and a reshape adds nothing.
      const tensors = [...new Set(link.edges.map(([source]) => source))].join();
      const known = labelled.get(link.from) ?? new Set();
      if (known.has(tensors) || link.from.minor || link.to.kind === "output") {
        return { link, group, title, label: undefined };
      }
      labelled.set(link.from, known.add(tensors));
      const label = drawn("text", { class: "qw-edge-label", x: start.x + 8, y: start.y + 13 });
      labels.append(label);
      return { link, group, title, label };
    });
    this.root.replaceChildren(...this.edges.map((edge) => edge.group), labels);
  }

  update({ accumulated, structure, results }: GraphState, lit: ReadonlySet<number> | undefined): void {
    for (const { link, group, title, label } of this.edges) {
      const reading = accumulated.worst(link.edges.map(([source]) => source));
      const isLit = lit && link.edges.some(([source, reader]) => lit.has(source) && lit.has(reader));
      group.style.setProperty("--qw-grade", reading ? accumulated.grade(reading).toFixed(2) : "0");
      const after = reading && `after ${structure.ops[reading.place]!.name}, with the whole model quantized`;
      setText(title, reading ? `${results.metrics.edges.name} ${reading.text} ${after}` : "");
      if (label) setText(label, reading?.text ?? "");
      for (const each of label ? [group, label] : [group]) {
        setAttribute(each, "data-state", reading?.state ?? "empty");
        each.classList.toggle("qw-lit", isLit === true);
        each.classList.toggle("qw-dimmed", isLit === false);
      }
    }
  }
}
