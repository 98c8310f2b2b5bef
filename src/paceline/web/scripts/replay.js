// All that the server remembers of one model, held still.

import { button, fill, h, note, stack } from "./dom.js";
import { report } from "./report.js";
import { forModel, read } from "./server.js";

export class Replay {
  element = stack();
  #shown = null; // which launch and model
  #follower;

  constructor(follower) {
    this.#follower = follower;
  }

  /** The next poll takes a new picture. So does a restart, or another model. */
  open() {
    this.#shown = null;
  }

  async refresh(launch, model) {
    const wanted = JSON.stringify([launch, model.id]);
    if (this.#shown === wanted) return 0;
    const { body: run } = await read(forModel("run", model));
    if (!run.steps.length) {
      fill(this.element, h(".empty", {}, note(`${model.id} has run nothing yet.`)));
      return 0;
    }
    this.#shown = wanted;
    fill(this.element, report({ runs: [{ name: "The recent past", run }] }));
    const again = () => {
      this.open();
      this.#follower.wake();
    };
    const title = this.element.querySelector(".title");
    title.append(button("Refresh", again));
    title.after(this.element.querySelector(".player"));
    return 0;
  }
}
