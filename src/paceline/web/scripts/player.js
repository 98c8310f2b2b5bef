// Plays a run's steps: the controls, and where the cursor is. `lanes` and `panel` do the drawing.

import { sourceBadge } from "./about.js";
import { button, choices, fill, h, menu } from "./dom.js";
import { Lanes, legend } from "./lanes.js";
import { stepPanel } from "./panel.js";
import { timelineOf } from "./timeline.js";
import { count, plural } from "./words.js";

const SPEEDS = [1, 5, 20, 100]; // steps a second
const WIDTHS = [20, 200, 2000]; // steps in view
const MAX_FRAMES_PER_SECOND = 20;
const MAX_ROWS_HIGH = 14;

export class Player {
  #index = 0;
  #timer = null;
  #byTime = false;
  #lanes = new Lanes((index) => this.#jump(index));
  #panel = h(".panel", { role: "group", "aria-label": "This step", "aria-live": "polite" });
  #badge = h("span");
  #legend = h("div");
  #menus = h(".menus");
  #play = button("Play", () => this.#toggle(), ".primary.play");
  #slider = h("input", {
    type: "range",
    min: 1,
    "aria-label": "Step",
    oninput: () => this.#jump(this.#slider.valueAsNumber - 1),
  });

  constructor() {
    const axes = [
      [false, "Step order"],
      [true, "Elapsed time"],
    ];
    const axis = choices("Axis", axes, (byTime) => {
      this.#byTime = byTime;
      this.#show(this.#index, true);
    });
    const menus = h(".menus", {}, axis.element, this.#menus);
    this.element = h(
      "section.card.player",
      { "aria-label": "Player", onkeydown: (event) => this.#press(event) },
      h("header", {}, h("h2", {}, "Step by step"), this.#badge, menus),
      h(
        ".transport",
        {},
        this.#play,
        button("Back", () => this.#jump(this.#index - 1)),
        button("Next", () => this.#jump(this.#index + 1)),
        button("Replay", () => this.#replay()),
        this.#slider,
      ),
      this.#lanes.element,
      this.#legend,
      this.#panel,
    );
  }

  /** Shows a run that has steps, paused at one of them. */
  load(run, index = 0) {
    this.#pause();
    this.timeline = timelineOf(run);
    const [steps, rows] = [run.steps.length, this.timeline.rows.length];
    const widths = WIDTHS.filter((width) => width < steps);
    if (steps <= WIDTHS.at(-1)) widths.push(steps);
    this.width = rows <= 100 ? widths.at(-1) : Math.min(steps, WIDTHS[1]);
    this.speed = SPEEDS.find((speed) => steps / speed <= 20) ?? SPEEDS[2];
    const zooms = widths.map((n) => [n, n === steps ? "All steps" : plural(n, "step")]);
    const zoom = menu("Steps in view", zooms, this.width, (width) => {
      this.width = width;
      this.#show(this.#index, true);
    });
    const paces = SPEEDS.map((speed) => [speed, `${speed} a second`]);
    const pace = menu("Speed", paces, this.speed, (speed) => (this.speed = speed));
    fill(this.#menus, zoom, pace);
    fill(this.#badge, sourceBadge(run));
    fill(this.#legend, legend(run));
    this.#slider.max = steps;
    const letters = this.timeline.rows.reduce((most, row) => Math.max(most, row.name.length), 1);
    this.#lanes.setSize(Math.min(rows, MAX_ROWS_HIGH), letters);
    this.#show(index, true);
  }

  get #last() {
    return this.timeline.steps.length - 1;
  }

  /** The picture turns a page at a time, since one that slid would be hard to follow. */
  #show(wanted, redraw = false) {
    const index = (this.#index = Math.max(0, Math.min(wanted, this.#last)));
    const view = this.#lanes.view;
    if (redraw || index < view.from || index > view.to) {
      const from = Math.min(index - (index % this.width), this.#last + 1 - this.width);
      this.#lanes.draw(this.timeline, from, from + this.width - 1, this.#byTime);
    }
    this.#lanes.point(index);
    this.#slider.value = index + 1;
    this.#slider.ariaValueText = `Step ${count(index + 1)} of ${count(this.#last + 1)}`;
    fill(this.#panel, stepPanel(this.timeline, index));
  }

  #jump(index) {
    this.#pause();
    this.#show(index);
  }

  #toggle() {
    if (this.#timer) this.#pause();
    else if (this.#index === this.#last) this.#replay();
    else this.#resume();
  }

  #replay() {
    this.#jump(0);
    this.#resume();
  }

  #resume() {
    this.#play.textContent = "Pause";
    this.#panel.ariaLive = "off"; // a screen reader could not keep up
    const stride = Math.ceil(this.speed / MAX_FRAMES_PER_SECOND);
    const advance = () => {
      this.#show(this.#index + stride);
      const isInSight = this.element.offsetParent !== null;
      if (this.#index < this.#last && isInSight) this.#resume();
      else this.#pause();
    };
    this.#timer = setTimeout(advance, (1000 * stride) / this.speed);
  }

  #pause() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#play.textContent = "Play";
    this.#panel.ariaLive = "polite";
  }

  #press(event) {
    const { key, target } = event;
    const clicks = key === " " && target.matches("button");
    const hasOwnKeys = clicks || target.matches("select, [type=radio]");
    if (hasOwnKeys || event.altKey || event.ctrlKey || event.metaKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      " ": () => this.#toggle(),
      ArrowLeft: () => this.#jump(this.#index - stride),
      ArrowRight: () => this.#jump(this.#index + stride),
      Home: () => this.#jump(0),
      End: () => this.#jump(this.#last),
      r: () => this.#replay(),
    }[key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
