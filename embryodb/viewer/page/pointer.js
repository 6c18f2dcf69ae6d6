// Dragging, pinching, clicking, hovering and the wheel, on the embryo, the tree and the planes.
"use strict";

const CLICK_SLACK = 4; // CSS pixels
const TURN = 0.008; // radians for each CSS pixel

/** Two fingers zoom, and move as a Shift-drag does. Without `scroll`, the wheel zooms. */
function watchPointer(canvas, { drag, click, name, zoom, scroll }) {
  const presses = new Map();
  let dragged = false;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    dragged = presses.size > 0;
    presses.set(event.pointerId, [event.offsetX, event.offsetY]);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const [x, y] = [event.offsetX, event.offsetY];
    const label = presses.size ? null : name(x, y);
    Object.assign($("tip"), { hidden: !label, textContent: label });
    Object.assign($("tip").style, { left: `${event.clientX + 12}px`, top: `${event.clientY + 12}px` });
    const press = presses.get(event.pointerId);
    if (!press || (!dragged && Math.hypot(x - press[0], y - press[1]) < CLICK_SLACK)) return;
    const other = [...presses.values()].find((one) => one !== press);
    const apart = (from) => Math.hypot(from[0] - other[0], from[1] - other[1]) || 1;
    if (other) zoom(apart([x, y]) / apart(press), (y + other[1]) / 2);
    const share = other ? 0.5 : 1;
    drag(share * (x - press[0]), share * (y - press[1]), Boolean(other) || event.shiftKey || event.buttons > 1);
    presses.set(event.pointerId, [x, y]);
    dragged = true;
  };
  canvas.onpointerup = (event) => {
    if (presses.delete(event.pointerId) && !dragged && event.button === 0)
      click(event.offsetX, event.offsetY, event.shiftKey);
  };
  canvas.onpointerleave = canvas.onpointercancel = (event) => {
    presses.delete(event.pointerId);
    $("tip").hidden = true;
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (scroll && !event.ctrlKey) scroll(Math.sign(event.deltaY));
    else zoom(Math.exp(-clamp(event.deltaY, -120, 120) / 500), event.offsetY);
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
    click(x, y, also) {
      const { main } = page.display;
      const { side = main, at = -1 } = stage.pick(x, y, true) ?? {};
      if (side === main && at >= 0 && pickedForEdit(main.frame.row[at])) return;
      const cell = side.frame.cell[at] ?? -1;
      const own = side === main ? cell : counterpart(side, cell, page.display);
      if (own < 0 && cell >= 0) tell(`${side.specimen.label(cell)} has no match in ${main.specimen.name}.`);
      else if (also) chooseAlso(own);
      else busy(() => choose(own).then(() => own >= 0 && page.tree.reveal(own)));
    },
    name(x, y) {
      const hit = stage.pick(x, y, false);
      return hit?.side.specimen.label(hit.side.frame.cell[hit.at]);
    },
    zoom: (factor) => stage.move({ zoom: stage.camera.zoom * factor }),
  });
}

function watchTree(tree) {
  watchPointer(tree.canvas, {
    drag: (_, down) => tree.zoom(1, 0, -down),
    click: (x, y, also) => (also ? chooseAlso(tree.pick(x, y)) : visit(tree.pick(x, y), tree.indexAt(x))),
    name(x, y) {
      const cell = tree.pick(x, y);
      return cell >= 0 && page.display.main.specimen.label(cell);
    },
    zoom: (factor, y) => tree.zoom(factor, y, 0),
  });
}

/** A click beside the nuclei moves the point in which the planes meet. */
function watchPlanes(planes) {
  for (const panel of planes.panels) {
    const [across, along] = axesOf(panel.axis);
    watchPointer(panel.canvas, {
      drag: (right, down) => planes.shift({ [across]: -right * panel.pixel, [along]: -down * panel.pixel }),
      click(x, y) {
        const at = panel.pick(x, y);
        if (at < 0) planes.shift(panel.positionAt(x, y).map((value, axis) => value - planes.point[axis]));
        else if (!pickedForEdit(panel.frame.row[at])) visit(panel.frame.cell[at], panel.index);
      },
      name(x, y) {
        const at = panel.pick(x, y);
        return at >= 0 && page.display.main.specimen.label(panel.frame.cell[at]);
      },
      zoom: (factor) => planes.zoom(factor),
      scroll: (count) => planes.step(panel.axis, count),
    });
  }
  $("plane").oninput = ({ target: { valueAsNumber: plane } }) =>
    plane >= 0 && planes.step(2, plane - planeAt(planes.grid, 2, planes.point[2]));
}
