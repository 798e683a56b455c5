/** The part of a widget's model that the controls use. `State` lists the synced traits. */
export interface Model<State> {
  get<K extends keyof State>(name: K): State[K];
  send(content: object): void;
  on(event: string, callback: () => void): void;
  off(event: string, callback: () => void): void;
}

export interface View<State> {
  model: Model<State>;
  el: HTMLElement;
}

/** Calls back now, and once for each kernel message that changes any of the traits. Returns the undo. */
export function watch<State>(model: Model<State>, names: (keyof State & string)[], callback: () => void) {
  let queued = false;
  const changed = () => {
    if (queued) return;
    queued = true;
    queueMicrotask(() => {
      queued = false;
      callback();
    });
  };
  for (const name of names) model.on(`change:${name}`, changed);
  callback();
  return () => names.forEach((name) => model.off(`change:${name}`, changed));
}

/** A copy of the bytes: a view into a kernel message need not be aligned for a typed array. */
export function bytesOf(view: DataView): ArrayBuffer {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice().buffer;
}
