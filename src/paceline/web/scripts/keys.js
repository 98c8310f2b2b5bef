// Sends keys to the player in sight, wherever the focus is, unless a control needs them.

const CONTROLS = "a, button, input, select, summary";
const SCROLLING = [" ", "Home", "End"];

// Someone who clicked a link or dragged a slider is done with it. Someone who tabbed to it is not.
let clicked = null;

export function listenForKeys() {
  addEventListener("pointerdown", ({ target }) => {
    clicked = target.closest("label")?.control ?? target.closest(CONTROLS);
  });
  addEventListener("keydown", sendToPlayer);
}

function sendToPlayer(event) {
  const { key, target } = event;
  if (key === "Tab") clicked = null;
  if (event.altKey || event.ctrlKey || event.metaKey || needsKey(target, key)) return;
  const player = [...document.querySelectorAll(".player")].find((each) => each.offsetParent);
  if (!player || (SCROLLING.includes(key) && !isOnScreen(player))) return;
  const press = new CustomEvent("press", { detail: event, cancelable: true });
  if (player.dispatchEvent(press)) return; // it is not one of the player's keys
  event.preventDefault();
  if (target === clicked) player.focus({ preventScroll: true });
}

function needsKey(target, key) {
  if (target.closest("dialog, textarea, [type=text]")) return true;
  if (target === clicked || target.matches(".player [type=range]")) return false;
  if (target.matches("input")) return key.length > 1; // the arrows, Home and End
  return target.matches("select") || (key === " " && target.matches("button, summary"));
}

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return top < innerHeight && bottom > 0;
}
