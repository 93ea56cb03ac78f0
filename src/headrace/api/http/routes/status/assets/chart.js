// A card with one metric and its recent history. Hovering over the plot shows an earlier value.

import { element, setText } from "./dom.js";
import { duration } from "./format.js";
import { paint } from "./lists.js";

const SHORTEST_SPAN = 30; // seconds

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// A round number that is at least `value`.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// Splits the points that have a value into runs without gaps.
function unbrokenRuns(points, key) {
  const found = [[]];
  for (const point of points) {
    const known = Number.isFinite(point[key]);
    if (point.afterGap || !known) found.push([]);
    if (known) found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

export class Chart {
  #spec;
  #points = [];
  #pointer = null; // from 0 to 1 across the plot
  #texts = {
    when: element("span", "note"),
    value: element("b"),
    caption: element("p", "note"),
    top: element("span", "top"),
  };
  #cursor = svg("line", { class: "cursor", y2: 100 });
  #series;

  // `series` maps a point's keys to colours, and its first key gives the headline value. The y axis reaches at least
  // `minTop`.
  constructor(spec) {
    const { when, value, caption, top } = this.#texts;
    const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
    this.#spec = spec;
    this.#series = Object.entries(spec.series).map(([key, colour]) => {
      const [area, line] = ["area", "line"].map((name) => plot.appendChild(svg("path", { class: name })));
      for (const path of [area, line]) paint(path, colour);
      return { key, area, line };
    });
    plot.append(this.#cursor);
    top.ariaHidden = "true";
    const heading = element("header", "", element("h2", "", spec.title), when);
    const figure = element("p", "figure", value, ` ${spec.unit}`);
    this.card = element("article", "card chart", heading, figure, caption, element("div", "plot", top, plot));
    plot.addEventListener("pointermove", (event) => {
      const box = plot.getBoundingClientRect();
      this.#point((event.clientX - box.left) / box.width);
    });
    plot.addEventListener("pointerleave", () => this.#point(null));
  }

  show(points) {
    this.#points = points;
    const values = this.#series.flatMap(({ key }) => points.map((point) => point[key])).filter(Number.isFinite);
    const top = ceiling(Math.max(this.#spec.minTop, ...values));
    setText(this.#texts.top, this.#spec.format(top));
    for (const [index, { key, area, line }] of this.#series.entries()) {
      const place = (point) => [this.#x(point), 100 - (100 * point[key]) / top];
      const worthDrawing = index === 0 || points.some((point) => point[key]);
      const runs = worthDrawing ? unbrokenRuns(points, key).map((run) => run.map(place)) : [];
      line.setAttribute("d", runs.map((run) => `M${run[0]}L${run.join(" ")}`).join(""));
      area.setAttribute("d", runs.map((run) => `M${run[0][0]},100L${run.join(" ")}V100Z`).join(""));
    }
    this.#point(this.#pointer);
  }

  get #span() {
    return Math.max(SHORTEST_SPAN, this.#points.at(-1).at - this.#points[0].at);
  }

  #x(point) {
    return 100 - (100 * (this.#points.at(-1).at - point.at)) / this.#span;
  }

  #point(pointer) {
    this.#pointer = pointer;
    const last = this.#points.at(-1);
    if (!last) return;
    const point = (pointer !== null && this.#points.find((each) => this.#x(each) >= 100 * pointer)) || last;
    const { when, value, caption } = this.#texts;
    setText(when, point === last ? `last ${Math.round(this.#span)} s` : `${duration(last.at - point.at)} ago`);
    setText(value, this.#spec.format(point[this.#series[0].key]));
    setText(caption, this.#spec.caption(point));
    this.#cursor.setAttribute("visibility", point === last ? "hidden" : "visible");
    for (const end of ["x1", "x2"]) this.#cursor.setAttribute(end, this.#x(point));
  }
}
