// One line chart, drawn by uPlot. It follows the theme and the text size, and has its data as text.

import { fill, h, table } from "./dom.js";

const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]]; // so that lines differ by more than colour
const COLOURS = 5;
const MAX_TABLE_ROWS = 30;

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const rem = () => parseFloat(getComputedStyle(document.documentElement).fontSize);
const font = (scale = 1) => `${Math.round(0.75 * rem() * scale)}px ${theme("font")}`;

const stroke = (n) =>
  h(`span.stroke.dash-${n % DASHES.length}`, { style: { color: `var(--series-${n % COLOURS})` } });

export class Chart {
  #holder = h(".plot", { role: "img" });
  #readout = h("p.note.line.readout", { "aria-hidden": "true" });
  #table = h("div");
  #summary = h("summary", {}, "As a table");
  #details = h("details", { ontoggle: () => this.#tabulate() }, this.#summary, this.#table);
  #plot = null;
  #data = [];
  #marks = [];

  /**
   * `x` and `y` each have a `format` for values and a `tick` for the axis; `x` also has a `label`.
   * `style` is "lines", "both" or "points".
   */
  constructor(title, { x, y, series, style = "lines" }) {
    Object.assign(this, { title, x, y, series, style });
    const key = series.map((label, n) => h("li", {}, stroke(n), label));
    const legend = series.length > 1 && h("ul.legend", {}, key);
    const caption = h("figcaption.split", {}, h("h3", {}, title), legend);
    this.element = h("figure", {}, caption, this.#holder, this.#readout, this.#details);

    const scheme = matchMedia("(prefers-color-scheme: dark)");
    const rebuild = () => {
      this.#plot?.destroy();
      this.#plot = this.#holder.clientWidth ? this.#build() : null;
      if (this.element.isConnected) return;
      observer.disconnect();
      scheme.removeEventListener("change", rebuild);
    };
    const observer = new ResizeObserver(() => requestAnimationFrame(rebuild));
    observer.observe(this.#holder);
    scheme.addEventListener("change", rebuild);
  }

  /**
   * `data` is the x values in order, and then each series. A mark has a `label`, and an `x`, a `y`
   * or both: a vertical line, a horizontal one, or a point's name.
   */
  show(data, marks = []) {
    [this.#data, this.#marks] = [data, marks];
    const ranges = this.series.map((label, n) => {
      const values = data[n + 1].filter((value) => value != null);
      const [least, most] = [Math.min(...values), Math.max(...values)].map((v) => this.y.format(v));
      return values.length ? `${label} from ${least} to ${most}` : `${label} unknown`;
    });
    this.#holder.ariaLabel = `${this.title}: ${[...ranges, ...marks.map((m) => m.label)].join("; ")}.`;
    this.#plot?.setData(data);
    this.#read(null);
    this.#tabulate();
    return this;
  }

  #build() {
    const highest = (axis, most) =>
      Math.max(most ?? 0, ...this.#marks.map((mark) => mark[axis] ?? 0));
    const fromZero = (axis) => (_, __, most) => [0, 1.12 * highest(axis, most) || 1];
    const axis = ({ tick }, more) => ({
      stroke: theme("muted"),
      font: font(),
      grid: { stroke: theme("grid"), width: 1 },
      ticks: { show: false },
      values: (_, values) => values.map((value) => tick(value)),
      ...more,
    });
    const line = (_, n) => ({
      stroke: theme(`series-${n % COLOURS}`),
      dash: DASHES[n % DASHES.length].map((length) => length * devicePixelRatio),
      width: 2,
      spanGaps: true,
      points: { show: this.style !== "lines", size: 7, fill: theme(`series-${n % COLOURS}`) },
      ...(this.style === "points" && { paths: () => null }),
    });
    const options = {
      width: this.#holder.clientWidth,
      height: this.#holder.clientHeight,
      padding: [0.6 * rem(), rem(), 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, ...(this.style !== "lines" && { range: fromZero("x") }) },
        y: { range: fromZero("y") },
      },
      axes: [
        axis(this.x, { size: 1.6 * rem(), space: 4 * rem() }),
        axis(this.y, { size: 3.6 * rem(), space: 2.2 * rem() }),
      ],
      series: [{}, ...this.series.map(line)],
      hooks: {
        draw: [(plot) => drawMarks(plot, this.#marks)],
        setCursor: [(plot) => this.#read(plot.cursor.idx)],
      },
    };
    return new uPlot(options, this.#data, this.#holder);
  }

  #row(index) {
    const [at, ...values] = this.#data.map((column) => column[index]);
    return [this.x.format(at), ...values.map((value) => this.y.format(value))];
  }

  /** Under the chart: the values at the pointer, or else what the axis is. */
  #read(index) {
    if (index == null || index >= this.#data[0].length) return fill(this.#readout, this.x.label);
    const [at, ...values] = this.#row(index);
    const named = values.map((text, n) => `${this.series[n]} ${text}`);
    fill(this.#readout, `${at}: ${named.join(", ")}`);
  }

  #tabulate() {
    if (!this.#details.open) return;
    const { length } = this.#data[0];
    const stride = Math.ceil(length / MAX_TABLE_ROWS);
    const indexes = [...Array(length).keys()].filter((n) => (length - 1 - n) % stride === 0);
    const rows = indexes.map((n) => this.#row(n));
    fill(this.#table, table([this.x.label, ...this.series], rows));
  }
}

function drawMarks(plot, marks) {
  const taken = []; // where labels are, so that the next can step out of their way
  for (const mark of marks) drawMark(plot, mark, taken);
}

function drawMark(plot, { x, y, label }, taken) {
  const { ctx, bbox } = plot;
  const [pad, right] = [5 * devicePixelRatio, bbox.left + bbox.width];
  const left = x == null ? bbox.left : plot.valToPos(x, "x", true);
  const top = y == null ? bbox.top : plot.valToPos(y, "y", true);
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = theme("ink");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([pad / 2, pad / 2]);
  ctx.beginPath();
  ctx.moveTo(left, top);
  if (x == null) ctx.lineTo(right, top);
  if (y == null) ctx.lineTo(left, bbox.top + bbox.height);
  ctx.stroke();
  ctx.font = font(devicePixelRatio);
  const [width, height] = [ctx.measureText(label).width, 0.85 * rem() * devicePixelRatio];
  const from = left + pad + width < right ? left + pad : left - pad - width;
  const box = { from, to: from + width, foot: y == null ? top + height : top - pad / 2 };
  const meets = (other) =>
    other.from < box.to && box.from < other.to && Math.abs(other.foot - box.foot) < height - 1;
  const step = box.foot > bbox.top + bbox.height / 2 ? -height : height;
  while (taken.some(meets)) box.foot += step;
  taken.push(box);
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.fillText(label, box.from, box.foot);
  ctx.restore();
}
