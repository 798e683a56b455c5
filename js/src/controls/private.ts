/** Markup that comes in messages, and the tokens in it; `qwidget/widgets/controls/private.py` is its other half. */
import type { Model, View } from "../model";
import { render as markup } from "./markup";

const HOVER_MS = 40;
const TOKEN = "[data-position]";

function tokenAt(target: EventTarget | null): HTMLElement | null {
  return target instanceof Element ? target.closest<HTMLElement>(TOKEN) : null;
}

function describe(token: HTMLElement | null) {
  const output = token?.closest<HTMLElement>("[data-output]")?.dataset["output"];
  return token ? [output, Number(token.dataset["position"])] : [];
}

/** The token that a key moves to. Up and Down go to the nearest token of the next line. */
function neighbour(token: HTMLElement, key: string): Element | null | undefined {
  const text = token.parentElement!;
  if (key === "ArrowLeft") return token.previousElementSibling;
  if (key === "ArrowRight") return token.nextElementSibling;
  if (key === "Home") return text.firstElementChild;
  if (key === "End") return text.lastElementChild;
  if (key !== "ArrowUp" && key !== "ArrowDown") return undefined;
  const isDown = key === "ArrowDown";
  let found: HTMLElement | null = null;
  for (let next: HTMLElement | null = token; next;) {
    if (found && next.offsetTop !== found.offsetTop) break;
    if (next.offsetTop !== token.offsetTop) found = next;
    if (found && isDown === found.offsetLeft >= token.offsetLeft) break;
    next = (isDown ? next.nextElementSibling : next.previousElementSibling) as HTMLElement | null;
  }
  return found;
}

function followTokens({ model, el }: View<unknown>): void {
  let timer: ReturnType<typeof setTimeout> | undefined;
  let hovered: HTMLElement | null = null;
  const hover = (token: HTMLElement | null) => {
    if (token === hovered) return;
    hovered = token;
    clearTimeout(timer);
    timer = setTimeout(() => model.send({ action: ["hover", ...describe(token)] }), HOVER_MS);
  };
  // Between two lines the pointer is over no token, and the last one stays.
  el.addEventListener("pointermove", ({ target }) => {
    hover(tokenAt(target) ?? ((target as Element).closest(".qw-tokens") ? hovered : null));
  });
  el.addEventListener("pointerleave", () => hover(null));
  el.addEventListener("focusin", ({ target }) => {
    const token = tokenAt(target);
    if (!token) return;
    const same = `[data-position="${token.dataset["position"]}"]`;
    for (const each of token.closest("section")!.querySelectorAll<HTMLElement>(`[aria-selected], ${same}`)) {
      each.tabIndex = each.matches(same) ? 0 : -1;
      each.ariaSelected = each.matches(same) ? "true" : null;
    }
    clearTimeout(timer);
    model.send({ action: ["pin", ...describe(token)] });
  });
  el.addEventListener("keydown", (event) => {
    const token = tokenAt(event.target);
    const next = token ? neighbour(token, event.key) : undefined;
    if (next === undefined) return;
    event.preventDefault();
    (next as HTMLElement | null)?.focus();
  });
}

export function render({ model, el }: View<unknown>) {
  let html = "";
  let draw = () => {};
  const local: Model<any> = {
    get: (name) => (name === "html" ? html : 0),
    send: model.send,
    on: (event, callback) => event === "change:html" && (draw = callback),
    off: () => {},
  };
  const receive = (message?: { html: string }) => {
    html = message!.html;
    draw();
  };
  // A long text scrolls to its pinned token. The notebook itself stays where it is.
  const scrolling = new MutationObserver(() => {
    for (const token of el.querySelectorAll<HTMLElement>(`${TOKEN}[aria-selected]`)) {
      token.parentElement!.scrollTop = token.offsetTop - token.parentElement!.clientHeight / 2;
    }
  });
  scrolling.observe(el, { childList: true });
  const stop = markup({ model: local, el });
  followTokens({ model, el });
  model.on("msg:custom", receive);
  model.send({ rendered: true });
  return () => {
    model.off("msg:custom", receive);
    scrolling.disconnect();
    stop();
  };
}
