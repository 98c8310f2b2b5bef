// Plays a run's steps: the controls, and where the cursor is. `lanes` and `panel` do the drawing.

import { sourceBadge } from "./about.js";
import { button, choices, fill, h, menu } from "./dom.js";
import { Lanes, legend } from "./lanes.js";
import { stepPanel } from "./panel.js";
import { eventsOf, search, timelineOf } from "./timeline.js";
import { count, plural } from "./words.js";

const SPEEDS = [1, 5, 20, 100]; // steps a second
const WIDTHS = [20, 200, 2000]; // steps in view
const MAX_FRAMES_PER_SECOND = 20;
const MAX_ROWS_HIGH = 14;
const LINGER_MS = 700; // on a preemption, while playing
const KEYS = [
  ["Space", "play or pause"],
  ["← →", "a step, or ten with Shift"],
  ["P N", "previous or next event"],
  ["Home End", "first or last"],
  ["R", "from the start"],
];

export class Player {
  #index = 0;
  #timer = null;
  #byTime = false;
  #lanes = new Lanes((index) => this.#jump(index));
  #panel = h(".panel", { role: "group", "aria-label": "This step", "aria-live": "polite" });
  #badge = h("span");
  #legend = h("div");
  #menus = h(".menus");
  #events = {};
  #sought = "event";
  #kinds = h("span");
  #seekers = [
    [-1, "«", "Previous event"],
    [1, "»", "Next event"],
  ].map(([way, sign, name]) =>
    Object.assign(button(sign, () => this.#jumpToEvent(way)), { ariaLabel: name, title: name }),
  );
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
    const keys = KEYS.map(([names, does]) => h("li", {}, h("kbd", {}, names), does));
    this.element = h(
      "section.card.player",
      { "aria-label": "Player", tabindex: -1, onpress: (event) => this.#press(event) },
      h("header", {}, h("h2", {}, "Step by step"), this.#badge, menus),
      h(
        ".transport",
        {},
        this.#play,
        button("Back", () => this.#jump(this.#index - 1)),
        button("Next", () => this.#jump(this.#index + 1)),
        button("Replay", () => this.#replay()),
        this.#slider,
        h(".seek", {}, this.#seekers[0], this.#kinds, this.#seekers[1]),
      ),
      this.#lanes.element,
      this.#legend,
      this.#panel,
      h("ul.legend.keys", { "aria-label": "Keys" }, keys),
    );
  }

  /** Shows a run that has steps, paused at one of them. A live server's opens on its latest. */
  load(run, index = run.source === "live" ? run.steps.length - 1 : 0) {
    this.#pause();
    this.timeline = timelineOf(run);
    const [steps, rows] = [run.steps.length, this.timeline.rows.length];
    const widths = WIDTHS.filter((width) => width < steps);
    if (steps <= WIDTHS.at(-1)) widths.push(steps);
    this.width = rows <= 100 && run.source !== "live" ? widths.at(-1) : Math.min(steps, WIDTHS[1]);
    this.speed = SPEEDS.find((speed) => steps / speed <= 20) ?? SPEEDS[2];
    const zooms = widths.map((n) => [n, n === steps ? "All steps" : plural(n, "step")]);
    const zoom = menu("Steps in view", zooms, this.width, (width) => {
      this.width = width;
      this.#show(this.#index, true);
    });
    const paces = SPEEDS.map((speed) => [speed, `${speed} a second`]);
    const pace = menu("Speed", paces, this.speed, (speed) => (this.speed = speed));
    fill(this.#menus, zoom, pace);
    this.#events = eventsOf(this.timeline);
    const kinds = Object.keys(this.#events).filter((kind) => this.#events[kind].length);
    if (!kinds.includes(this.#sought)) this.#sought = "event";
    const names = kinds.map((kind) => [kind, kind]);
    const seek = (kind) => {
      this.#sought = kind;
      this.#show(this.#index);
    };
    fill(this.#kinds, menu("Jump to", names, this.#sought, seek));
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
    this.#seekers.forEach((each, n) => {
      each.ariaDisabled = this.#nearest(n ? 1 : -1) === undefined || null;
    });
    this.#slider.value = index + 1;
    this.#slider.ariaValueText = `Step ${count(index + 1)} of ${count(this.#last + 1)}`;
    fill(this.#panel, stepPanel(this.timeline, index));
  }

  #jump(index) {
    this.#pause();
    this.#show(index);
  }

  #nearest(direction, kind = this.#sought) {
    return neighbour(this.#events[kind], this.#index, direction);
  }

  #jumpToEvent(direction) {
    this.#jump(this.#nearest(direction) ?? this.#index);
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
    // Play never skips a preemption, and lingers on one unless it has only just shown another.
    const next = Math.min(this.#index + stride, this.#nearest(1, "preemption") ?? Infinity);
    const sinceOne = this.#index - (this.#nearest(-1, "preemption") ?? -Infinity);
    const lingers = this.timeline.steps[this.#index].preempted.length && sinceOne > this.speed;
    const advance = () => {
      this.#show(next);
      const isInSight = this.element.offsetParent !== null;
      if (this.#index < this.#last && isInSight) this.#resume();
      else this.#pause();
    };
    this.#timer = setTimeout(advance, Math.max(lingers && LINGER_MS, (1000 * stride) / this.speed));
  }

  #pause() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#play.textContent = "Play";
    this.#panel.ariaLive = "polite";
  }

  /** `keys.js` sends every key, and learns from the event whether it was one of these. */
  #press(event) {
    const { key, shiftKey } = event.detail;
    const stride = shiftKey ? 10 : 1;
    const action = {
      " ": () => this.#toggle(),
      arrowleft: () => this.#jump(this.#index - stride),
      arrowright: () => this.#jump(this.#index + stride),
      home: () => this.#jump(0),
      end: () => this.#jump(this.#last),
      n: () => this.#jumpToEvent(1),
      p: () => this.#jumpToEvent(-1),
      r: () => this.#replay(),
    }[key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

/** The first of some sorted steps after `index`, or with a `direction` of -1 the last before it. */
function neighbour(steps, index, direction) {
  const after = search(steps.length, (n) => steps[n] > (direction > 0 ? index : index - 1));
  return steps[direction > 0 ? after : after - 1];
}
