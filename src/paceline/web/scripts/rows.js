// Rows that come and go, but hold still while the pointer is over them, so that a click lands on
// the row that it was aimed at.

import { fill } from "./dom.js";

export class SteadyRows {
  isHeld = false;
  #parent;
  #rows = new Map(); // by id, in the order shown

  /** The rows are children of `parent`, and are held while the pointer is in `area`. */
  constructor(parent, area) {
    this.#parent = parent;
    area?.addEventListener("pointerenter", () => (this.isHeld = true));
    area?.addEventListener("pointerleave", () => (this.isHeld = false));
  }

  /** Which of `ids` to show, and in what order. While held, nobody leaves and newcomers go last. */
  order(ids, most) {
    return [...new Set([...(this.isHeld ? this.#rows.keys() : []), ...ids])].slice(0, most);
  }

  /**
   * `rows` are [id, element] pairs, as `order` gave them. A held row keeps its first cell, since a
   * browser drops a click whose button is replaced between the press and the release.
   */
  show(rows) {
    if (!this.isHeld) {
      this.#rows = new Map(rows);
      return fill(this.#parent, [...this.#rows.values()]);
    }
    for (const [id, fresh] of rows) {
      const old = this.#rows.get(id);
      if (old) {
        const [, ...cells] = fresh.children;
        cells.forEach((cell, n) => old.children[n + 1].replaceWith(cell));
      } else {
        this.#rows.set(id, this.#parent.appendChild(fresh));
      }
    }
  }
}
