import { setAttribute, setText } from "./dom";

/** The sign of a repair in a row or a node, with its `words` for a pointer and a screen reader. None without words. */
export function markRepaired(mark: HTMLElement, words: string): void {
  setText(mark, words && "✚");
  setAttribute(mark, "role", words ? "img" : null);
  for (const name of ["title", "aria-label"]) setAttribute(mark, name, words ? `Repaired: ${words}` : null);
}
