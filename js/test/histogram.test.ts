import assert from "node:assert/strict";
import { test } from "node:test";
import { clippedShare, moveEnd } from "../src/histogram/tradeoff";

const grid = { low: -2, high: 2, levels: 3, symmetric: true };

test("only what lies more than half a step outside is clipped", () => {
  const even = { edges: [-4, 0, 4], counts: [50, 50] };
  assert.equal(clippedShare(even, grid), 0.25);
  assert.equal(clippedShare(even, { ...grid, low: -4, high: 4 }), 0);
});

test("a symmetric range moves both ends, and an affine one keeps zero inside", () => {
  assert.deepEqual(moveEnd(grid, "low", -1, 0.1), { ...grid, low: -1, high: 1 });
  assert.equal(moveEnd(grid, "high", -5, 0.1).high, 0.05);
  const moved = moveEnd({ ...grid, symmetric: false }, "high", -1, 0.1);
  assert.deepEqual([moved.low, moved.high], [-2, 0]);
});

test("a cap on many channels goes no wider than the widest of them", () => {
  const grid = { low: -1, high: 1, levels: 0, symmetric: true, widest: [-2, 2] as [number, number] };
  assert.equal(moveEnd(grid, "high", 5, 0.01).high, 2);
});
