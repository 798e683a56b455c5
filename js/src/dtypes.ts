/** The dtype buttons of several sites at once. `qwidget/widgets/panels/dtypes.py` does the same for Set. */

/** `isOwn` marks the dtype that the site starts with. */
export type DtypeButton = [dtype: string, label: string, title: string, isOwn: boolean];

const OWN: DtypeButton = ["own", "own", "the dtype that each starts with", true];

/** A flip to `qint8` gives each site its own 8-bit grid, signed or not. */
function signless(button: DtypeButton): DtypeButton {
  return button[1] === "8" ? ["qint8", "8", "qint8", button[3]] : button;
}

function isSame(one: DtypeButton, other: DtypeButton): boolean {
  return signless(one)[0] === signless(other)[0] && one[1] === other[1];
}

/** The buttons that all these sets have. Sites that start with different dtypes also get a way back to them. */
export function sharedButtons(sets: DtypeButton[][]): DtypeButton[] {
  const [first = [], ...others] = new Set(sets);
  const shared = first.filter((button) => others.every((set) => set.some((each) => isSame(each, button))));
  const starts = [first, ...others].flatMap((set) => set.filter((button) => button[3]));
  return [...(starts.every((each) => isSame(each, starts[0]!)) ? [] : [OWN]), ...shared.map(signless)];
}

/** Whether a site with this set of buttons, now at `dtype`, is as the button would make it. */
export function isPressed(button: DtypeButton, set: DtypeButton[], dtype: string): boolean {
  const pressed = set.find((each) => each[0] === dtype);
  return pressed !== undefined && (button === OWN ? pressed[3] : isSame(pressed, button));
}
