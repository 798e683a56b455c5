/** Tells the kernel how many views of a dashboard this page shows; see `qwidget/widgets/controls/presence.py`. */
import { element } from "../dom";
import type { View } from "../model";

interface State {
  snapshot_class: string;
}

// Moving a cell removes its view and makes another. The kernel must not drop the dashboard in between.
const GRACE_MS = 3000;

/** Such as Ctrl+S, which is Jupyter's to handle. Those that edit text are not. */
function isCommand({ ctrlKey, metaKey, key }: KeyboardEvent): boolean {
  return (ctrlKey || metaKey) && key.length === 1 && !"acvxyz ".includes(key.toLowerCase());
}

/** Makes the `render` of one dashboard. */
export function presence() {
  // Counted here and not in the kernel, which never hears of the views that a page reload takes away.
  let views = 0;
  let goneTimer: ReturnType<typeof setTimeout> | undefined;
  return ({ model, el }: View<State>) => {
    // The notebook keeps a static copy for readers with no kernel. A live view hides it.
    el.append(element("style", "", {}, `.${model.get("snapshot_class")} { display: none; }`));
    const isOurs = (target: EventTarget | null): target is Element =>
      target instanceof Element && Boolean(el.closest(".qw-dashboard")?.contains(target));
    const listening = new AbortController();
    const options = { capture: true, signal: listening.signal };
    // Without this Jupyter takes the arrow keys and Enter, and letters typed on a button edit the notebook.
    const shareKeys = (event: KeyboardEvent) => {
      if (isOurs(event.target)) event.target.toggleAttribute("data-lm-suppress-shortcuts", !isCommand(event));
    };
    window.addEventListener("keydown", shareKeys, options);
    // Escape clears the selection wherever it was made. In a field or an open menu it has work of its own.
    const clear = ({ key, target }: KeyboardEvent) => {
      if (key === "Escape" && isOurs(target) && !target.closest("input, select, details[open]")) {
        model.send({ escape: true });
      }
    };
    window.addEventListener("keydown", clear, options);
    // A chart takes no focus by itself, so the keys after a brush would go to the notebook.
    const focusChart = ({ target }: PointerEvent) => {
      const chart = isOurs(target) ? target.closest<HTMLElement>(".qw-figure") : null;
      chart?.setAttribute("tabindex", "-1");
      chart?.focus({ preventScroll: true });
    };
    window.addEventListener("pointerup", focusChart, options);
    let aiming = false;
    const noteAim = (target: EventTarget | null) => {
      const now = isOurs(target) && target.closest(".qw-inspector") !== null;
      if (now !== aiming) model.send({ aiming: (aiming = now) });
    };
    window.addEventListener("pointerover", (event) => noteAim(event.target), options);
    window.addEventListener("pointerout", (event) => noteAim(event.relatedTarget), options);
    clearTimeout(goneTimer);
    model.send({ views: ++views });
    return () => {
      listening.abort();
      if (--views > 0) return;
      goneTimer = setTimeout(() => {
        try {
          model.send({ views });
        } catch {
          // The notebook was closed. Its output still holds the dashboard, for when it is opened again.
        }
      }, GRACE_MS);
    };
  };
}
