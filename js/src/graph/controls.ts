import type { Camera } from "./camera";
import type { Colouring } from "./data";
import type { Item } from "./hierarchy";
import type { GraphState } from "./state";

/** What the pointer, the keyboard and the toolbar need of a graph. */
export interface Controls {
  readonly camera: Camera;
  readonly state: GraphState;
  readonly items: Item[];
  itemAt(node: Element): Item | undefined;
  select(item: Item, how: "only" | "toggle"): void;
  deselect(): void;
  flip(item: Item, dtype: string): void;
  toggle(group: Item): void;
  moveTo(item: Item): void;
  goUpTo(module: Item): void;
  showWorst(): void;
  fit(): void;
  colourBy(colouring: Colouring): void;
  toggleFollowing(): void;
}
