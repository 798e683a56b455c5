/** HTML from the kernel whose buttons report clicks; `qwidget/widgets/controls/markup.py` is its other half. */
import { element } from "../dom";
import { type View, watch } from "../model";

const COPIED_MS = 1500;
const DOUBLE_CLICK_MS = 500;
const FOCUSABLE = "button, select, input";

async function copy(button: HTMLElement, text: string): Promise<void> {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A server reached over plain http has no clipboard API.
    const area = element("textarea", "", {}, text);
    button.after(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    button.focus();
    if (!copied) return void window.prompt("Copy this code", text);
  }
  button.classList.add("qw-copied");
  setTimeout(() => button.classList.remove("qw-copied"), COPIED_MS);
}

export function render({ model, el }: View<{ html: string; settled: number }>) {
  let shown = "";
  let pressed = false;
  const draw = () => {
    if (pressed || shown === model.get("html")) return;
    const buttons = () => [...el.querySelectorAll<HTMLElement>(FOCUSABLE)];
    const focused = buttons().indexOf(document.activeElement as HTMLElement);
    el.innerHTML = shown = model.get("html");
    buttons()[focused]?.focus({ preventScroll: true });
  };
  // Replacing a button between the press and the release would lose the click.
  const release = () => {
    if (!pressed) return;
    setTimeout(() => {
      pressed = false;
      draw();
    });
  };
  const listening = new AbortController();
  el.addEventListener("pointerdown", ({ target }) => (pressed = !(target instanceof HTMLSelectElement)));
  for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
    window.addEventListener(type, release, { capture: true, signal: listening.signal });
  }
  // The answer to a first click may put another button under the second, or under a key that is held down.
  let lastEdit = -Infinity;
  el.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  el.addEventListener("click", (event) => {
    const button = (event.target as Element).closest("button");
    if (!button || event.detail > 1) return;
    if (button.classList.contains("qw-primary")) {
      if (event.timeStamp - lastEdit < DOUBLE_CLICK_MS) return;
      lastEdit = event.timeStamp;
    }
    const { action, copy: text } = button.dataset;
    if (action !== undefined) model.send({ action: JSON.parse(action) });
    if (text !== undefined) void copy(button, text);
  });
  el.addEventListener("change", ({ target }) => {
    const input = target as HTMLInputElement | HTMLSelectElement;
    const value = input instanceof HTMLInputElement ? input.checked : JSON.parse(input.value);
    model.send({ action: [...JSON.parse(input.dataset["action"]!), value], input: true });
  });
  const stops = [
    watch(model, ["html"], draw),
    watch(model, ["settled"], () => {
      shown = "";
      draw();
    }),
  ];
  return () => {
    listening.abort();
    stops.forEach((stop) => stop());
  };
}
