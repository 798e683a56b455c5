/** How every number is written. `qwidget/widgets/text/numbers.py` does the same, and one list of cases tests both. */
export type Format = "number" | "db" | "cosine" | "percent" | "count" | "bytes";

const PREFIXES = ["", "k", "M", "G", "T", "P"];

/** NaN is an empty cell. `signed` writes the plus of a change; what is written as zero has no sign. */
export function formatNumber(value: number, format: Format = "number", signed = false): string {
  if (Number.isNaN(value)) return "";
  const sign = value < 0 ? "−" : signed ? "+" : "";
  const text = Number.isFinite(value) ? magnitude(Math.abs(value), format) : "∞";
  return /[1-9∞]/.test(text) ? sign + text : text;
}

const TIE = /[02468]\.?50{39}(e|$)/;

/** Python rounds an exact tie to the even digit, and JavaScript rounds it up. `exact` has 40 digits to spare. */
const untied = (value: number, exact: string) => (TIE.test(exact) ? value * (1 - 1e-15) : value);
const fixed = (value: number, decimals: number) =>
  untied(value, value.toFixed(decimals + 40)).toFixed(decimals);

function magnitude(value: number, format: Format): string {
  switch (format) {
    case "db":
      return fixed(value, 1);
    case "cosine":
      return fixed(value, 6);
    case "percent":
      if (value > 0 && value < 1e-5) return "<0.001%";
      return `${fixed(100 * value, value === 0 || value >= 1e-3 ? 1 : value >= 1e-4 ? 2 : 3)}%`;
    case "count":
    case "bytes": {
      const power = value >= 1000 ? Math.min(Math.floor(Math.log10(value) / 3), PREFIXES.length - 1) : 0;
      const unit = PREFIXES[power] + (format === "bytes" ? "B" : "");
      return `${fixed(value / 1000 ** power, power ? 1 : 0)} ${unit}`.trim();
    }
    case "number": {
      if (value === 0) return "0";
      const short = untied(value, value.toExponential(42)).toExponential(2);
      const exponent = Number(short.split("e")[1]);
      return exponent >= -3 && exponent < 5 ? fixed(value, Math.max(0, 2 - exponent)) : short;
    }
  }
}

/** A long name up to the number of its block, and the rest. That number must survive shortening. */
export function splitAtBlock(name: string): [string, string] {
  const block = /^.{4,}\.\d+\.(?=.)/s.exec(name)?.[0] ?? "";
  return [block, name.slice(block.length)];
}
