// The whole view, kept after the # of the address. What is not set there has a default.
"use strict";

// Settings that change by degrees. A change of any other is a step that Back returns from.
const GRADUAL = new Set("frame camera tree size gain x y z at field black white trail".split(" "));

const view = {
  settings: new URLSearchParams(),

  readAddress() {
    clearTimeout(this.timer);
    this.settings = new URLSearchParams(location.hash.slice(1));
  },

  get address() {
    return `#${String(this.settings).replaceAll("%2C", ",")}`;
  },

  /** Browsers refuse to change the address very often, so a drag or a movie is written now and then. */
  writeAddress() {
    const write = () => history.replaceState(null, "", this.address);
    clearTimeout(this.timer);
    this.burst = Date.now() - this.written < 300 ? this.burst + 1 : 0;
    this.written = Date.now();
    if (this.burst < 10) write();
    else this.timer = setTimeout(write, 300);
  },

  /** Change some settings, as a `step` or not. A list is several values, and null is the default. */
  set(changes, step = false) {
    const before = this.address;
    const steady = () => String([...this.settings].filter(([key]) => !GRADUAL.has(key)).sort());
    const was = steady();
    for (const [key, value] of Object.entries(changes)) {
      this.settings.delete(key);
      for (const one of [value ?? []].flat()) this.settings.append(key, one);
    }
    if (!step || steady() === was) return this.writeAddress();
    clearTimeout(this.timer);
    history.replaceState(null, "", before);
    history.pushState(null, "", this.address);
  },

  text(key) {
    return this.settings.get(key);
  },

  /** The setting if it is one of the choices, and else the first choice. */
  choice(key, choices) {
    return choices.includes(this.text(key)) ? this.text(key) : choices[0];
  },

  number(key, usual, low = -Infinity, high = Infinity) {
    return clamp(this.numbers(key, [usual])[0], low, high);
  },

  numbers(key, usual) {
    const values = this.text(key)?.split(",").map(parseFloat);
    return values?.length === usual.length && values.every(Number.isFinite) ? values : usual;
  },

  setNumbers(key, values) {
    this.set({ [key]: values.map((value) => +value.toFixed(4)).join() });
  },
};
