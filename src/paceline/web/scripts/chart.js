// One line chart, drawn by uPlot. It follows the theme and the text size, and has its data as text.

import { fill, h, table } from "./dom.js";

const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]]; // so that lines differ by more than colour
const COLOURS = 5;
const MAX_TABLE_ROWS = 30;

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const rem = () => parseFloat(getComputedStyle(document.documentElement).fontSize);
const font = (scale = 1) => `${Math.round(0.75 * rem() * scale)}px ${theme("font")}`;

const stroke = (n, style) =>
  h(style === "points" ? "span.dot" : `span.stroke.dash-${n % DASHES.length}`, {
    style: { color: `var(--series-${n % COLOURS})` },
  });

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
    const key = series.map((label, n) => h("li", {}, stroke(n, style), label));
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
   * or both: a vertical line, a horizontal one, or the name of a point of its `series`.
   */
  show(data, marks = []) {
    [this.#data, this.#marks] = [data, marks];
    const ranges = this.series.map((label, n) => {
      const values = data[n + 1].filter((value) => value != null);
      const [least, most] = [Math.min(...values), Math.max(...values)].map((v) => this.y.format(v));
      if (least === most) return `${label} ${least}`;
      return values.length ? `${label} from ${least} to ${most}` : `${label} unknown`;
    });
    const lines = marks.filter((mark) => mark.series == null).map((mark) => mark.label);
    this.#holder.ariaLabel = `${this.title}: ${[...ranges, ...lines].join("; ")}.`;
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
      points: { show: this.style !== "lines", size: this.style === "points" ? 10 : 7, fill: theme(`series-${n % COLOURS}`) },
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
    const named = values
      .map((text, n) => `${this.series[n]} ${text}`)
      .filter((_, n) => this.#data[n + 1][index] != null);
    fill(this.#readout, `${at}: ${named.join(", ")}`);
  }

  #tabulate() {
    if (!this.#details.open) return;
    if (this.style === "points") {
      const points = this.#marks.filter((mark) => mark.series != null);
      const rows = points.map(({ x, y, label }) => [label, this.x.format(x), this.y.format(y)]);
      return fill(this.#table, table(["Run", "Served a second", this.title], rows));
    }
    const { length } = this.#data[0];
    const stride = Math.ceil(length / MAX_TABLE_ROWS);
    const indexes = [...Array(length).keys()].filter((n) => (length - 1 - n) % stride === 0);
    const rows = indexes.map((n) => this.#row(n));
    fill(this.#table, table([this.x.label, ...this.series], rows));
  }
}

function drawMarks(plot, marks) {
  const reach = 6 * devicePixelRatio;
  const at = ({ x, y }) => ({
    left: x == null ? plot.bbox.left : plot.valToPos(x, "x", true),
    top: y == null ? plot.bbox.top : plot.valToPos(y, "y", true),
  });
  // Where points and labels are, so that the next label can step out of their way.
  const taken = marks
    .filter((mark) => mark.series != null)
    .map(at)
    .map(({ left, top }) => ({ from: left - reach, to: left + reach, foot: top + reach }));
  // Names step towards the middle, so those nearest an edge go first, and all keep their order.
  const inward = (mark) =>
    mark.series == null ? -1e6 : -Math.abs(at(mark).top - plot.bbox.top - plot.bbox.height / 2);
  for (const mark of marks.toSorted((a, b) => inward(a) - inward(b)))
    drawMark(plot, mark, at(mark), taken);
}

function drawMark({ ctx, bbox }, { x, y, label, series }, { left, top }, taken) {
  const isPoint = series != null;
  const [pad, right] = [(isPoint ? 16 : 5) * devicePixelRatio, bbox.left + bbox.width];
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = theme(isPoint ? `series-${series % COLOURS}` : "ink");
  ctx.lineWidth = devicePixelRatio;
  ctx.font = font(devicePixelRatio);
  const [width, height] = [ctx.measureText(label).width, 0.85 * rem() * devicePixelRatio];
  const isAfter = left + pad + width < right;
  const from = isAfter ? left + pad : Math.max(bbox.left, left - pad - width);
  const foot = isPoint ? top + height / 2 : y == null ? top + height : top - pad / 2;
  const box = { from, to: from + width, foot };
  const meets = (other) =>
    other.from < box.to && box.from < other.to && Math.abs(other.foot - box.foot) < height - 1;
  const step = box.foot > bbox.top + bbox.height / 2 ? -height : height;
  while (taken.some(meets)) box.foot += step;
  taken.push(box);
  ctx.beginPath();
  ctx.moveTo(left, top);
  // A line joins a point to its name, since names that step aside would else swap owners.
  if (isPoint) ctx.lineTo(isAfter ? box.from - 2 : box.to + 2, box.foot - height / 2);
  else {
    ctx.setLineDash([pad / 2, pad / 2]);
    ctx.lineTo(x == null ? right : left, x == null ? top : bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.textAlign = "left";
  ctx.textBaseline = "bottom";
  ctx.fillText(label, box.from, box.foot);
  ctx.restore();
}
