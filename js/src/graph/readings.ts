import { formatNumber } from "../format";
import { type Bar, type Numbers, STATES, errorSize } from "../table/data";
import type { Metric } from "./data";

/** One number, as it is drawn. */
export interface Reading {
  /** The site or the vertex that it belongs to. */
  place: number;
  state: (typeof STATES)[number];
  text: string;
  /** 0 for no error or gain, and larger for more. */
  size: number;
}

/** Edges are graded over this ratio of error below the worst, at most: 40 dB of SQNR. */
const WIDEST_RATIO = 100;

/** One column of results, of which only the `counted` places are read. */
export class Readings {
  readonly largest: Reading | undefined;
  readonly smallest: Reading | undefined;
  private readonly sizes: Float64Array;

  constructor(
    private readonly numbers: Numbers,
    private readonly metric: Metric,
    private readonly bar: Bar = metric.bar,
    counted: (place: number) => boolean = () => true,
  ) {
    this.sizes = numbers.values.map((value, place) => {
      const state = this.stateAt(place);
      if (!counted(place) || state === "empty") return NaN;
      return state !== "failed" ? errorSize(value, bar) : bar === "gain" ? 0 : Infinity;
    });
    const graded = [...this.sizes.keys()].filter(
      (place) => this.sizes[place]! > 0 && this.sizes[place]! < Infinity,
    );
    this.largest = this.worst(graded);
    this.smallest = this.worst(graded, -1);
  }

  /** The largest of these; the first wins a tie. */
  worst(places: Iterable<number>, sign = 1): Reading | undefined {
    let [found, most] = [-1, -Infinity];
    for (const place of places) {
      const size = sign * (this.sizes[place] ?? NaN);
      if (size > most) [found, most] = [place, size];
    }
    return found < 0 ? undefined : this.at(found);
  }

  /** From 0 to 1, as the table's bars are. */
  share({ size }: Reading): number {
    return size > 0 ? Math.min(1, size / (this.largest?.size ?? size)) || 1 : 0;
  }

  /** From 0 to 1 on a log scale, since accumulated error spans decades. */
  grade({ size }: Reading): number {
    if (size === 0 || size === Infinity) return Number(size > 0);
    const most = this.largest!.size;
    const ratio = Math.max(2, Math.min(WIDEST_RATIO, most / this.smallest!.size));
    return Math.max(0, 1 + Math.log(size / most) / Math.log(ratio));
  }

  private stateAt(place: number): Reading["state"] {
    const state = STATES[this.numbers.states?.[place] ?? 0]!;
    return state !== "failed" && Number.isNaN(this.numbers.values[place]) ? "empty" : state;
  }

  private at(place: number): Reading {
    const [value, state] = [this.numbers.values[place]!, this.stateAt(place)];
    const digits = formatNumber(value, this.metric.format);
    const about = state === "estimate" && Number.isFinite(value) ? "≈" : "";
    const plus = this.bar === "gain" && value > 0 && /[1-9∞]/.test(digits) ? "+" : "";
    const text = state === "failed" ? "fails" : `${about}${plus}${digits} ${this.metric.unit}`.trim();
    return { place, state, text, size: this.sizes[place]! };
  }
}
