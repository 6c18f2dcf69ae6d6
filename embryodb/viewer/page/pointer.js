// Dragging, clicking, hovering and the wheel, on the embryo and on the tree.
"use strict";

const CLICK_SLACK = 4; // CSS pixels
const TURN = 0.008; // radians for each CSS pixel

function watchPointer(canvas, { drag, click, name, zoom }) {
  let press = null;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    press = { x: event.offsetX, y: event.offsetY };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const [x, y] = [event.offsetX, event.offsetY];
    const label = press ? null : name(x, y);
    Object.assign($("tip"), { hidden: !label, textContent: label });
    Object.assign($("tip").style, { left: `${event.clientX + 12}px`, top: `${event.clientY + 12}px` });
    if (!press || (!press.dragged && Math.hypot(x - press.x, y - press.y) < CLICK_SLACK)) return;
    drag(x - press.x, y - press.y, event.shiftKey || event.buttons > 1);
    press = { x, y, dragged: true };
  };
  canvas.onpointerup = (event) => {
    if (press && !press.dragged && event.button === 0) click(event.offsetX, event.offsetY);
    press = null;
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    press = null;
    $("tip").hidden = true;
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    zoom(Math.exp(-clamp(event.deltaY, -120, 120) / 500), event.offsetY);
  };
}

function watchStage(stage) {
  watchPointer(stage.canvas, {
    drag(right, down, shifting) {
      const { turn, across, up } = stage.camera;
      if (shifting) return stage.move({ across: across - right * stage.pixel, up: up + down * stage.pixel });
      const axis = new THREE.Vector3(down, right, 0).normalize();
      stage.move({
        turn: turn.multiply(new THREE.Quaternion().setFromAxisAngle(axis, -TURN * Math.hypot(right, down))),
      });
    },
    click(x, y) {
      const { main, reference } = page.moment;
      const { side = main, cell = -1 } = stage.pick(x, y, true) ?? {};
      if (side === main) return choose(cell);
      const common = reference ? side.common(cell) : -1;
      const own = main.matches ? main.matches.cell.findIndex((_, one) => main.common(one) === common) : common;
      if (common >= 0 && own >= 0) choose(own);
      else tell(`${side.specimen.label(cell)} has no match in ${main.specimen.name}.`);
    },
    name(x, y) {
      const hit = stage.pick(x, y, false);
      return hit?.side.specimen.label(hit.cell);
    },
    zoom: (factor) => stage.move({ zoom: stage.camera.zoom * factor }),
  });
}

function watchTree(tree) {
  watchPointer(tree.canvas, {
    drag: (_, down) => tree.zoom(1, 0, -down),
    click: (x, y) => choose(tree.pick(x, y), tree.indexAt(x)),
    name(x, y) {
      const cell = tree.pick(x, y);
      return cell >= 0 && page.moment.main.specimen.label(cell);
    },
    zoom: (factor, y) => tree.zoom(factor, y, 0),
  });
}
