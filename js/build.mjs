// Writes the bundles under qwidget/widgets/static/. They are committed, so that installing needs no Node.
import { build } from "esbuild";

const note = "/* Built from js/src by `npm run build`. Do not edit. */";
const shared = {
  bundle: true,
  minify: true,
  target: "es2022",
  outdir: "../qwidget/widgets/static",
  banner: { js: note, css: note },
};

await build({
  ...shared,
  format: "esm",
  entryPoints: ["table", "histogram", "markup", "presence"].map((name) => `src/entries/${name}.ts`),
});
const styles = (name) => ({ ...shared, entryPoints: [`src/styles/${name}.css`] });
await build(styles("dashboard"));

// The report's table carries its own styles, so that one inline script is all that a page needs.
const reportStyles = await build({ ...styles("report"), write: false, banner: {} });
await build({
  ...shared,
  format: "iife",
  globalName: "qwidgetReport",
  entryPoints: ["src/entries/report.ts"],
  define: { REPORT_STYLES: JSON.stringify(reportStyles.outputFiles[0].text) },
});
