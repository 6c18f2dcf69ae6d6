// One specimen: its frames and its cells, which are in pre-order, so that a clone is a range of numbers.
"use strict";

/** Alike in any letter case, and in both spellings of Conklin's names: A7.4 and a7.0004_. */
const nameKey = (name) => name.toLowerCase().replace(/^([ab]\d+\.)0*(\d+)(?:_|(\*))?$/, "$1$2$3");

const SURE = 0.5; // a match counts from this probability up

class Specimen {
  static opened = new WeakMap();

  static async open({ specimens, served, editable, commit }, number) {
    const entry = { ...specimens[number], number, served, commit: editable ? commit : "" };
    const about = await load(`${number}/specimen`, entry.commit);
    if (!this.opened.has(about)) this.opened.set(about, new Specimen(entry, about));
    return this.opened.get(about);
  }

  constructor(entry, about) {
    Object.assign(this, entry, about, { size: about.cells.parent.length });
    this.names = new Map(about.cells.names.map((name, at) => [about.cells.named[at], name]));
  }

  load(file) {
    return load(`${this.number}/${file}`, this.commit);
  }

  post(action, body, options = {}) {
    return post(action, { name: this.name, commit: this.commit, ...options }, body);
  }

  /** The file of one of its `annotations` or `differences`, if it has that. */
  async listed(kind, name) {
    return this[kind].includes(name) ? this.load(`${kind}-${this[kind].indexOf(name)}`) : null;
  }

  /** A gene's file, of the first of these kinds that the specimen has. */
  async gene(name, kinds = ["inferred", "measured"]) {
    const kind = kinds.find((kind) => this.genes[kind].includes(name));
    return kind && this.load(`${kind}-${this.genes[kind].indexOf(name)}`);
  }

  get geneNames() {
    return [...new Set([...this.genes.inferred, ...this.genes.measured])];
  }

  label(cell) {
    return this.names.has(cell) ? this.names.get(cell) + (this.cells.guessed[cell] ? "?" : "") : `#${cell}`;
  }

  /** The cell that a name or `#number` means, or -1. An exact name goes before one in other letter case. */
  find(text) {
    if (!text) return -1;
    const { names, named } = this.cells;
    const lower = nameKey(text.trim());
    const at = names.includes(text) ? names.indexOf(text) : names.findIndex((name) => nameKey(name) === lower);
    const number = Number(/^#?(\d+)$/.exec(lower)?.[1]);
    return at >= 0 ? named[at] : number < this.size ? number : -1;
  }

  /** What the address calls a cell. Numbers change with the tree, so a name is better. */
  key(cell) {
    return this.find(this.names.get(cell)) === cell ? this.names.get(cell) : `#${cell}`;
  }

  ancestors(cell) {
    const found = [];
    while ((cell = this.cells.parent[cell]) >= 0) found.push(cell);
    return found.reverse();
  }

  /** Whether one cell is the other, or above or below it. */
  related(a, b) {
    return Math.min(a, b) >= 0 && Math.max(a, b) < this.cells.end[Math.min(a, b)];
  }

  time(index) {
    return `${figure(this.times[index])} ${this.timeUnit}`;
  }
}
