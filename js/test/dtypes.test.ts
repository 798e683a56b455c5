import assert from "node:assert/strict";
import { test } from "node:test";
import { type DtypeButton, isPressed, sharedButtons } from "../src/dtypes";

const float: DtypeButton = ["fp32", "f32", "fp32", false];
const sevenBits: DtypeButton[] = [["qint7", "7", "qint7", true], float];
const unsigned: DtypeButton[] = [["quint8", "8", "quint8", true], float];
const signed: DtypeButton[] = [["qint8", "8", "qint8", true], float];
const dtypes = (...sets: DtypeButton[][]) => sharedButtons(sets).map(([dtype]) => dtype);

test("sites with different dtypes share float, and a way back to their own", () => {
  assert.deepEqual(dtypes(sevenBits, unsigned), ["own", "fp32"]);
  const [own] = sharedButtons([sevenBits, unsigned]);
  assert.ok(isPressed(own!, sevenBits, "qint7") && isPressed(own!, unsigned, "quint8"));
  assert.ok(!isPressed(own!, unsigned, "fp32"));
});

test("signed and unsigned sites share the 8 button", () => {
  assert.deepEqual(dtypes(unsigned, signed), ["qint8", "fp32"]);
  assert.ok(isPressed(sharedButtons([unsigned, signed])[0]!, unsigned, "quint8"));
});
