/** HTML from the kernel whose buttons report clicks; `qwidget/widgets/controls/markup.py` is its other half. */
import { element } from "../dom";
import { type View, control, watch } from "../model";

const COPIED_MS = 1500;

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

function render({ model, el }: View<{ html: string }>) {
  let shown = "";
  let pressed = false;
  const draw = () => {
    if (pressed || shown === model.get("html")) return;
    const buttons = () => [...el.querySelectorAll<HTMLElement>("button")];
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
  el.addEventListener("pointerdown", () => (pressed = true));
  for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
    window.addEventListener(type, release, { capture: true, signal: listening.signal });
  }
  el.addEventListener("click", (event) => {
    const button = (event.target as Element).closest("button");
    const { action, copy: text } = button?.dataset ?? {};
    if (action !== undefined) model.send({ action: JSON.parse(action) });
    if (button && text !== undefined) void copy(button, text);
  });
  const stop = watch(model, ["html"], draw);
  return () => {
    listening.abort();
    stop();
  };
}

export default control(render);
