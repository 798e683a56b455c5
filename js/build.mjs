// Writes the bundles under qwidget/widgets/static/. They are committed, so that installing needs no Node.
import { readFileSync } from "node:fs";
import { build } from "esbuild";

const note = "/* Built from js/src by `npm run build`. Do not edit. */";
const shared = {
  bundle: true,
  minify: true,
  target: "es2022",
  outdir: "../qwidget/widgets/static",
  banner: { js: note, css: note },
};

// Dagre's own file only points to its licence, which asks that the whole notice go with every copy.
const licence = readFileSync("node_modules/@dagrejs/dagre/LICENSE", "utf8");
const withDagre = {
  ...shared,
  legalComments: "none",
  banner: {
    js: `${note}\n/* Includes @dagrejs/dagre and @dagrejs/graphlib, under this licence:\n\n${licence}*/`,
  },
};
await build({ ...withDagre, format: "esm", entryPoints: ["src/entries/dashboard.ts"] });

const styles = (name) => ({ ...shared, entryPoints: [`src/styles/${name}.css`] });
await build(styles("dashboard"));

// The report's script carries its own styles, so that one inline script is all that a page needs.
const reportStyles = await build({ ...styles("report"), write: false, banner: {} });
await build({
  ...withDagre,
  format: "iife",
  globalName: "qwidgetReport",
  entryPoints: ["src/entries/report.ts"],
  define: { REPORT_STYLES: JSON.stringify(reportStyles.outputFiles[0].text) },
});
