// Small helpers. Users' text enters the page only as text nodes and attribute values, through these.
"use strict";

const $ = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function tell(message) {
  $("message").textContent = message;
  $("message").hidden = !message;
}

/** The properties that make an element act as a button. */
const pressable = (act) => ({ tabIndex: 0, onclick: act, onkeydown: ({ key }) => key === "Enter" && act() });

const isTyping = ({ target }) => target.matches("textarea, select, input:not([type=checkbox], [type=range])");

/** Clears a canvas, and gives a pen that draws on it in CSS pixels. */
function penOf(canvas, pixelRatio) {
  Object.assign(canvas, { width: canvas.clientWidth * pixelRatio, height: canvas.clientHeight * pixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(pixelRatio, pixelRatio);
  return pen;
}

/** Words with a halo, unless they would cover some in `taken`. `align` is the share of them that is left of x. */
function write(pen, text, x, y, { font = "10px", ink = "#1f2530", halo = "white", align = 0, taken = [] } = {}) {
  Object.assign(pen, { font: `${font} ${FONT}`, fillStyle: ink, strokeStyle: halo, lineWidth: 2.5, lineJoin: "round" });
  const { width } = pen.measureText(text);
  x = clamp(x - align * width, 0, pen.canvas.clientWidth - width);
  if (taken.some((box) => Math.abs(box.y - y) < 10 && box.x < x + width && x < box.x + box.width)) return false;
  pen.strokeText(text, x, y);
  pen.fillText(text, x, y);
  return taken.push({ x, y, width }) > 0;
}

const FONT = getComputedStyle(document.body).fontFamily;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

const range = (start, stop) => Array.from({ length: stop - start }, (_, at) => start + at);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

const figure = (value) =>
  (Math.abs(value) >= 100 ? Math.round(value) : +value.toPrecision(3)).toLocaleString("en", {
    maximumSignificantDigits: 15,
  });

/** The greatest of 1, 2, 5, 10, 20 and so on that is at most a value. */
function roundStep(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([5, 2].find((step) => step * power <= value) ?? 1);
}

/** About so many round values, or more, from low to high. */
function ticks(low, high, count) {
  const step = roundStep((high - low) / count);
  return range(Math.ceil(low / step), Math.floor(high / step) + 1).map((at) => at * step);
}

/** The index of the value that is nearest to a wanted one. */
const nearest = (values, wanted) =>
  values.reduce((best, value, index) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best), 0);
