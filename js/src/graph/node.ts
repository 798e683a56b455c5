import { element, setAttribute, setText } from "../dom";
import { isPressed, sharedButtons } from "../dtypes";
import { markGiven, markRepaired } from "../marks";
import { type Item, groupsAround, isGroup, titleOf } from "./hierarchy";
import type { Box } from "./layout";
import { dtypeTone } from "./legend";
import type { Reading } from "./readings";
import type { GraphState } from "./state";

const counted = (count: number, noun: string) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** One item's DOM. It is built once and updated in place, so a click never lands on a node that is gone. */
export class NodeView {
  readonly node: HTMLElement;
  /** Drawn around an open group, whose `node` is then only its title. */
  readonly frame: HTMLElement;
  private readonly value = element("span", "qw-node-value");
  private readonly repaired = element("span", "qw-repaired");
  private readonly given = element("span", "qw-given");
  private readonly detail = element("bdi");
  private readonly dtypes = element("span", "qw-node-dtypes");
  private readonly bar = element("span", "qw-node-bar");
  private readonly flips = element("span", "qw-node-flips", { role: "group", "aria-label": "dtype" });

  constructor(readonly item: Item) {
    const kind = `qw-node-${item.kind}${item.minor ? " qw-node-minor" : ""}`;
    const name = element("span", "qw-node-name", {}, element("bdi", "", {}, titleOf(item)));
    const twist = isGroup(item) ? [element("span", "qw-node-twist")] : [];
    const detail = element("span", "qw-node-detail", {}, this.detail);
    const naming = { op: "data-node", module: "data-node", fold: "data-fold", output: "data-output" }[
      item.kind
    ];
    this.node = element(
      "div",
      `qw-node ${kind}`,
      { role: "treeitem", [naming]: item.name, "aria-level": String(groupsAround(item).length + 1) },
      element("div", "qw-node-head", {}, ...twist, name, this.repaired, this.value),
      element("div", "qw-node-foot", {}, this.given, this.dtypes, detail, this.flips),
      this.bar,
    );
    this.frame = element("div", `qw-frame qw-frame-${item.kind}`);
  }

  place({ x, y, width, height }: Box, isOpen: boolean): void {
    const corner = { left: `${x}px`, top: `${y}px` };
    const size = { width: `${width}px`, height: `${height}px` };
    Object.assign(this.node.style, corner, isOpen ? { width: "", height: "" } : size, {
      maxWidth: size.width,
    });
    Object.assign(this.frame.style, corner, size);
    setAttribute(this.node, "aria-expanded", isGroup(this.item) ? String(isOpen) : null);
  }

  update(state: GraphState, lit: ReadonlySet<number> | undefined): void {
    const { item, node } = this;
    const sites = state.sitesIn(item);
    const isOutput = item.kind === "output";
    const reading = isOutput ? state.accumulated.worst(item.vertices) : state.shown.worst(sites);
    const allSites = state.tree.sitesIn(item);
    const dtypes = [...new Set(allSites.map((site) => state.recipe.dtypes[site]!))];
    const share = reading && !isOutput ? state.shown.share(reading) : 0;
    const isSelected = state.isSelected(item);

    setText(this.value, reading?.text ?? "");
    markRepaired(this.repaired, repairsText(item, allSites, state));
    markGiven(this.given, allSites.filter((site) => state.given.has(site)).length, allSites.length);
    setText(this.dtypes, dtypesText(item, allSites, dtypes, state));
    setText(this.detail, detailText(item, reading, state));
    setAttribute(node, "title", description(item, sites, reading, state));
    setAttribute(node, "data-state", reading?.state ?? "empty");
    setAttribute(node, "aria-selected", String(isSelected));
    node.style.setProperty("--qw-share", share.toFixed(3));
    node.style.setProperty("--qw-dtype", dtypeTone(dtypes));
    node.classList.toggle("qw-holds-selection", !isSelected && state.holdsSelection(item));
    node.classList.toggle("qw-float", allSites.length === 0);
    node.classList.toggle(
      "qw-edited",
      allSites.some((site) => state.edited.has(site)),
    );
    const isUnreached = lit !== undefined && !item.vertices.some((vertex) => lit.has(vertex));
    for (const each of [node, this.frame]) {
      each.classList.toggle("qw-filtered-out", !state.passes(item));
      each.classList.toggle("qw-dimmed", isUnreached);
    }
    this.frame.classList.toggle("qw-selected", isSelected);
    this.updateFlips(isSelected && item === state.active ? sites : [], state);
  }

  /** Buttons for the dtypes that all these sites can take. */
  private updateFlips(sites: number[], { recipe }: GraphState): void {
    const { sets = [], setOf = [] } = recipe.buttons ?? {};
    const buttonsOf = (site: number) => sets[setOf[site]!] ?? [];
    const offered = sharedButtons(sites.map(buttonsOf));
    const buttons = () => [...this.flips.children] as HTMLElement[];
    const shown = buttons().map((button) => button.dataset["dtype"]);
    if (offered.map(([dtype]) => dtype).join() !== shown.join()) {
      const made = offered.map(([dtype, label]) =>
        element("button", "", { type: "button", "data-dtype": dtype }, label),
      );
      this.flips.replaceChildren(...made);
    }
    for (const [place, button] of buttons().entries()) {
      const offer = offered[place]!;
      const has = (site: number) => isPressed(offer, buttonsOf(site), recipe.dtypes[site]!);
      const action = `Set ${counted(sites.length, "site")} of ${this.item.name} to ${offer[2]}`;
      setAttribute(button, "aria-pressed", String(sites.every(has)));
      setAttribute(button, "aria-label", action);
      setAttribute(button, "title", action);
    }
  }
}

function dtypesText(item: Item, sites: number[], dtypes: string[], state: GraphState): string {
  if (isGroup(item))
    return state.colouring === "dtype" ? dtypes.join(", ") : counted(item.vertices.length, "op");
  if (dtypes.length <= 1) return dtypes[0] ?? "no site";
  const initial = (site: number) => ({ weight: "w ", input: "in " })[state.keyOf(site)[1]] ?? "";
  return sites.map((site) => initial(site) + state.recipe.dtypes[site]).join(", ");
}

function repairsText(item: Item, sites: number[], state: GraphState): string {
  const { repairs } = state.recipe;
  const repaired = sites.filter((site) => repairs[site]);
  if (repaired.length === 0) return "";
  if (isGroup(item)) return counted(repaired.length, "site");
  return repaired.map((site) => `${repairs[site]} (${state.keyOf(site)[1]})`).join("; ");
}

/** An op's type, or a group's worst site. */
function detailText(
  item: Item,
  reading: Reading | undefined,
  { structure, tree, colouring }: GraphState,
): string {
  if (item.tokens !== undefined) return counted(item.tokens, "token");
  if (item.kind === "op") {
    const { type } = structure.ops[item.vertices[0]!]!;
    return item.label.startsWith(type) ? "" : type;
  }
  if (!isGroup(item) || !reading || colouring === "dtype") return "";
  const module = [...groupsAround(item), item].findLast((group) => group.kind === "module");
  const leaf = tree.leafOfSite(reading.place);
  const around = groupsAround(leaf).filter((group) => group.kind === "module");
  const path = [...around.slice(module ? around.indexOf(module) + 1 : 0), leaf];
  return `at ${path.map((each) => each.label).join(".")}`;
}

function description(item: Item, sites: number[], worst: Reading | undefined, state: GraphState): string {
  if (item.kind === "output") return `The output ${item.name}, with the whole model quantized`;
  const [lead, ending] = state.colouring === "gain" ? ["Most to gain", "if float"] : ["Worst", "alone"];
  const line = (site: number) => {
    const reading = state.shown.worst([site]);
    return `${state.keyOf(site)[1]}, ${state.recipe.dtypes[site]}${reading ? `: ${reading.text} ${ending}` : ""}`;
  };
  if (!isGroup(item)) return [item.name, ...sites.map(line)].join("\n");
  const lines = [item.name, `${counted(item.vertices.length, "op")}, ${counted(sites.length, "site")}`];
  if (item.tokens !== undefined) lines.push(`Calibration sent it ${counted(item.tokens, "token")}`);
  return [...lines, ...(worst ? [`${lead}: ${state.keyOf(worst.place)[0]} ${line(worst.place)}`] : [])].join(
    "\n",
  );
}
