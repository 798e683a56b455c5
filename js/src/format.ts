export type Format = "number" | "db" | "cosine" | "percent" | "count";

const PREFIXES = ["", " k", " M", " G", " T", " P"];

/** A number as a cell shows it; NaN is an empty cell. */
export function formatNumber(value: number, format: Format = "number"): string {
  if (Number.isNaN(value)) return "";
  const sign = value < 0 ? "−" : "";
  const text = Number.isFinite(value) ? magnitude(Math.abs(value), format) : "∞";
  return /[1-9∞]/.test(text) ? sign + text : text;
}

function magnitude(value: number, format: Format): string {
  switch (format) {
    case "db":
      return value.toFixed(1);
    case "cosine":
      return value.toFixed(6);
    case "percent":
      return value > 0 && value < 0.001 ? "<0.1%" : `${(100 * value).toFixed(1)}%`;
    case "count": {
      if (value < 1000) return value.toFixed(0);
      const power = Math.min(Math.floor(Math.log10(value) / 3), PREFIXES.length - 1);
      return (value / 1000 ** power).toFixed(1) + PREFIXES[power];
    }
    case "number":
      if (value === 0) return "0";
      if (value < 1e-3 || value >= 1e5) return value.toExponential(2);
      return value >= 100 ? value.toFixed(0) : value.toPrecision(3);
  }
}

/** A long name up to the number of its block, and the rest. That number must survive shortening. */
export function splitAtBlock(name: string): [string, string] {
  const block = /^.{4,}\.\d+\.(?=.)/s.exec(name)?.[0] ?? "";
  return [block, name.slice(block.length)];
}
