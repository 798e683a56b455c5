import type { Point } from "@dagrejs/dagre";
import { element } from "../dom";
import type { Box } from "./layout";

export const ZOOM_STEP = 1.25;
const SMALLEST = 0.05;
const LARGEST = 2;
const MARGIN = 14;

/** A window on the drawing. It pans by scrolling, so that the wheel, touch and the scroll bars work as anywhere else. */
export class Camera {
  readonly world = element("div", "qw-graph-world", { role: "none" });
  private readonly extent = element("div", "qw-graph-extent", { role: "none" }, this.world);
  readonly viewport = element("div", "qw-graph-viewport", { role: "tree" }, this.extent);
  scale = 1;
  /** The point of the drawing in the middle of the window. A hidden element forgets how far it was scrolled. */
  private centre: Point = { x: 0, y: 0 };
  private whole: Box = { x: 0, y: 0, width: 0, height: 0 };

  constructor() {
    this.viewport.addEventListener("scroll", () => this.isShown && this.readScroll());
  }

  get isShown(): boolean {
    return this.viewport.clientWidth > 0;
  }

  /** Takes a new drawing, in which the part that was being looked at has moved by `shift`. */
  setWhole(whole: Box, shift: Point): void {
    this.whole = whole;
    this.panBy(shift.x * this.scale, shift.y * this.scale);
  }

  /** In pixels of the screen. */
  panBy(x: number, y: number): void {
    this.look({ x: this.centre.x + x / this.scale, y: this.centre.y + y / this.scale });
  }

  /** What lies at `fixed`, a point of the screen, stays there. */
  zoomBy(factor: number, fixed?: Point): void {
    const { left, top } = this.viewport.getBoundingClientRect();
    const x = fixed ? fixed.x - left - this.viewport.clientWidth / 2 : 0;
    const y = fixed ? fixed.y - top - this.viewport.clientHeight / 2 : 0;
    const before = this.scale;
    this.scale = Math.max(SMALLEST, Math.min(LARGEST, before * factor));
    const growth = this.scale / before - 1;
    this.panBy(x * growth, y * growth);
  }

  /** Shows all of the box. If that takes a scale below `least`, shows the part of it around `focus`. */
  fit(box: Box, least = SMALLEST, focus = box): void {
    const { width, height } = this.room();
    this.scale = Math.max(least, Math.min(1, width / box.width, height / box.height));
    const along = (start: "x" | "y", size: "width" | "height", room: number) => {
      const slack = Math.max(0, box[size] - room / this.scale) / 2;
      const middle = box[start] + box[size] / 2;
      return Math.max(middle - slack, Math.min(middle + slack, focus[start] + focus[size] / 2));
    };
    this.look({ x: along("x", "width", width), y: along("y", "height", height) });
  }

  /** Zooms out until the box fits, but not below the scale `least`. */
  zoomOutFor(box: Box, least: number): void {
    const { width, height } = this.room();
    this.scale = Math.min(this.scale, Math.max(least, Math.min(width / box.width, height / box.height)));
    this.look();
  }

  /** Pans as little as it takes to show the box, or its top left corner if it is too large. */
  bringIn(box: Box): void {
    const { width, height } = this.room();
    const along = (start: "x" | "y", size: number, half: number) =>
      Math.min(box[start] + half, Math.max(box[start] + size - half, this.centre[start]));
    const [x, y] = [
      along("x", box.width, width / this.scale / 2),
      along("y", box.height, height / this.scale / 2),
    ];
    this.look({ x, y });
  }

  /** The drawing has half a window of room on each side, so that the scroll offset is the scaled centre. */
  look(centre = this.centre): void {
    const { viewport, whole, scale } = this;
    this.centre = centre;
    if (!this.isShown) return;
    const [width, height] = [viewport.clientWidth, viewport.clientHeight];
    this.extent.style.width = `${whole.width * scale + width}px`;
    this.extent.style.height = `${whole.height * scale + height}px`;
    this.world.style.transform = `translate(${width >> 1}px, ${height >> 1}px) scale(${scale})`;
    viewport.scrollTo(centre.x * scale, centre.y * scale);
    this.readScroll();
  }

  private readScroll(): void {
    this.centre = { x: this.viewport.scrollLeft / this.scale, y: this.viewport.scrollTop / this.scale };
  }

  private room() {
    return { width: this.viewport.clientWidth - 2 * MARGIN, height: this.viewport.clientHeight - 2 * MARGIN };
  }
}
