// The page's frame and its tabs. A saved report has only `report`; a served page has `served` too.

import { button, fill, h, note, stack } from "./dom.js";
import { Live } from "./live.js";
import { report } from "./report.js";
import { call, connect } from "./server.js";
import { whatIf } from "./what_if.js";

const contents = JSON.parse(document.getElementById("contents").textContent);
const { served } = contents;
if (served) connect(served);

/** Each tab is built when it is first opened, and gives its `element` and what to do on a visit. */
const tabs = [
  contents.report && {
    id: "report",
    label: "Report",
    build: () => ({ element: report(contents.report) }),
  },
  served?.live && { id: "live", label: "Live", build: () => new Live() },
  served?.live && { id: "replay", label: "Replay", build: replay },
  served && { id: "what-if", label: "What if", build: () => ({ element: whatIf(served.what_if) }) },
].filter(Boolean);

/** All that the server remembers, held still. */
function replay() {
  const element = stack();
  const wake = async () => {
    try {
      const run = await (await call("run")).json();
      if (!run.steps.length)
        return fill(element, h(".empty", {}, note("This server has run nothing yet.")));
      fill(element, report({ runs: [{ name: "The recent past", run }] }));
      element.querySelector(".title").append(button("Refresh", wake));
    } catch (error) {
      fill(element, h("p.problem", { role: "alert" }, error.message));
    }
  };
  return { element, wake };
}

const main = h("main");
const links = tabs.map(({ id, label }) => h("a", { href: `#${id}` }, label));
const icon = h("img", { src: document.querySelector("link[rel=icon]").href, alt: "" });
const replica = /\/replicas\/([^/]+)\/ui$/.exec(location.pathname)?.[1];
const which = replica && h("span.muted", {}, `replica ${replica}`);
const brand = h("span.brand", {}, icon, "Paceline", which);
const nav = h("nav", { "aria-label": "Views" }, links);
document.body.append(h("header.top", {}, brand, nav), main);

function open() {
  const current = tabs.find(({ id }) => `#${id}` === location.hash) ?? tabs[0];
  if (!current.view) main.append((current.view = current.build()).element);
  tabs.forEach((tab, n) => {
    links[n].ariaCurrent = tab === current ? "page" : null;
    if (tab.view) tab.view.element.hidden = tab !== current;
  });
  document.title = `${current.label} · Paceline`;
  current.view.wake?.();
}

addEventListener("hashchange", open);
open();

// The arrows step the player in sight even before anything has been given the focus.
addEventListener("keydown", (event) => {
  if (event.target !== document.body || !["ArrowLeft", "ArrowRight"].includes(event.key)) return;
  const player = [...document.querySelectorAll(".player")].find((each) => each.offsetParent);
  const { key, shiftKey, altKey, metaKey } = event;
  player?.dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey, altKey, metaKey }));
});
