import { setAttribute, setText } from "./dom";

/** A sign in a row or a node, with its `words` for a pointer and a screen reader. None without words. */
function mark(node: HTMLElement, sign: string, words: string): void {
  setText(node, words && sign);
  setAttribute(node, "role", words ? "img" : null);
  for (const name of ["title", "aria-label"]) setAttribute(node, name, words || null);
}

export function markRepaired(node: HTMLElement, repairs: string): void {
  mark(node, "✚", repairs && `Repaired: ${repairs}`);
}

/** Of the `sites` that a row or a node stands for, so many are `given`. The sign is hollow unless all are. */
export function markGiven(node: HTMLElement, given: number, sites: number): void {
  const words =
    sites === 1 ? "Given: as the other tool quantized it" : `${given} of ${sites} sites are given`;
  mark(node, given === sites ? "◆" : "◇", given ? words : "");
}
