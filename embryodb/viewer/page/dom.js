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

/** The index of the value that is nearest to a wanted one. */
const nearest = (values, wanted) =>
  values.reduce((best, value, index) => (Math.abs(value - wanted) < Math.abs(values[best] - wanted) ? index : best), 0);
